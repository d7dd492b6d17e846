"""A job with `--in-place` restarts where it cannot be sure, and says why."""

import pytest
from msgspec.structs import replace

from ftd.core import timing
from ftd.core.detection.parked import common_parked
from ftd.core.ledger import IllegalRecord, extend
from ftd.protocol.consistency import Section
from ftd.protocol.job.in_place import Fitness, Parked
from ftd.sim.cluster import Cluster
from ftd.sim.script import Script
from tests.core.in_place.stories import (
    SET_UP_S,
    in_step,
    next_attempt,
    paths,
    training,
    why_restarted,
)

STAGES = {"holds": lambda trainers: {Section("model", "weights"): trainers.name}}
SPOILT = {"is_spoilt": lambda trainers: True}


@pytest.mark.parametrize(
    ("script", "victim", "reason"),
    [
        ({"fitness": {"obstacle": "it never calls run.attempt()"}}, "d", "never calls run.attempt"),
        ({"attempts": lambda trainers: False}, "d", "in a collective outside run.attempt()"),
        ({"fitness": {"follows_rank": False}}, "a", "has never read run.rank"),
        ({"fitness": {"follows_rank": False, "rank_0_stays": "it logs"}}, "a", "0, and it logs"),
        ({"fitness": {"pinned": 2}}, "b", "needs the ranks of host b"),
        ({"sharded": True}, "d", "made for 4 ranks, and not for 3"),
        ({"sharded": True, "block": 2}, "d", "give --world-multiple 2"),
        (STAGES, "d", "each rank has its own model"),
        (SPOILT | {"earliest": lambda trainers: 3}, "d", "step 1, but its snapshot is from before"),
        ({"nnodes": (4, 4)}, "d", "fewer hosts are left than the job needs, which is 4"),
    ],
)
def test_a_lost_host(script, victim, reason):
    cluster = training("abcd", **script)
    cluster[victim].kill()
    cluster.run_until(lambda: cluster.generation.number > 1, within=2)
    assert cluster.generation.in_place is None and reason in why_restarted(cluster)
    cluster.add(victim)
    cluster.trains_on("abcd", within=3 * SET_UP_S + 5)


@pytest.mark.parametrize(
    ("fitness", "victim"), [({"follows_rank": False}, "b"), ({"pinned": 2}, "c")]
)
def test_those_limits_leave_the_other_hosts_free_to_go(fitness, victim):
    cluster = training("abcd", fitness=fitness)
    cluster[victim].kill()
    assert next_attempt(cluster, within=1).path == "carried_on"


def test_a_fault_before_the_first_step():
    cluster = Cluster("abc", (2, 3), script=Script(step_s=5), in_place=True)
    cluster.run_until(lambda: cluster["c"].facts.attached, within=5)
    cluster["c"].kill()
    cluster.trains_on("ab", within=20)
    assert why_restarted(cluster) == "the trainers had yet to finish their first step"


def test_a_trainer_that_raises_has_the_others_rescued():
    cluster = training(rescue=True)
    cluster.script.crashes = in_step(cluster, "b", cluster.step + 1)
    next_attempt(cluster, within=2)
    assert (why_restarted(cluster), cluster.steps_lost) == ("rank 1 raised an error", 0)


@pytest.mark.parametrize(("start_s", "limit_s"), [(1, 10), (30, 30)])
def test_a_survivor_that_does_not_park_within_what_a_restart_costs(start_s, limit_s):
    cluster = training(rescue=True, start_s=start_s)
    cluster["b"].hang()
    cluster["c"].kill()
    cluster.run(limit_s)
    assert paths(cluster) == []
    next_attempt(cluster, within=3)
    assert f"host b did not get to a step boundary within {limit_s} s" in why_restarted(cluster)
    assert cluster.steps_lost == 0


def test_a_lone_hosts_killed_trainer():
    cluster = training("a", (1, 1), rescue=True, settings={"nproc": 2})
    cluster["a"].crash_trainer()
    next_attempt(cluster, within=1)
    assert why_restarted(cluster) == "no host is left whose trainers could all go on"


def test_replicas_that_come_to_differ():
    def holds(trainers):
        is_wrong = trainers.name == "b" and trainers.step > 7 and trainers.generation.number == 1
        return {Section("model", "synced"): "wrong" if is_wrong else "right"}

    cluster = training(snapshot_every=2, holds=holds)
    assert next_attempt(cluster, within=3).start_step == 6
    assert why_restarted(cluster) == "ranks differ in state that should be equal"


def only_alone(trainers):
    return trainers.name == "d" and all(m.name != "d" for m in trainers.generation.members)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ({"fitness": {"no_joins": "it scatters"}}, "cannot do the script's set-up alone: it scatt"),
        ({"crashes_on_import": only_alone}, "could not do the script's set-up alone"),
        ({"extra_start_s": lambda trainers: 1e6 * only_alone(trainers)}, "did not finish the"),
        ({"sharded": True}, "made for 3 ranks, and not for 4"),
        ({}, "built another model or other groups on host d"),
    ],
)
def test_a_join_that_cannot_be_in_place_loses_no_step(script, reason):
    cluster = training(step_s=5, **script)
    if not script:
        cluster.script.fitness = lambda trainers: Fitness(fingerprint=int(only_alone(trainers)))
    cluster.add("d")
    cluster.trains_on("abcd", within=timing.FLUSH_S + 10 * SET_UP_S)
    assert (paths(cluster), cluster.steps_lost) == (["restarted"], 0)
    assert reason in why_restarted(cluster)


def test_a_dropped_member_that_the_job_needs_and_that_cannot_stand_by():
    cluster = training("abd", (3, 3), rescue=True)
    cluster.script.crashes_on_import = lambda trainers: trainers.generation.number == 1
    cluster["d"].crash_trainer()
    cluster.trains_on("abd", within=2 * SET_UP_S + 2)
    assert (paths(cluster), cluster.steps_lost) == (["restarted"], 0)
    assert "host d could not do the script's set-up alone" in why_restarted(cluster)


def test_max_restarts_counts_recoveries_in_place():
    cluster = training(settings={"max_restarts": 1})
    cluster["b"].crash_trainer()
    cluster.trains_on("ac", within=1)
    cluster["c"].crash_trainer()
    cluster.run_until(lambda: cluster.state.status == "failed", within=5)
    assert "--max-restarts 1" in cluster.records[-1].body.reason


@pytest.mark.parametrize(
    ("ranks", "host"),
    [
        ([Parked(5), Parked(5, digest=7)], Parked(5, digest=7, sure_of=5)),
        ([Parked(5, digest=6), Parked(5, digest=7)], Parked(5, alike=False, sure_of=5)),
        ([Parked(5, in_doubt=True), Parked(6)], Parked(None, in_doubt=True, sure_of=6)),
        ([Parked(5, (1,), 2), Parked(5, (2,), 5)], Parked(None, earliest=5, sure_of=5)),
        ([Parked(None, saved=True), Parked(None, held=True)], Parked(None, held=True)),
    ],
)
def test_ranks_of_one_host_that_disagree_are_summed_up_like_those_of_two(ranks, host):
    assert common_parked(ranks) == host == common_parked([common_parked([r]) for r in ranks])
    assert common_parked([host]) == host


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"since": 0}, "keeps trainers that are not running"),
        ({"reloads": True}, "loads another step"),
        ({"step": 0}, "before its restore point"),
    ],
)
def test_the_ledger_refuses_a_generation_in_place_that_cannot_be(change, problem):
    cluster = training()
    cluster["c"].kill()
    good = next_attempt(cluster, within=1)
    bad = replace(good, in_place=replace(good.in_place, **change))
    with pytest.raises(IllegalRecord, match=problem):
        extend(cluster.ledger[-2], bad, cluster["a"].me.nonce, "nonce", 0)


def test_no_set_up_is_waited_for_if_a_restart_must_follow():
    cluster = training("abc", (3, 3), sharded=True, earliest=lambda trainers: 10**6)
    cluster["b"].crash_trainer()
    next_attempt(cluster, within=SET_UP_S / 2)
    assert "its snapshot is from before" in why_restarted(cluster)


def test_replicas_that_go_back_with_rank_0_say_why():
    fitness, settings = {"scripted": True, "block": 2}, {"world_multiple": 2}
    cluster = training("abcd", settings=settings, fitness=fitness, sharded=True, block=2)
    cluster["a"].kill()
    generation = next_attempt(cluster, within=2)
    (why,) = [cause.detail for cause in generation.causes if cause.kind == "unrescued"]
    assert generation.path == "reloaded" and "rank 0 alone may have changed" in why


def test_a_joiner_that_cannot_follow_is_restarted_with_the_rest_and_not_benched():
    cluster = training("ab")
    cluster.add("d")
    cluster.script.fitness = lambda t: Fitness("it cannot follow" * bool(t.generation.in_place))
    cluster.script.attempts = lambda trainers: False
    cluster.run_until(lambda: "d" in cluster.members, within=SET_UP_S + 2)
    cluster.run_until(lambda: cluster["d"].facts.attached, within=1)
    cluster["d"].trainers.fail("follow_on", "it cannot follow")
    next_attempt(cluster, within=2)
    assert (paths(cluster), len(cluster.members)) == (["admitted", "restarted"], 3)
