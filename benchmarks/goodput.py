"""A MODEL of goodput under real rates of faults: ftd beside restarts from a checkpoint.

    python benchmarks/goodput.py [TRACE.json] [--hosts 400] [--spares 0,32] [--nccl-s 60] ...

Some costs are measured, on CPUs, by in_place.py, which writes them to measured.json. The time that
ftd takes to decide on a restart comes from its code, run in the simulator. The other costs are
assumed. Each is printed with the result, and has an option.

A trace is a JSON array of {"node_id", "event_time" in days, "event_type": "fault_start" or
"fault_end"}: the format of StepFun's InfiniteHBD-Trace (stepfun-ai/InfiniteHBD-Trace, Apache-2.0).
"""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import groupby, product
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ftd.core.checkpoint.cadence import snapshot_period
from ftd.core.timing import STALL_STEPS
from ftd.protocol.records import Settings
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script

DAY = 86400.0
LLAMA_3_INTERRUPTIONS, LLAMA_3_DAYS, LLAMA_3_HOSTS = 419, 54, 2048
MEASURED = msgspec.json.decode(Path(__file__).with_name("measured.json").read_bytes())


def _cost(seconds: float, meaning: str, source: str = "assumed") -> Any:
    return field(default=seconds, metadata={"meaning": meaning, "source": source})


def _measured(name: str, meaning: str) -> Any:
    return _cost(MEASURED[name], meaning, "measured")


@dataclass(frozen=True)
class Costs:
    step_s: float = _cost(5, "a training step")
    nccl_s: float = _cost(60, "NCCL's start-up, after any change of hosts, also in place")
    load_s: float = _cost(120, "loading from the store")
    memory_load_s: float = _cost(10, "loading from a host's or its peer's memory")
    upload_s: float = _cost(120, "writing a checkpoint to the store")
    snapshot_s: float = _cost(0.5, "the loop blocked by one of ftd's snapshots")
    async_save_s: float = _cost(0.75, "the loop blocked by a tuned asynchronous save")
    tuned_timeout_s: float = _cost(60, "a tuned collective timeout")
    plain_timeout_s: float = _cost(600, "the collective timeout, untuned")
    plain_interval_s: float = _cost(3600, "between blocking saves, untuned")
    import_s: float = _measured("import_s", "a cold start and rendezvous, as torchrun's")
    notice_s: float = _measured("notice_s", "noticing a silent death in place, once a step is late")
    shrink_s: float = _measured("shrink_s", "going on in place without a host")
    admit_s: float = _measured("admit_s", "taking a host in, in place")
    barrier_s: float = _measured("barrier_s", "what --in-place adds to each step")


class Event(msgspec.Struct):
    node_id: str
    event_time: Annotated[float, msgspec.Meta(ge=0, le=1e6)]
    event_type: Literal["fault_start", "fault_end"]


class Change(NamedTuple):
    """An interruption of the job."""

    time: float
    lost: int  # hosts; none if the job only grows
    share: float  # of its full size, afterwards


class Fallback(NamedTuple):
    """What an interruption costs."""

    interval_s: float  # between the states that it can go back to; 0 if it loses no step
    lag_s: float  # until such a state is safe
    down_s: float


class Policy(NamedTuple):
    name: str
    blocked: float  # the share of time that saving takes
    growth: Fallback
    one_host: Fallback
    several_hosts: Fallback


def replay(events: Sequence[Event], hosts: int, spares: int, seed: int) -> list[Change]:
    """Returns the interruptions that a trace causes.

    A spare takes a lost host's place. Without one, the job shrinks until a host returns.
    """
    names = list(dict.fromkeys(event.node_id for event in events))
    if len(names) > hosts:
        raise ValueError(f"the trace names {len(names)} hosts; give at least that as --hosts")
    pool: list[str | int] = [*names, *range(hosts - len(names))]
    Random(seed).shuffle(pool)
    size, faults, changes = hosts - spares, Counter[str | int](), []
    working = set(pool[:size])
    ordered = sorted(events, key=lambda event: event.event_time)
    for day, together in groupby(ordered, key=lambda event: event.event_time):
        before = len(working)
        for event in together:
            faults[event.node_id] += 1 if event.event_type == "fault_start" else -1
            if event.event_type == "fault_start":
                working.discard(event.node_id)
        lost = before - len(working)
        idle = [host for host in pool if host not in working and faults[host] <= 0]
        working.update(idle[: size - len(working)])
        if lost or len(working) > before:
            changes.append(Change(day * DAY, lost, len(working) / size))
    return changes


def at_random(count: int, span_s: float, seed: int) -> list[Change]:
    random = Random(seed)
    return sorted(Change(random.uniform(0, span_s), 1, 1.0) for _ in range(count))


class Case(NamedTuple):
    name: str
    changes: list[Change]
    span_s: float
    hosts: int  # of the job
    has_spares: bool  # which have done their set-up, if the job recovers in place


def after_set_up(case: Case, set_up_s: float) -> list[Change]:
    """Returns the interruptions of a job that trains on while each new host sets up.

    Such a host is missing until then, and its joining is an interruption of its own.
    """
    moves, share = [], 1.0
    for change in case.changes:
        arrived, share = round((change.share - share) * case.hosts) + change.lost, change.share
        at_once = min(arrived, change.lost) if case.has_spares else 0
        if change.lost:
            moves.append((change.time, change.lost, at_once - change.lost))
        if arrived > at_once and change.time + set_up_s < case.span_s:
            moves.append((change.time + set_up_s, 0, arrived - at_once))
    changes, hosts = [], case.hosts
    for time, lost, gained in sorted(moves):
        hosts += gained
        changes.append(Change(time, lost, max(hosts, 0) / case.hosts))
    return changes


def goodput(policy: Policy, changes: Sequence[Change], span_s: float) -> float:
    """The work that survives, over that of a job which never stops, saves or shrinks."""
    kept, share, running_since = 0.0, 1.0, 0.0
    for change in changes:
        cost = (policy.growth, policy.one_host, policy.several_hosts)[min(change.lost, 2)]
        ran = max(change.time - running_since - cost.lag_s, 0)
        kept += share * (ran - ran % cost.interval_s if cost.interval_s else ran)
        share, running_since = change.share, max(change.time + cost.down_s, running_since)
    kept += share * max(span_s - running_since, 0)
    return kept * (1 - policy.blocked) / span_s


def time_to_decide(step_s: float) -> float:
    """Simulates the time from a silent death just after a step to the next generation."""
    cluster = Cluster.training("abcd", until_step=2, script=Script(step_s=step_s))
    cluster["c"].vanish()
    began = cluster.now
    cluster.run_until(lambda: len(cluster.members) == 3, within=60 + 2 * step_s)
    return cluster.now - began


def policies(costs: Costs, set_up_s: float, decide_s: float, case: Case) -> list[Policy]:
    """Returns ftd in place, ftd's restart, and restarts from a checkpoint: tuned and plain."""
    start_s, defaults = costs.nccl_s + set_up_s, Settings()
    between_faults_s = case.span_s / max(len(case.changes), 1)
    period = snapshot_period(None, costs.step_s, costs.snapshot_s, defaults.snapshot_budget)
    snapshots_s = (period or 1) * costs.step_s
    saves_s = max(defaults.persist_interval, costs.upload_s)
    # Rescue is off, as it is on CUDA by default; and hosts that fail together are
    # taken to hold each other's replicas.
    ftd = Policy(
        "ftd, restart",
        costs.snapshot_s / (snapshots_s + costs.snapshot_s),
        growth=Fallback(0, 0, costs.snapshot_s + start_s + costs.memory_load_s),
        one_host=Fallback(
            snapshots_s, costs.memory_load_s, decide_s + start_s + costs.memory_load_s
        ),
        several_hosts=Fallback(saves_s, costs.upload_s, decide_s + start_s + costs.load_s),
    )
    # Each host is taken to hold the whole state, as with DDP, so no finished step is lost.
    load_s = costs.admit_s + costs.snapshot_s + costs.memory_load_s
    lose_s = STALL_STEPS * costs.step_s + costs.notice_s + costs.shrink_s + costs.nccl_s
    loss = Fallback(0, 0, lose_s + load_s * case.has_spares)
    blocked = 1 - (1 - ftd.blocked) * costs.step_s / (costs.step_s + costs.barrier_s)
    in_place = Policy("ftd, in place", blocked, Fallback(0, 0, load_s + costs.nccl_s), loss, loss)

    def restart(name: str, block_s: float, every_s: float, lag_s: float, wait_s: float) -> Policy:
        cold_s = costs.import_s + start_s + costs.load_s
        fault = Fallback(every_s + block_s, lag_s, wait_s + cold_s)
        return Policy(name, block_s / fault.interval_s, fault._replace(down_s=cold_s), fault, fault)

    # Young's interval, which is the best for a known rate of faults.
    best_s = max(math.sqrt(2 * costs.async_save_s * between_faults_s), costs.upload_s)
    return [
        in_place,
        ftd,
        restart(
            "Restart, tuned", costs.async_save_s, best_s, costs.upload_s, costs.tuned_timeout_s
        ),
        restart("Restart, plain", costs.upload_s, costs.plain_interval_s, 0, costs.plain_timeout_s),
    ]


def _parser() -> argparse.ArgumentParser:
    def seconds(text: str) -> float:
        if not 0 < float(text) < DAY:
            raise argparse.ArgumentTypeError("must be over 0, and under a day")
        return float(text)

    def counts(text: str) -> list[int]:
        return [int(count) for count in text.split(",")]

    def times(text: str) -> list[float]:
        return [*map(seconds, text.split(","))]

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", nargs="?", type=Path, help="without one, only Llama 3's rate")
    parser.add_argument("--hosts", type=int, default=400, help="of the trace's cluster")
    parser.add_argument("--spares", type=counts, default=[0, 32], metavar="N,N", help="a row each")
    parser.add_argument(
        "--build-s", type=times, default=[30, 300], metavar="S,S", help="set-ups, a row each"
    )
    parser.add_argument("--seed", type=int, default=0)
    for cost in fields(Costs):
        option, meaning = f"--{cost.name.replace('_', '-')}", cost.metadata["meaning"]
        parser.add_argument(option, type=seconds, default=cost.default, metavar="S", help=meaning)
    return parser


def _traced(options: argparse.Namespace) -> list[Case]:
    events = msgspec.json.decode(options.trace.read_bytes(), type=list[Event])
    span_s = DAY * max((event.event_time for event in events), default=0)
    if not span_s:
        raise ValueError("it covers no time")
    if not all(0 <= spares < options.hosts for spares in options.spares):
        raise ValueError("--spares must be at least 0, and fewer than --hosts")
    return [
        Case(
            f"Trace, {options.hosts - spares} hosts and {spares} spares",
            replay(events, options.hosts, spares, options.seed),
            span_s,
            options.hosts - spares,
            spares > 0,
        )
        for spares in options.spares
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    costs = Costs(**{cost.name: getattr(options, cost.name) for cost in fields(Costs)})
    try:
        cases = _traced(options) if options.trace else []
    except (OSError, ValueError, msgspec.DecodeError) as error:
        parser.error(f"cannot replay {options.trace}: {error}")
    span_s = LLAMA_3_DAYS * DAY
    faults = at_random(LLAMA_3_INTERRUPTIONS, span_s, options.seed)
    cases.append(Case("Llama 3's rate, new hosts", faults, span_s, LLAMA_3_HOSTS, False))
    cases.append(Case("Llama 3's rate, spares", faults, span_s, LLAMA_3_HOSTS, True))
    decide_s = time_to_decide(costs.step_s)
    print("This is a model, with these costs in seconds:")
    for cost in fields(Costs):
        seconds = getattr(costs, cost.name)
        source = cost.metadata["source"] if seconds == cost.default else "given"
        print(f"{seconds:8g}  {source:9}  {cost.metadata['meaning']}")
    print(f"{decide_s:8.1f}  simulated  noticing a silent death, and deciding on a restart")
    print(f"The measurements are from {MEASURED['machine']}.\n")
    names = " | ".join(policy.name for policy in policies(costs, 0, decide_s, cases[0]))
    print(f"| Faults | Days | Interruptions | Set-up, s | Hosts up | {names} |\n{'| --- ' * 9}|")
    free = Fallback(0, 0, 0)
    for case, set_up_s in product(cases, options.build_s):
        in_place, *others = policies(costs, set_up_s, decide_s, case)
        shares = [
            goodput(Policy("", 0, free, free, free), case.changes, case.span_s),
            goodput(in_place, after_set_up(case, costs.import_s + set_up_s), case.span_s),
            *(goodput(policy, case.changes, case.span_s) for policy in others),
        ]
        about = f"{case.name} | {case.span_s / DAY:.0f} | {len(case.changes)} | {set_up_s:g}"
        print(f"| {about} | {' | '.join(f'{share:.1%}' for share in shares)} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
