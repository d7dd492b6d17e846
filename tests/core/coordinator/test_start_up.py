"""Start-ups of minutes and exits of a minute."""

import pytest

from ftd.core.incidents import describe
from ftd.exit_codes import STOPPED
from ftd.protocol.records import Noticed
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script


def starting(names="abc", nnodes=(2, 4), **script):
    cluster = Cluster(names, nnodes, script=Script(**{"start_s": 100, "works": True, **script}))
    cluster.run(10)
    assert len(cluster.attempts) == 1
    return cluster


@pytest.mark.parametrize(
    ("change", "members"), [(lambda c: c["c"].drain(), "ab"), (lambda c: c.add("d"), "abcd")]
)
def test_a_planned_change_waits_for_start_up_and_says_so(change, members):
    cluster = starting()
    change(cluster)
    cluster.run(85)
    assert (
        len(cluster.attempts) == 1 and "waits for the script's start-up" in cluster["a"].notes[-1]
    )
    cluster.trains_on(members, within=110)
    assert all(trainers.entered for trainers in cluster.worlds[1].trainers.values())


def test_a_signalled_host_waits_only_for_a_while_and_a_whole_job_not_at_all():
    cluster = starting()
    cluster["c"].signal()
    cluster.run_until(lambda: not cluster["c"].alive, within=17)
    assert cluster.now > 24
    for name in "ab":
        cluster[name].signal()
    assert cluster.exits(within=1) == {STOPPED}


def test_a_forced_drain_and_a_script_without_hooks_do_not_wait():
    for cluster, now in ((starting(), True), (starting(hooked=False), False)):
        cluster["c"].drain(now=now)
        cluster.run(1)
        assert cluster.members == ["a", "b"]


def test_a_first_start_up_that_stands_still_is_reported_once_with_its_stacks():
    cluster = starting(works=False, start_s=200)
    cluster.trains_on("abc", within=200)
    cluster.run(1)
    [notice] = cluster.bodies(Noticed)
    assert "no sign of work for 30 s" in describe(notice.causes)
    assert notice.causes[0].stacks[0].ranks == (0, 1, 2)
    assert cluster.causes == [] and "no sign of work" not in cluster["a"].orders.note


def test_one_that_works_is_not():
    cluster = starting()
    cluster.trains_on("abc", within=100)
    assert cluster.bodies(Noticed) == []


def test_a_silent_start_up_of_over_ten_minutes_is_no_hang_at_any_start():
    cluster = starting("ab", (1, 2), works=False, start_s=700, step_s=5)
    cluster.trains_on("ab", within=710)
    cluster["b"].kill()
    cluster.trains_on("a", within=720)
    assert cluster.causes == [("lost", "b")]


def test_a_quiet_step_gets_as_long_as_a_restart_costs():
    cluster = starting("ab", extra_s=lambda t: 80 * (t.step == 5 and t.name == "a"), works=False)
    cluster.run_until(lambda: cluster.step == 10, within=200)
    assert cluster.causes == []
    cluster["b"].hang()
    cluster.run_until(lambda: cluster.causes, within=125)


def test_the_wait_for_trainers_to_exit_follows_their_last_exit():
    cluster = Cluster.training("abc", script=Script(exit_s=60))
    cluster["b"].crash_trainer()
    cluster.run(63)
    cluster.script.exit_s = 200
    cluster["c"].crash_trainer()
    cluster.run(203)
    cluster.trains_on("abc", within=1)
    assert cluster.causes == [("crashed", "b"), ("crashed", "c")]


def test_a_drain_waits_for_a_step_of_over_ten_minutes():
    script = Script(step_s=900, rescue=False, snapshot_every=10, works=True)
    cluster = Cluster("ab", (1, 2), script=script, hang_timeout=0)
    cluster.run_until(lambda: cluster.step == 1, within=910)
    cluster.run(1)
    cluster["b"].drain()
    cluster.run_until(lambda: cluster.members == ["a"], within=905)
    assert cluster.generation.start_step == 2


def test_a_straggler_is_ejected_once_it_has_cost_as_much_as_a_restart():
    cluster = starting(start_s=60)
    cluster.trains_on("abc", within=60)
    cluster.run(10)
    cluster["c"].slowdown = 4
    cluster.run(75)
    assert cluster.causes == [] and "is slow" in cluster["a"].orders.note
    cluster.run_until(lambda: cluster.causes == [("straggler", "c")], within=25)


def test_the_only_holder_of_the_state_may_stall_as_a_host_joins():
    cluster = Cluster.training("a", (1, 2), script=Script(start_s=2))
    cluster.add("b")
    cluster.run_until(lambda: cluster.members == ["a", "b"], within=3)
    cluster["a"].pause(20)
    cluster.trains_on("ab", within=30)
    assert cluster.steps_lost == 0
    assert any("host a, which alone holds" in note for note in cluster["b"].notes)
