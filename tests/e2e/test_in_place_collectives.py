"""A fault at each collective of a step, in turn, on each rank.

Each collective has one rank die or freeze at it, and the other ranks cut their connections there.
With FTD_TEST_FAULT=kill or freeze, every fault is of that kind.
"""

import os
from collections import Counter

from tests.e2e.collectives import SETTLED, Job

EVEN, ODD = 0, 1


def sweep(job, freezes_at):
    """Returns the labels of the step that has metrics, and how many faults of each kind struck."""
    labels, size, struck = job.collectives(EVEN), len(job.hosts), Counter()
    places = [(EVEN, *place) for place in enumerate(labels)]
    places += [(ODD, *place) for place in enumerate(job.collectives(ODD)) if "rounds" in place[1]]
    for turn, (parity, number, label) in enumerate(places):
        for rank in range(size):
            fatal = "freeze" if turn == labels.index(freezes_at) else "kill"
            how = os.environ.get("FTD_TEST_FAULT") or (fatal if rank == turn % size else "cut")
            before = job.pids
            victim, paths = job.strike(how, rank, parity, number, label)
            case = f"{how} of rank {rank} at {label}: {paths}"
            print(case)
            assert "restarted" not in paths, case + job.cluster.logs()
            replaced = {host for host, pid in job.pids.items() if pid != before[host]}
            assert (victim["host"] in replaced) >= (how != "cut"), case
            assert len(replaced) <= size - 2, case
            if "rounds" in label:
                assert set(job.barriers(victim).values()) == {True, False}, case
            struck[how] += 1
    job.finish()
    assert struck.total() == size * (len(labels) + 1)
    return Counter(labels)


def test_ddp(cluster):
    job = Job(cluster, "ddp", "abc")
    labels = sweep(job, freezes_at="backward: allreduce")
    assert labels.pop("backward: allreduce") >= 3
    assert set(labels) == {
        "loader: allreduce",
        "forward: broadcast",
        "barrier: before it",
        "barrier: between rounds",
        "before the optimizer: allreduce",
        "after the optimizer: allreduce",
    }

    # Their gradients were among those that `finish` checked.
    checked = {(e["generation"], e["host"], e["step"]) for e in cluster.events("gradients")}
    joins = [
        (record["number"], member["name"])
        for record in job.records
        for member in record["members"]
        if record["in_place"] and member["nonce"] in record["in_place"]["joiners"]
    ]
    first_steps = [s for g, host in joins if len(s := job.steps[g][host][:SETTLED]) == SETTLED]
    assert len(first_steps) >= len(labels)
    for steps in first_steps:
        assert {(e["generation"], e["host"], e["step"]) for e in steps} <= checked
        # A new reducer has one bucket, until it has seen the order in which gradients come.
        assert all(e["collectives"].count("backward: allreduce") >= 3 for e in steps[1:])


def test_hsdp(cluster):
    job = Job(cluster, "hsdp", "abcd", "--world-multiple", 2)
    labels = sweep(job, freezes_at="forward: allgather_single")
    assert set(labels) >= {
        "forward: allgather_single",
        "backward: allgather_single",
        "backward: reduce_scatter_single",
        "backward: allreduce",
        "clip: allreduce",
    }
