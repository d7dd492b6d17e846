"""Trainers that fail: who is blamed, how often the job tries again, and when it gives up."""

from itertools import pairwise

import pytest

from ftd.core.coordinator.restart_policy import MAX_TRIES, UNHOOKED_PROGRESS_S
from ftd.exit_codes import FAILED, FINISHED
from ftd.protocol.records import Ended, Generation
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script


def tracebacks(cluster):
    bodies = cluster.bodies(Generation | Ended)
    return [cause.traceback for body in bodies for cause in body.causes if cause.traceback]


@pytest.mark.parametrize(
    ("script", "error"),
    [
        (Script(crashes_on_import=lambda t: True), "ImportError"),
        (Script(crashes=lambda t: t.step == 7), "ValueError"),
        (Script(crashes=lambda t: t.step == 7, snapshot_every=1000, rescue=False), "ValueError"),
    ],
)
def test_a_script_that_always_fails_is_tried_a_few_times_and_shown_once(script, error):
    cluster = Cluster("abcd", script=script, max_restarts=100)
    assert cluster.exits(within=25) == {FAILED}
    assert len(cluster.attempts) == MAX_TRIES
    [traceback] = tracebacks(cluster)
    assert error in traceback
    assert {kind for kind, _ in cluster.causes} == {"crashed"}


def test_attempts_without_progress_come_further_and_further_apart():
    cluster = Cluster("ab", (2, 2), script=Script(crashes_on_import=lambda t: True))
    cluster.exits(within=20)
    starts = [view.head.time for view in cluster.ledger if view.head.body in cluster.attempts]
    gaps = [later - earlier for earlier, later in pairwise(starts)]
    assert all(later > 1.5 * earlier for earlier, later in pairwise(gaps))


def test_a_bug_on_one_rank_is_the_root_cause_whichever_host_has_that_rank():
    cluster = Cluster("abcd", script=Script(crashes=lambda t: 1 in t.ranks and t.step == 3))
    assert cluster.exits(within=30) == {FAILED}
    assert [traceback.splitlines()[-1] for traceback in tracebacks(cluster)] == [
        "ValueError: bad batch"
    ]
    assert cluster.saved_steps == [3]


def test_the_restart_limit_is_job_wide_and_planned_changes_are_free():
    cluster = Cluster.training(max_restarts=1)
    for _ in range(3):
        cluster["d"].drain()
        cluster.trains_on("abc", within=2)
        cluster["d"].drain(False)
        cluster.trains_on("abcd", within=2)
    cluster["a"].crash_trainer()
    cluster.run(2)
    assert cluster.generation.restart_counts.restarts == 1
    cluster["b"].crash_trainer()
    assert cluster.exits(within=2) == {FAILED}
    assert "--max-restarts 1" in cluster.bodies(Ended)[0].reason


def test_failures_with_progress_between_them_never_end_the_job():
    cluster = Cluster.training(nnodes=(4, 4))
    for _ in range(4 * MAX_TRIES):
        cluster["b"].crash_trainer()
        cluster.run(1)
    cluster.trains_on("abcd", within=1)


def test_a_host_that_always_fails_sits_out_for_longer_each_time():
    script = Script(step_s=1, crashes=lambda t: t.name == "c")
    cluster = Cluster("abc", (2, 3), script=script)
    cluster.run(95)
    sat_out = [view.head for view in cluster.ledger if view.head.body in cluster.attempts]
    waits = [b.time - a.time for a, b in pairwise(sat_out) if len(a.body.members) == 2]
    assert len(waits) >= 2 and all(later > 1.5 * earlier for earlier, later in pairwise(waits))
    cluster.trains_on("ab", within=10)
    assert "cooling down" in cluster["c"].orders.note
    script.crashes = lambda t: False
    cluster["c"].drain(False)
    cluster.trains_on("abc", within=4)


def test_ranks_that_leave_the_loop_at_different_steps_never_exit_0():
    cluster = Cluster("ab", (2, 2), script=Script(breaks=lambda t: (t.name, t.step) == ("b", 3)))
    assert cluster.exits(within=30) == {FAILED}


def test_a_crash_after_the_block_is_a_failure_and_is_tried_again():
    cluster = Cluster.training(script=Script(steps=6, epilogue_s=2))
    cluster.run(1)
    cluster["b"].crash_trainer()
    assert cluster.exits(within=4) == {FINISHED}
    assert (cluster.causes, cluster.steps_lost) == ([("crashed", "b")], 0)


def test_a_script_that_takes_minutes_to_reach_the_same_error_is_not_tried_for_ever():
    script = Script(start_s=UNHOOKED_PROGRESS_S + 1, crashes_on_import=lambda t: True)
    cluster = Cluster("a", (1, 1), script=script)
    assert cluster.exits(within=MAX_TRIES * (script.start_s + 5)) == {FAILED}


def test_a_joiner_with_which_collectives_fail_sits_out():
    cluster = Cluster.training("abc")

    def collectives_fail(trainers):
        if trainers.generation.world_size == 4:
            trainers.later(0, lambda: trainers.fail("follow_on", "connectFullMesh failed"))
        return False

    cluster.script.crashes_on_import = collectives_fail
    cluster.add("d")
    cluster.run(100)
    benched = [c.host for g in cluster.bodies(Generation) for c in g.causes if c.kind == "benched"]
    assert len(benched) >= 2 and set(benched) == {"d"}
    cluster.trains_on("abc", within=10)
