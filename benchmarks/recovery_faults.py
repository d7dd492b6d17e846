"""The faults, and the measure of one recovery."""

import random
import signal
import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import psutil
from recovery_jobs import HOSTS, IN_PLACE, RENDEZVOUS_HOST, Job
from recovery_workload import HURRY, LONG_SETUP_S, STEP_S

from ftd.demo.journal import Step
from ftd.errors import FtdError

SYSTEMS = ("ftd", "torchrun", "torchft")
LIMIT_S = 45
# The others have no way to drop a slow host or to replace the rendezvous, so they get less time.
SHORT_LIMIT_S = 15
# Each of ftd's phases ends when the last host has left that mark. The first step follows.
PHASES = {
    "detect": "ordered",
    "flush": "flushed",
    "exit": "exited",
    "decide": "decided",
    "fork": "started",
    "script": "built",
    "restore": "restored",
}
IN_PLACE_PHASES = {
    "park": "parked",
    "decide": "decided",
    "hand over": "resumed",
    "follow": "followed",
    "restore": "regrouped",
}
STEPS_AFTER = 10  # of a recovery in place, in which a pause may still follow from it


class Fault(NamedTuple):
    title: str
    strike: Callable[[Job, Step], object]  # may return the time at which the fault took effect
    systems: tuple[str, ...] = SYSTEMS
    hosts: int = HOSTS
    victim: int | None = -1  # by rank, among the hosts but the rendezvous's; None for rank 0
    is_planned: bool = False
    others_limit_s: float = LIMIT_S
    setup_s: float = 0  # that the script takes at each start


def kill_host(job: Job, victim: Step) -> float:
    return job.cut_power(victim.host)


def _kill_rendezvous(job: Job, _: Step) -> float:
    if job.is_ftds:
        return job.cut_power(next(s for s in reversed(job.journal.steps) if s.rank == 0).host)
    if job.system == "torchft":
        job.cut_power("lighthouse")
    return job.cut_power(RENDEZVOUS_HOST)


def _slow(part: str) -> Callable[[Job, Step], None]:
    return lambda job, victim: job.delay(victim, part, 4 * STEP_S)


# In an order that lets one job suffer all that share a set-up. Slow hosts differ in rank, as ftd
# blames the script if one rank is slow on two hosts.
FAULTS = {
    "trainer": Fault("Trainer killed", lambda job, victim: psutil.Process(victim.pid).kill()),
    "hang": Fault("Trainer hangs", lambda job, victim: job.delay(victim, "forward", 10**6)),
    "slow": Fault("Trainer 5x slower", _slow("forward"), victim=-2, others_limit_s=SHORT_LIMIT_S),
    "slow-input": Fault("5x slower in input", _slow("input"), ("ftd",)),
    "slow-backward": Fault("5x slower in backward", _slow("backward"), ("ftd",), victim=-3),
    "drain": Fault(
        "Host drained",
        lambda job, victim: job.cluster.drain(victim.host),
        ("ftd",),
        is_planned=True,
    ),
    "host": Fault("Host killed", kill_host),
    "join": Fault("Host joins", lambda job, _: job.add_host(), hosts=HOSTS - 1, is_planned=True),
    "frozen": Fault("Host frozen", lambda job, victim: job.strike(victim.host, signal.SIGSTOP)),
    "coordinator": Fault(
        "Rendezvous host killed", _kill_rendezvous, hosts=HOSTS - 1, others_limit_s=SHORT_LIMIT_S
    ),
    "setup": Fault(f"Host killed, {LONG_SETUP_S} s set-up", kill_host, setup_s=LONG_SETUP_S),
    "unmodified": Fault("No hooks: rank 0's host killed", _kill_rendezvous, ("unmodified",)),
}


def choose_victim(world: list[Step], place: int | None = -1) -> Step:
    if place is None:
        return world[0]
    return [step for step in world if step.host != RENDEZVOUS_HOST][place]


def suffer(job: Job, fault: Fault) -> dict:
    """`seconds` is None if the job did not recover. The set-up counts from the fault on."""
    (hurry := job.folder / HURRY).touch()
    world = job.resize(fault.hosts)
    hurry.unlink()
    generations = len(job.records("generation"))
    victim, pids = choose_victim(world, fault.victim), {step.pid for step in world}
    steps, seen = job.journal.steps, len(job.journal.steps)
    limit_s = LIMIT_S if job.is_ftds else fault.others_limit_s
    time.sleep(random.uniform(0, STEP_S))  # so that faults land in every part of a step
    struck_at = time.time()
    if isinstance(took_effect_at := fault.strike(job, victim), float):
        struck_at = took_effect_at

    def is_of_new_world(step: Step) -> bool:
        if job.system == "torchft":  # its trainers carry on
            return step.world_size != len(world)
        return step.pid not in pids or step.world_size != len(world)

    def first_of_new_world() -> Step | None:
        job.journal.refresh()
        return next(filter(is_of_new_world, steps[seen:]), None)

    try:
        first = job.cluster.wait_for("a recovery", first_of_new_world, limit_s)
    except FtdError as error:
        for order in job.folder.glob("delay-*"):
            order.unlink()
        return {"seconds": None, "limit_s": limit_s, "why": str(error)}
    before = steps[seen - 1 : steps.index(first, seen)]
    began, ended = struck_at, first.time
    if fault.is_planned:
        times = sorted(step.time for step in [*before, first])
        began, ended = max(pairwise(times), key=lambda gap: gap[1] - gap[0])
    marks = job.last_marks(began, ended)
    redone = max(0, max(step.number for step in before) - first.number + 1)
    result = {"seconds": ended - began, "redone": redone}
    if job.system == IN_PLACE:
        result |= _aftermath(job, world, first, struck_at, generations)
    elif job.system != "torchft":
        result["started_s"] = marks["started"] - began
    if job.is_ftds:
        if fault.is_planned:  # nothing to detect: before the order to stop comes the last snapshot
            marks |= {"ordered": began, "parked": marks.get("arrived", began)}
        stages = IN_PLACE_PHASES if job.system == IN_PLACE else PHASES
        result["phases"] = _phases(stages, marks, began, ended)
        causes = job.records("generation")[-1]["body"]["causes"]
        result["causes"] = [f"{cause['kind']} {cause['detail']}".strip() for cause in causes]
    is_out = first.world_size < len(world) and victim.host in job.hosts
    is_restarted = fault.strike is FAULTS["trainer"].strike or (
        fault.strike is FAULTS["hang"].strike and job.system not in ("torchft", IN_PLACE)
    )
    if is_out and not is_restarted and fault.strike is not _kill_rendezvous:
        if drain := job.cluster.hosts.get(f"drain-{victim.host}"):
            job.cluster.wait_for("the drain to end", lambda: drain.process.poll() == 0, LIMIT_S)
        job.kill_host(victim.host)  # so that a new host takes its place
    return result


def _aftermath(job: Job, world: list[Step], first: Step, struck_at: float, known: int) -> dict:
    """Checks that a recovery was in place, and finds the longest of the steps after its first."""

    def later_steps() -> list[Step]:
        job.journal.refresh()
        steps = job.journal.steps
        return steps[steps.index(first) :] if steps[-1].number > first.number + STEPS_AFTER else []

    later = job.cluster.wait_for("the steps after a recovery", later_steps, LIMIT_S)
    times = sorted(step.time for step in later)
    kept = {step.pid for step in world} & {s.pid for s in later if s.number == first.number}
    records = [record["body"] for record in job.records("generation")[known:]]
    is_recorded = bool(records) and all(record.get("in_place") for record in records)
    return {
        "in_place": is_recorded and len(kept) == min(len(world), first.world_size),
        "compiled": "compiled" in job.last_marks(struck_at, times[-1]),
        "next_s": max(after - before for before, after in pairwise(times)),
    }


def _phases(
    stages: dict[str, str], marks: dict[str, float], began: float, ended: float
) -> dict | None:
    if not marks.keys() >= set(stages.values()):
        return None
    phases, reached = {}, began
    for phase, stage in stages.items():
        phases[phase] = max(marks[stage] - reached, 0)
        reached += phases[phase]
    return phases | {"step": ended - reached}
