"""Measures of `--in-place` alone. Each yields `trials` results, under the names of its cells."""

import signal

from recovery_faults import FAULTS, suffer
from recovery_jobs import HOSTS, IN_PLACE, Job, new_job
from recovery_studies import LARGE_MIB, LARGE_SETTLING_STEPS, Results

from ftd.errors import FtdError

TURN_STEPS, WAKING_STEPS = 40, 8
BARRIER_HOSTS = {"barrier-pair": 2, "barrier": HOSTS}


def large_state(trials: int) -> Results:
    """One of two hosts is killed, with and without frozen weights."""
    fault = FAULTS["host"]._replace(hosts=2)
    for cell, mib in (("small", 0), ("large", LARGE_MIB)):
        with new_job(IN_PLACE, size=2, ballast_mib=mib) as job:
            for _ in range(trials):
                job.resize(2)
                if mib:
                    job.settle(LARGE_SETTLING_STEPS)  # until its buffers exist
                yield cell, (result := suffer(job, fault))
                if result["seconds"] is None:
                    break


def barrier(trials: int) -> Results:
    """The mean step with and without the flag. The jobs take turns; the other is stopped."""
    with new_job("ftd") as plain, new_job(IN_PLACE) as in_place:
        for cell, hosts in BARRIER_HOSTS.items():
            for job in (plain, in_place):
                _signal(job, signal.SIGCONT)
                job.resize(hosts)
                _signal(job, signal.SIGSTOP)
            for _ in range(trials):
                yield cell, {"plain_s": _take_turn(plain), "in_place_s": _take_turn(in_place)}


def _signal(job: Job, number: signal.Signals) -> None:
    for name in job.hosts:
        job.strike(name, number)


def _take_turn(job: Job) -> float:
    generations = len(job.records("generation"))
    _signal(job, signal.SIGCONT)
    job.settle(WAKING_STEPS + TURN_STEPS + 1)
    _signal(job, signal.SIGSTOP)
    if len(job.records("generation")) != generations:
        raise FtdError("the job changed its hosts while its steps were timed")
    times = [step.time for step in job.journal.steps if step.rank == 0]
    return (times[-1] - times[-1 - TURN_STEPS]) / TURN_STEPS


STUDIES = {"barrier": barrier, "large": large_state}
