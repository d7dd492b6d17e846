"""Hosts that are drained, signalled, added or held in reserve."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ftd.core import timing
from ftd.core.job.spare import config_conflict
from ftd.exit_codes import FINISHED, STOPPED, USAGE
from ftd.protocol.job.launcher import Invocation
from ftd.protocol.records import Member
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script


def planned_only(**options):
    """A script in which only a flush can save the latest steps."""
    return Script(snapshot_every=1000, rescue=False, **options)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("name", "ad")
def test_a_drain_and_an_undrain_lose_no_step(name, sharded):
    cluster = Cluster.training(script=planned_only(sharded=sharded), nproc=2)
    cluster[name].drain()
    cluster.trains_on(set("abcd") - {name}, within=1)
    cluster.run_until(lambda: not cluster[name].job.is_needed, within=1)
    cluster.run(3)
    assert "drained" in cluster[name].orders.note
    cluster[name].drain(False)
    cluster.trains_on("abcd", within=1)
    assert cluster.causes == [("drained", name), ("joined", name)]
    assert cluster.steps_lost == 0


@pytest.mark.parametrize("after", [0.002, 0.01, 0.25, 0.26])
def test_a_drain_that_is_called_off_leaves_the_job_training(after):
    cluster = Cluster.training(script=planned_only())
    cluster["b"].drain()
    cluster.run(after)
    cluster["b"].drain(False)
    cluster.run(1)
    cluster.trains_on("abcd", within=1)
    assert cluster.steps_lost == 0


def test_draining_the_only_host_commits_and_waits():
    cluster = Cluster.training("a", (1, 1), script=planned_only())
    cluster["a"].drain()
    cluster.run_until(lambda: not cluster["a"].job.is_needed, within=1)
    assert cluster.saved_steps == [cluster.step]
    cluster["a"].drain(False)
    cluster.trains_on("a", within=1)
    assert cluster.steps_lost == 0


def test_hosts_that_join_a_second_apart_cause_one_resize():
    cluster = Cluster.training("ab", (2, 8), script=planned_only())
    for name in "cde":
        cluster.add(name)
        cluster.run(1)
    cluster.trains_on("abcde", within=3)
    assert (len(cluster.attempts), cluster.steps_lost) == (2, 0)


def test_a_joining_host_interrupts_nobody_until_it_is_warm():
    cluster = Cluster.training("abc")
    cluster.add("d", warm_s=8)
    cluster.run(7.9)
    assert len(cluster.attempts) == 1
    cluster.trains_on("abcd", within=1.2)


@pytest.mark.parametrize("link", ["ad", "da", "db"])
def test_a_host_with_a_broken_link_stays_out_and_names_the_pair(link):
    cluster = Cluster.training("abc")
    cluster.cut(*link)
    joiner = cluster.add("d")
    cluster.run(16)
    assert len(cluster.attempts) == 1
    assert joiner.orders.note.startswith(link[0]) and f"reach {link[1]}" in joiner.orders.note


def test_ranks_follow_natural_order_and_survivors_keep_theirs():
    cluster = Cluster.training(["n2", "n10", "n1"], (2, 3))
    assert cluster.members == ["n1", "n2", "n10"]
    cluster["n2"].kill()
    cluster.add("n0")
    cluster.trains_on(["n0", "n1", "n10"], within=3)
    assert cluster.members == ["n1", "n10", "n0"]


def test_explicit_node_ranks_are_honoured():
    cluster = Cluster(nnodes=(3, 3))
    for name, node_rank in zip("abc", (2, 0, 1), strict=True):
        cluster.add(name, node_rank=node_rank)
    cluster.trains_on("abc", within=3)
    assert cluster.members == ["b", "c", "a"]


def test_a_spare_causes_no_restart_and_exits_0_with_the_job():
    cluster = Cluster.training("abc", (2, 2), script=Script(steps=20))
    assert cluster["c"].orders.note == "waiting as a spare"
    assert cluster.exits(within=5) == {FINISHED}
    assert len(cluster.attempts) == 1


@pytest.mark.parametrize("victim", "ab")
def test_a_spare_takes_the_place_of_a_lost_host(victim):
    cluster = Cluster.training("abc", (2, 2))
    cluster[victim].kill()
    cluster.trains_on(set("abc") - {victim}, within=2)
    assert cluster.steps_lost == 0


def test_the_world_stays_a_multiple():
    cluster = Cluster.training(nproc=2, world_multiple=4)
    cluster["b"].kill()
    cluster.trains_on("ac", within=1)
    assert cluster["d"].orders.note == "waiting as a spare"
    cluster.run(5)
    assert len(cluster.attempts) == 2
    cluster.add("e")
    cluster.trains_on("acde", within=2)


def test_a_host_with_other_settings_is_told_which():
    cluster = Cluster.training("ab")
    odd = cluster.add("c", settings=replace(cluster.settings, nnodes=(1, 4)))
    cluster.run(3)
    assert odd.exit.code == USAGE
    assert "--nnodes is 1:4 here but 2:4 there" in odd.exit.message
    assert len(cluster.attempts) == 1


def test_a_second_host_of_one_name_is_turned_away():
    cluster = Cluster.training("ab")
    twin = cluster.add("b")
    cluster.run(3)
    assert twin.exit.code == USAGE and "--node-name" in twin.exit.message
    assert len(cluster.attempts) == 1


def test_a_host_that_is_started_again_at_once_is_no_twin():
    cluster = Cluster.training("ab")
    cluster["a"].kill()
    again = cluster.add("a")
    cluster.run(1)
    cluster.trains_on("ab", within=4)
    assert again.me in cluster.generation.members


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("name", "ac")
def test_a_signalled_host_hands_over_and_leaves(name, sharded):
    cluster = Cluster.training(script=planned_only(sharded=sharded))
    cluster[name].signal()
    cluster.trains_on(set("abcd") - {name}, within=1)
    cluster.run(1)
    assert cluster[name].exit.code == STOPPED
    assert (cluster.causes, cluster.steps_lost) == ([("signalled", name)], 0)


@pytest.mark.parametrize("apart", [0, 0.1, 0.3])
def test_a_signal_to_every_host_commits_the_last_step_and_stops(apart):
    cluster = Cluster.training(script=planned_only(sharded=True))
    cluster.upload_s = 2
    for host in cluster.hosts.values():
        host.signal()
        cluster.run(apart)
    assert cluster.exits(within=6) == {STOPPED}
    assert cluster.state.status == "stopped"
    assert (cluster.saved_steps[-1], cluster.steps_lost) == (cluster.step, 0)


def test_a_signal_before_the_job_has_formed_ends_the_wait():
    cluster = Cluster("ab", (3, 3))
    cluster.run(1)
    for host in cluster.hosts.values():
        host.signal()
    assert cluster.exits(within=1) == {STOPPED}


def test_a_script_without_hooks_is_restarted_for_a_drain_and_finishes():
    cluster = Cluster("abc", (2, 3), script=Script(steps=12, hooked=False))
    cluster.run(2)
    cluster["a"].drain()
    assert cluster.exits(within=4) == {FINISHED}
    assert cluster.members == ["b", "c"]


@pytest.mark.parametrize("before_end", [0.01, 0.2, 0.3])
def test_a_drain_at_the_last_step_does_not_keep_the_job_from_finishing(before_end):
    cluster = Cluster.training(script=planned_only(steps=8))
    cluster.run(0.5 - before_end)
    cluster["b"].drain()
    assert cluster.exits(within=3) == {FINISHED}
    assert cluster.saved_steps[-1] == 8


def test_a_stop_on_one_rank_ends_the_loop_on_all():
    cluster = Cluster("abcd", script=Script(stops=lambda t: (t.name, t.step) == ("c", 5)))
    assert cluster.exits(within=4) == {FINISHED}
    assert cluster.saved_steps in ([6], [7])


def test_a_stop_outlives_the_host_that_called_it():
    script = Script(stops=lambda t: (t.name, t.step) == ("c", 5))
    cluster = Cluster.training(script=script)
    cluster.run(0.02)
    cluster["c"].kill()
    assert cluster.exits(within=4) == {FINISHED}
    assert cluster.saved_steps[-1] in (6, 7)


def test_hosts_that_leave_with_shards_stay_until_the_others_have_loaded_them():
    cluster = Cluster.training(script=Script(sharded=True, snapshot_every=99, persist_every=1))
    cluster.script.start_s = 1
    cluster["c"].signal()
    cluster["d"].signal()
    cluster.trains_on("ab", within=2)
    assert cluster.causes == [("signalled", "c"), ("signalled", "d")]


def test_the_last_host_to_be_signalled_waits_to_hear_from_those_that_hold_the_shards():
    cluster = Cluster.training(script=planned_only(sharded=True))
    cluster.cut("b", "d")
    for name in "abc":
        cluster[name].signal()
    cluster.run_until(lambda: cluster.members == ["d"], within=1)
    cluster["d"].signal()
    cluster.run(0.5)
    cluster.heal()
    assert cluster.exits(within=4) == {STOPPED}
    assert cluster.saved_steps == [cluster.step]


def test_a_flush_that_one_rank_cannot_make_does_not_park_the_job_for_ever():
    script = Script(skips_snapshot=lambda t: t.name == "b" and t.step > 4)
    cluster = Cluster.training("ab", (2, 3), script=script)
    cluster.add("c")
    cluster.trains_on("abc", within=timing.FLUSH_S + 5)


def test_flushes_that_were_called_off_halfway_do_not_use_up_the_slots():
    script = planned_only(skips_snapshot=lambda t: t.name == "b" and t.step > 4)
    cluster = Cluster.training("ab", (1, 2), script=script)
    for _ in range(3):
        cluster["b"].drain()
        cluster.run(0.6)
        cluster["b"].drain(False)
        cluster.run(0.6)
    script.skips_snapshot = lambda t: False
    cluster["b"].drain()
    cluster.trains_on("a", within=4)
    assert cluster.steps_lost == 0


def test_a_host_with_another_script_is_not_taken_for_a_spare():
    view = Cluster.training().ledger[-1]
    members = tuple(replace(member, script="a.py") for member in view.generation.members)
    view = replace(view, generation=replace(view.generation, members=members))
    peers = SimpleNamespace(namesake=None, hears_coordinator=lambda now: True)
    for script, role, refused in (
        ("b.py", "default", True),
        ("a.py", "default", False),
        ("b.py", "reader", False),
    ):
        me = Member("e", "e#4", ("e", 4), 1, role=role, script=script)
        problem = config_conflict(Invocation(me, view.state.settings, "", 0), view, peers, 0)
        assert ("another --rdzv-id" in problem) == refused
