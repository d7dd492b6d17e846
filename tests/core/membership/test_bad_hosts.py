"""Hosts that keep failing never end a job that can do without them, and bad scripts still do."""

from itertools import pairwise

import pytest

from ftd.core.coordinator.restart_policy import MAX_CRAWLS, MAX_TRIES, OUTAGE_S
from ftd.core.incidents import describe
from ftd.exit_codes import FAILED, FINISHED
from ftd.protocol.records import Ended
from ftd.sim.cluster import Cluster
from ftd.sim.jobs import Defect, afflict
from ftd.sim.trainers import Script


def with_bad(bad, defect, names="abcd", nnodes=(2, 4), script=None, **settings):
    """The hosts go bad once the job has a few checkpoints that it could fall back to."""
    script, defects = Script(**{"works": True, **(script or {})}), {}
    script.persist_every = 2
    afflict(script, defects)
    cluster = Cluster.training(names, nnodes, 7, script=script, **settings)
    defects.update(dict.fromkeys(bad, defect))
    if defect.after_steps is None:
        cluster[bad[0]].crash_trainer()
    return cluster


def count(cluster, kind):
    return sum(found == kind for found, _ in cluster.causes)


@pytest.mark.parametrize("survivors", ["raise", "block", "abort"])
@pytest.mark.parametrize("how", ["raises", "aborts"])
@pytest.mark.parametrize(
    ("start_s", "after_steps"),
    [(25, 0), (25, None), (0.1, 0), pytest.param(120, 0, marks=pytest.mark.long)],
)
def test_a_bad_host_stays_out_until_the_others_have_trained(start_s, after_steps, how, survivors):
    script = {"start_s": start_s, "survivors": survivors, "step_s": 1}
    cluster = with_bad("c", Defect(how, after_steps), "abc", (2, 3), script)
    cluster.trains_on("ab", within=3 * start_s + 10)
    number = cluster.generation.number
    cluster.run(3 * start_s)
    assert cluster.generation.number == number
    assert set(cluster.causes) == {("crashed", "c"), ("benched", "c")}
    assert cluster.steps_lost <= 1


@pytest.mark.parametrize("bad", ["bc", "ad", "abc"])
@pytest.mark.parametrize("staggered", [False, True])
def test_several_bad_hosts_are_left_out_whether_they_fail_together_or_in_turn(bad, staggered):
    cluster = with_bad(bad, Defect("raises", None), "abcde", (5 - len(bad), 5))
    cluster.script.extra_start_s = lambda t: staggered * 3 * "abcde".index(t.name)
    cluster.trains_on(set("abcde") - set(bad), within=70)
    assert count(cluster, "distrusted") == 0


@pytest.mark.long
def test_hosts_that_hang_at_every_start_are_left_out_beyond_the_cap_on_ejections():
    cluster = with_bad("c", Defect("hangs", 0))
    cluster.script.hangs = lambda t: t.name == "c" or (t.name == "d" and "c" not in cluster.members)
    cluster.trains_on("ab", within=2000)


@pytest.mark.parametrize("after_steps", [0, 1])
@pytest.mark.parametrize(("bad", "rest"), [("cd", "ab"), ("bcd", "a")])
def test_hosts_that_keep_hanging_together_sit_out(bad, rest, after_steps):
    cluster = with_bad(bad, Defect("hangs", after_steps), nnodes=(1, 4))
    cluster.trains_on(rest, within=400)
    assert count(cluster, "stuck") <= 3


def test_a_step_gets_one_second_chance_however_many_hosts_hang_in_it():
    script = Script(step_s=1, sharded=True, snapshot_every=100)
    script.hangs = lambda t: t.name in "bc" and t.step == 3
    cluster = Cluster("ab", (2, 2), script=script)
    for name in "cd":
        cluster.add(name)
        cluster.run(1)
    cluster.run_until(lambda: cluster.step > 3, within=600)
    assert [host for kind, host in cluster.causes if kind == "hung"] == ["b", "b", "c"]


@pytest.mark.parametrize("nnodes", [(2, 2), (1, 1)])
def test_a_spare_replaces_a_host_that_crashes_ten_steps_after_every_start(nnodes):
    cluster = with_bad("a", Defect("raises", 10), "abc"[: nnodes[1] + 1], nnodes)
    cluster.run(120)
    assert "a" not in cluster.members and len(cluster.members) == nnodes[1]
    assert count(cluster, "crashed") == 3


def test_its_waits_follow_the_cost_of_a_restart_and_grow():
    cluster = with_bad("c", Defect("raises", 0), "abc", (2, 3), {"start_s": 10, "step_s": 1})
    cluster.run(420)
    starts = [view.head for view in cluster.ledger if view.head.body in cluster.attempts]
    waits = [b.time - a.time - 10 for a, b in pairwise(starts) if len(a.body.members) == 2]
    assert len(waits) == 3 and waits[0] >= 40
    assert all(later > 1.9 * earlier for earlier, later in pairwise(waits))


def test_the_evidence_outlives_the_hosts_launcher_and_the_coordinator():
    cluster = with_bad("c", Defect("raises", 0), nnodes=(2, 4), script={"start_s": 10})
    cluster.trains_on("abd", within=40)
    for name in "ac":
        cluster[name].kill()
    cluster.add("c")
    cluster.trains_on("bd", within=20)
    cluster.run(20)
    assert cluster.members == ["b", "d"] and "cooling down" in cluster["c"].orders.note


def test_a_host_that_dies_at_every_start_is_left_out_too():
    cluster = Cluster.training("abc", (2, 3), script=Script(start_s=5))

    def dies(trainers):
        if trainers.name == "c":
            cluster.later(0, trainers.host.kill)
            cluster.later(1, cluster.add, "c")
        return False

    cluster.script.crashes_on_import = dies
    cluster["c"].crash_trainer()
    cluster.run(200)
    assert count(cluster, "lost") <= 6


def test_a_bad_hosts_failures_are_free_of_the_restart_limit():
    cluster = with_bad("c", Defect("raises", 0), max_restarts=1)
    cluster.run(100)
    cluster.trains_on("abd", within=10)
    assert cluster.generation.restart_counts.restarts > 3


def test_a_known_bad_host_that_stands_in_for_a_missing_one_costs_no_checkpoint():
    cluster = with_bad("c", Defect("raises", 0), "abc", (2, 3))
    cluster.trains_on("ab", within=5)
    cluster["b"].kill()
    cluster.run(400)
    cluster.add("b")
    cluster.trains_on("ab", within=40)
    assert count(cluster, "distrusted") == 0 and ("needed", "c") in cluster.causes


def test_an_innocent_host_gives_its_seat_on_the_bench_to_the_bad_one():
    cluster = Cluster.training("abc", (2, 3), script=Script(start_s=5))
    for _ in range(2):
        cluster["b"].crash_trainer()
        cluster.run(3)
    assert cluster.members == ["a", "c"]
    cluster.script.crashes = lambda t: t.name == "c"
    cluster.trains_on("ab", within=30)


def test_a_script_without_hooks_does_without_a_bad_host_for_longer_than_any_start_up():
    script = Script(hooked=False, start_s=90, crashes_on_import=lambda t: t.name == "c")
    cluster = Cluster("abc", (2, 3), script=script)
    cluster.run(1000)
    assert cluster.members == ["a", "b"] and len(cluster.attempts) == 3


@pytest.mark.parametrize("aborts", [False, True])
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.long
def test_a_script_that_fails_everywhere_after_a_long_uneven_start_up_stops(hooked, aborts):
    script = Script(
        start_s=100,
        works=True,
        hooked=hooked,
        extra_start_s=lambda t: 5 * "abcd".index(t.name),
        crashes_on_import=lambda t: True,
        aborts=lambda t: aborts,
    )
    cluster = Cluster("abcd", script=script)
    assert cluster.exits(within=1000) == {FAILED}
    assert len(cluster.attempts) <= (MAX_TRIES + 3 if aborts else MAX_TRIES)


def test_a_bug_of_rank_0_is_not_tried_on_every_host_of_a_large_job():
    script = Script(crashes=lambda t: 0 in t.ranks and t.step == 3)
    cluster = Cluster("abcdefghijkl", (2, 12), script=script)
    assert cluster.exits(within=30) == {FAILED}
    assert len(cluster.attempts) <= 7


def test_an_error_after_the_optimizer_is_skipped_once_aloud_and_then_ends_the_job():
    script = Script(snapshot_every=4, crashes_late=lambda t: 0 in t.ranks and t.step % 10 == 9)
    cluster = Cluster("abc", (2, 3), script=script)
    assert cluster.exits(within=90) == {FAILED}
    assert "left of step 9 on host a (rank 0) is skipped" in describe(cluster.attempts[1].causes)
    assert count(cluster, "skipped") == 1 and cluster.step == 20


def test_a_return_costs_one_restart_although_the_typical_step_wavers():
    script = {"jitter": 0.6, "exit_s": 1, "step_s": 0.5}
    cluster = with_bad("c", Defect("raises", 0), "abc", (2, 3), script)
    cluster.run(120)
    assert count(cluster, "joined") >= 2 and count(cluster, "interrupted") == 0
    notes = cluster["c"].notes
    assert notes.count("waiting as a spare") <= count(cluster, "joined") + 1


@pytest.mark.parametrize("outage_s", [15, 200])
@pytest.mark.parametrize("ranks", [range(4), [0]])
def test_a_job_that_has_trained_outlasts_an_outage_of_its_data(outage_s, ranks):
    cluster = Cluster.training(script=Script(steps=40, persist_every=2))
    until = cluster.now + outage_s
    cluster.script.lacks_data = lambda t: cluster.now < until and t.ranks[0] in ranks
    assert cluster.exits(within=outage_s + 60) == {FINISHED}
    assert count(cluster, "distrusted") == 0 and count(cluster, "outage")
    assert cluster.steps_lost <= 1


def test_any_error_is_waited_out_for_as_long_as_the_job_has_trained():
    cluster = Cluster.training("ab", (2, 2), 100, script=Script(steps=110, step_s=1))
    until = cluster.now + 60
    cluster.script.crashes = lambda t: cluster.now < until
    assert cluster.exits(within=120) == {FINISHED}


def test_an_outage_that_does_not_end_fails_the_job_with_its_work_committed():
    cluster = Cluster.training(script=Script(snapshot_every=1))
    cluster.script.lacks_data = lambda t: True
    assert cluster.exits(within=OUTAGE_S + 120) == {FAILED}
    assert cluster.now > OUTAGE_S and cluster.saved_steps == [6]


@pytest.mark.parametrize("in_first_step", [False, True])
def test_a_job_that_has_never_trained_does_not_wait_for_its_data(in_first_step):
    cluster = Cluster("a", (2, 2), script=Script(lacks_data=lambda t: t.entered == in_first_step))
    cluster.run(20)
    cluster.add("b")
    assert cluster.exits(within=10) == {FAILED}


@pytest.mark.parametrize(("survivors", "epilogue_s"), [("raise", 0.05), ("block", 1000)])
def test_a_rank_that_leaves_the_loop_alone_is_named_with_the_way_to_stop(survivors, epilogue_s):
    script = Script(survivors=survivors, epilogue_s=epilogue_s)
    script.breaks = lambda t: 0 in t.ranks and t.step >= 10
    cluster = Cluster("abc", (2, 3), script=script)
    assert cluster.exits(within=20) == {FAILED}
    words = describe(cluster.bodies(Ended)[0].causes)
    assert "host a (rank 0) left its loop after step 10" in words and "run.stop()" in words
    assert len(cluster.attempts) == 1


def test_restarts_are_bounded_against_the_steps_that_they_gain():
    script = Script(start_s=20, crashes=lambda t: t.step > t.generation.start_step)
    cluster = Cluster("ab", (2, 2), script=script)
    assert cluster.exits(within=300) == {FAILED}
    assert len(cluster.attempts) == MAX_CRAWLS
    assert "far less training than a restart costs" in cluster.bodies(Ended)[0].reason
