"""A MODEL of goodput under real rates of faults: ftd beside restarts from a checkpoint.

    python benchmarks/goodput.py [TRACE.json] [--hosts 400] [--spares 0,32] [--nccl-s 60] ...

Only the time that ftd takes to decide comes from its code, run in the simulator. Every other cost
is assumed, printed with the result, and has an option.

A trace is a JSON array of {"node_id", "event_time" in days, "event_type": "fault_start" or
"fault_end"}: the format of StepFun's InfiniteHBD-Trace (stepfun-ai/InfiniteHBD-Trace, Apache-2.0).
"""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ftd.core.checkpoint.cadence import snapshot_period
from ftd.protocol.records import Settings
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script

DAY = 86400.0
LLAMA_3_INTERRUPTIONS, LLAMA_3_DAYS = 419, 54


def _cost(seconds: float, meaning: str) -> Any:
    return field(default=seconds, metadata={"meaning": meaning})


@dataclass(frozen=True)
class Costs:
    step_s: float = _cost(5, "a training step")
    nccl_s: float = _cost(60, "NCCL's start-up, after any restart")
    build_s: float = _cost(30, "building the model, after any restart")
    import_s: float = _cost(30, "a cold start and rendezvous, which ftd's fork server saves")
    load_s: float = _cost(120, "loading from the store")
    memory_load_s: float = _cost(10, "loading from a host's or its peer's memory")
    upload_s: float = _cost(120, "writing a checkpoint to the store")
    snapshot_s: float = _cost(0.5, "the loop blocked by one of ftd's snapshots")
    async_save_s: float = _cost(0.75, "the loop blocked by a tuned asynchronous save")
    tuned_timeout_s: float = _cost(60, "a tuned collective timeout")
    plain_timeout_s: float = _cost(600, "the collective timeout, untuned")
    plain_interval_s: float = _cost(3600, "between blocking saves, untuned")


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


def policies(costs: Costs, decide_s: float, between_faults_s: float) -> list[Policy]:
    """Returns ftd, and two ways to restart from a checkpoint: tuned and plain."""
    start_s, defaults = costs.nccl_s + costs.build_s, Settings()
    period = snapshot_period(None, costs.step_s, costs.snapshot_s, defaults.snapshot_budget)
    snapshots_s = (period or 1) * costs.step_s
    saves_s = max(defaults.persist_interval, costs.upload_s)
    # The state is taken to be sharded, so there is no rescue; and hosts that fail together are
    # taken to hold each other's replicas.
    ftd = Policy(
        "ftd",
        costs.snapshot_s / (snapshots_s + costs.snapshot_s),
        growth=Fallback(0, 0, costs.snapshot_s + start_s + costs.memory_load_s),
        one_host=Fallback(
            snapshots_s, costs.memory_load_s, decide_s + start_s + costs.memory_load_s
        ),
        several_hosts=Fallback(saves_s, costs.upload_s, decide_s + start_s + costs.load_s),
    )

    def restart(name: str, block_s: float, every_s: float, lag_s: float, wait_s: float) -> Policy:
        cold_s = costs.import_s + start_s + costs.load_s
        fault = Fallback(every_s + block_s, lag_s, wait_s + cold_s)
        return Policy(name, block_s / fault.interval_s, fault._replace(down_s=cold_s), fault, fault)

    # Young's interval, which is the best for a known rate of faults.
    best_s = max(math.sqrt(2 * costs.async_save_s * between_faults_s), costs.upload_s)
    return [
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

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", nargs="?", type=Path, help="without one, only Llama 3's rate")
    parser.add_argument("--hosts", type=int, default=400, help="of the trace's cluster")
    parser.add_argument("--spares", type=counts, default=[0, 32], metavar="N,N", help="a row each")
    parser.add_argument("--seed", type=int, default=0)
    for cost in fields(Costs):
        option, meaning = f"--{cost.name.replace('_', '-')}", cost.metadata["meaning"]
        parser.add_argument(option, type=seconds, default=cost.default, metavar="S", help=meaning)
    return parser


def _traced(options: argparse.Namespace) -> list[tuple[str, list[Change], float]]:
    events = msgspec.json.decode(options.trace.read_bytes(), type=list[Event])
    span_s = DAY * max((event.event_time for event in events), default=0)
    if not span_s:
        raise ValueError("it covers no time")
    if not all(0 <= spares < options.hosts for spares in options.spares):
        raise ValueError("--spares must be at least 0, and fewer than --hosts")
    return [
        (
            f"Trace, {options.hosts - spares} hosts and {spares} spares",
            replay(events, options.hosts, spares, options.seed),
            span_s,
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
    cases.append(("Llama 3's rate", at_random(LLAMA_3_INTERRUPTIONS, span_s, options.seed), span_s))
    decide_s = time_to_decide(costs.step_s)
    print("This is a model. It assumes these costs, in seconds:")
    for cost in fields(Costs):
        print(f"{getattr(costs, cost.name):8g}  {cost.metadata['meaning']}")
    print(f"and simulates {decide_s:.1f} s for ftd to notice a silent death and decide.\n")
    names = " | ".join(policy.name for policy in policies(costs, decide_s, DAY))
    print(f"| Faults | Days | Interruptions | Hosts up | {names} |\n{'| --- ' * 7}|")
    free = Fallback(0, 0, 0)
    for name, changes, span_s in cases:
        compared = policies(costs, decide_s, span_s / max(len(changes), 1))
        ceiling = Policy("", 0, free, free, free)
        shares = " | ".join(f"{goodput(p, changes, span_s):.1%}" for p in (ceiling, *compared))
        print(f"| {name} | {span_s / DAY:.0f} | {len(changes)} | {shares} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
