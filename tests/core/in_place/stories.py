"""What the stories of recovery in place share."""

from itertools import pairwise

from ftd.protocol.job.in_place import Fitness
from ftd.sim.cluster import Cluster
from ftd.sim.script import Script

SET_UP_S = 8


def training(names="abc", nnodes=(2, 4), settings=None, fitness=None, **script):
    """A job with a long set-up and rare snapshots, so that a restart or a lost step shows."""
    if fitness is not None:
        script["fitness"] = lambda trainers: Fitness(**{"follows_rank": True} | fitness)
    script = Script(**{"start_s": SET_UP_S, "snapshot_every": 1000, "rescue": False} | script)
    return Cluster.training(names, nnodes, script=script, in_place=True, **settings or {})


def stand_by(cluster, *names):
    """Adds hosts beyond the job's maximum, and runs until they have done their set-up."""
    hosts = [cluster.add(name) for name in names]
    cluster.run_until(lambda: all(h.standby and h.standby.is_ready for h in hosts), SET_UP_S + 3)
    cluster.run(0.1)


def next_attempt(cluster, within):
    count = len(cluster.attempts)
    cluster.run_until(lambda: len(cluster.attempts) > count, within)
    return cluster.generation


def paths(cluster):
    return [generation.path for generation in cluster.attempts[1:]]


def why_restarted(cluster):
    return " | ".join(
        cause.detail
        for record in cluster.records
        for cause in getattr(record.body, "causes", ())
        if cause.kind == "restarted"
    )


def in_step(cluster, host, step):
    """A callback that holds for one host, in one step of the present generation."""
    number = cluster.generation.number
    return lambda t: (t.name, t.step, t.generation.number) == (host, step, number)


def longest_pause(cluster, until, within):
    """Runs until the condition holds and a further step has finished. Returns the longest gap."""
    times = [cluster.worlds[cluster.state.generation].stepped_at]
    cluster.on_step = lambda: times.append(cluster.now)
    cluster.run_until(until, within)
    count = len(times)
    cluster.run_until(lambda: len(times) > count, within)
    gaps = (later - earlier for earlier, later in pairwise(times))
    return max(gaps) - cluster.script.step_s
