"""Measures of ftd alone. Each yields `trials` results, under the names of its cells."""

import time
from collections.abc import Iterator
from statistics import median

import numpy
from recovery_faults import FAULTS, LIMIT_S, choose_victim, suffer
from recovery_jobs import HOSTS, Job, new_job
from recovery_workload import STEP_S

from ftd.errors import FtdError

LOSS_EVERY_S = 30
LARGE_MIB = 1024
LARGE_SETTLING_STEPS = 100

Results = Iterator[tuple[str, dict]]


def slightly_slow(trials: int) -> Results:
    """Steps until the ledger names a host that has become 1.3x slower."""
    with new_job("ftd") as job:
        job.resize(HOSTS)
        for _ in range(trials):
            result, host = _await_notice(job)
            yield "slight", result
            job.kill_host(host)  # a host is named only once in ten minutes


def _await_notice(job: Job) -> tuple[dict, str]:
    victim = choose_victim(job.resize(HOSTS))
    job.delay(victim, "forward", 0.3 * STEP_S)

    def notices() -> list[dict]:
        time.sleep(0.2)
        return [
            record
            for record in job.records("noticed")
            if any(cause["host"] == victim.host for cause in record["body"]["causes"])
        ]

    try:
        noticed_at = job.cluster.wait_for("an alert", notices, LIMIT_S)[0]["time"]
    except FtdError as error:
        return {"steps": None, "why": str(error)}, victim.host
    job.journal.refresh()
    reached = max(step.number for step in job.journal.steps if step.time <= noticed_at)
    return {"steps": reached - victim.number}, victim.host


def goodput(trials: int) -> Results:
    """Steps in a period that begins with a lost host and its replacement's start, and without."""

    def steps_in_period() -> int:
        first = job.journal.steps[-1].number
        time.sleep(LOSS_EVERY_S)
        job.journal.refresh()
        return job.journal.steps[-1].number - first

    with new_job("ftd") as job:
        job.resize(HOSTS)
        undisturbed = steps_in_period()
        for _ in range(trials):
            job.cut_power(job.hosts[0])
            job.add_host()
            steps = steps_in_period()
            hosts = job.journal.steps[-1].world_size
            yield "goodput", {"steps": steps, "undisturbed": undisturbed, "hosts_at_end": hosts}


def large_state(trials: int) -> Results:
    """One of two hosts is killed, so the survivor has the machine to itself, as a copy has."""
    fault = FAULTS["host"]._replace(hosts=2)
    for cell, mib in (("small", 0), ("large", LARGE_MIB)):
        with new_job("ftd", size=2, ballast_mib=mib) as job:
            for _ in range(trials):
                job.resize(2)
                if mib:
                    job.settle(LARGE_SETTLING_STEPS)  # until its buffers exist
                result = suffer(job, fault)
                if result["seconds"] is None:
                    yield cell, result
                    break
                yield cell, result | (_bare_copies(job, mib) if mib else {})


def _bare_copies(job: Job, mib: int) -> dict:
    """On one thread, as the trainers have."""
    job.settle(2 * LARGE_SETTLING_STEPS // 5)  # past the first snapshot
    source = numpy.ones(mib * 2**20, numpy.uint8)
    target, seconds = numpy.empty_like(source), []
    for _ in range(4):
        began = time.perf_counter()
        target[:] = source
        seconds.append(time.perf_counter() - began)
    return {"fresh_copy_s": seconds[0], "copy_s": median(seconds[1:])}


STUDIES = {"slight": slightly_slow, "large": large_state, "goodput": goodput}
