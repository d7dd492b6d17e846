"""What a trainer holds after many recoveries in place, as rank 0 and as another."""

import itertools

import psutil

from tests.chaos.leaks import trainer_holdings
from tests.e2e.collectives import Job

WARM_UP, RECOVERIES = 12, 50
GROWTH = {"MiB": 3}  # of all else, none


def least_held(job, pids, most=None):
    """Side threads release the last generation's sockets, so it looks until they have."""
    least = {}

    def look():
        for host, pid in pids.items():
            for what, count in trainer_holdings(psutil.Process(pid)).items():
                least[host, what] = min(count, least.get((host, what), count))
        return most is not None and all(count <= most[key] for key, count in least.items())

    for _ in range(3 if most is None else 100):
        goal = len(job.cluster.events("stepped")) + 10
        job.wait(lambda: len(job.cluster.events("stepped")) > goal, "more steps")  # noqa: B023
        if look():
            break
    return least


def test_a_process_that_lives_through_fifty_recoveries_does_not_grow(cluster):
    job = Job(cluster, "ddp", "abc")
    places = itertools.cycle(enumerate(job.collectives(0)))
    faults = itertools.cycle(["kill", "cut", "cut"])
    veterans = {
        host: job.pids[host]
        for host, each in job.steps[job.generation].items()
        if each[0]["rank"] < 2
    }

    def recover(times):
        paths = []
        while len(paths) < times:
            paths += job.strike(next(faults), 2, 0, *next(places))[1]
        assert veterans.items() <= job.pids.items(), cluster.logs()
        return set(paths)

    recover(WARM_UP)
    at_first = least_held(job, veterans)
    most = {key: count + GROWTH.get(key[1], 0) for key, count in at_first.items()}
    assert recover(RECOVERIES) == {"carried on", "admitted", "reloaded"}
    at_last = least_held(job, veterans, most)
    assert all(count <= most[key] for key, count in at_last.items()), f"{at_first} -> {at_last}"
    job.finish()
