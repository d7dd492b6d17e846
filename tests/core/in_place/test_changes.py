"""Drains and joins of a job with `--in-place`, and the spares that stand by for them."""

import pytest

from ftd.core import timing
from ftd.core.job.events import OperatorAsked
from ftd.exit_codes import DISMISSED, FINISHED, STOPPED
from ftd.protocol.job.in_place import StandBy
from ftd.protocol.job.peers import HealthVerdict, OperatorRequest
from tests.core.in_place.stories import (
    SET_UP_S,
    longest_pause,
    next_attempt,
    paths,
    stand_by,
    training,
    why_restarted,
)


@pytest.mark.parametrize("host", "ac")
def test_a_drain_copies_nothing_and_is_complete_once_the_others_have_a_snapshot(host):
    cluster = training(copy_s=2)
    cluster[host].drain()
    next_attempt(cluster, within=0.3)
    cluster.run(1)
    assert not any(h.snapshot.final for h in cluster["b"].facts.holdings)
    assert cluster[host].job.is_needed  # it holds part of what the job would fall back on
    cluster.run_until(lambda: not cluster[host].job.is_needed, within=2)
    assert (paths(cluster), cluster.steps_lost) == (["carried_on"], 0)


def test_a_drain_flushes_where_the_others_have_to_load():
    cluster = training(per_rank=True)
    cluster["b"].drain()
    cluster.trains_on("ac", within=1)
    assert (paths(cluster), cluster.steps_lost) == (["reloaded"], 0)


def test_a_drain_saves_after_all_if_the_small_values_prove_to_differ():
    cluster = training(digest=lambda trainers: trainers.ranks[0])
    cluster["b"].drain()
    cluster.trains_on("ac", within=1)
    assert (paths(cluster), cluster.steps_lost) == (["reloaded"], 0)
    assert {rank for h in cluster.generation.restore.holders for rank in h.ranks} == {0, 1, 2}


def test_the_job_trains_while_a_joiner_sets_up_and_takes_it_in_at_once():
    cluster = training(step_s=0.05)
    began = cluster.now
    cluster.add("d")
    assert longest_pause(cluster, lambda: "d" in cluster.members, SET_UP_S + 2) < 0.05
    assert cluster.now - began < SET_UP_S + timing.JOIN_WINDOW_S
    assert (paths(cluster), cluster.steps_lost) == (["admitted"], 0)
    assert any("host d does the script's set-up" in note for note in cluster["a"].notes)
    cluster.run(1)
    assert cluster["d"].orders.stand_by is None


def test_a_ready_joiner_does_not_wait_for_a_slow_one():
    cluster = training("ab", extra_start_s=lambda trainers: 30 * (trainers.name == "c"))
    cluster.add("c"), cluster.add("d")
    cluster.trains_on("abd", within=SET_UP_S + 2)
    cluster.trains_on("abcd", within=32)
    assert paths(cluster) == ["admitted", "admitted"]


def test_a_ready_spare_takes_the_place_of_a_drained_host():
    cluster = training("abc", (2, 3), sharded=True)
    stand_by(cluster, "d")
    cluster["b"].drain()
    cluster.trains_on("acd", within=1)
    assert (cluster.members, paths(cluster), cluster.steps_lost) == ([*"adc"], ["admitted"], 0)


@pytest.mark.parametrize(("leave", "trains"), [("drain", True), ("signal", False)])
def test_a_drain_waits_in_training_for_its_replacement_but_a_signal_saves_at_once(leave, trains):
    cluster = training("abc", (3, 3))
    cluster.add("d")
    cluster.run(1)
    step = cluster.step
    getattr(cluster["b"], leave)()
    cluster.trains_on("acd", within=SET_UP_S + 1)
    assert (paths(cluster), cluster.steps_lost) == (["admitted"], 0)
    assert (cluster.generation.start_step > step + 20) == trains


@pytest.mark.parametrize(
    ("names", "nproc", "first_rank", "size"), [("abc", 2, 4, 6), ("a", 2, 2, 4), ("a", 1, 1, 2)]
)
def test_a_spare_sets_up_at_the_members_size_but_never_as_rank_0(names, nproc, first_rank, size):
    cluster = training(names, (1, len(names)), settings={"nproc": nproc})
    stand_by(cluster, "z")
    assert cluster["z"].orders.stand_by == StandBy(cluster.generation.number, first_rank, size)


def test_a_spare_keeps_its_set_up_through_recoveries_and_daemons_but_not_through_a_restart():
    cluster = training("abcd", (2, 4))
    stand_by(cluster, "x", "y", "z")
    standby = cluster["z"].standby
    cluster["a"].kill()
    cluster.trains_on("bcdx", within=3)
    cluster["z"].kill_daemon()
    cluster["z"].start_daemon()
    cluster.run(2)
    assert cluster["z"].standby is standby
    cluster["b"].trainers.fail("exception", "ValueError")
    next_attempt(cluster, within=1)
    cluster.run_until(lambda: cluster["z"].standby is None, within=1)
    cluster.run_until(lambda: cluster["z"].standby, within=SET_UP_S + 2)
    assert cluster["z"].standby.order.since == cluster.generation.number


@pytest.mark.parametrize(
    "strike", [lambda h: h.drain(), lambda h: setattr(h, "unfit", HealthVerdict("failed", "Xid"))]
)
def test_a_spare_that_wants_out_stops_standing_by(strike):
    cluster = training("ab", (2, 2))
    stand_by(cluster, "c")
    strike(cluster["c"])
    cluster.run(2)
    assert cluster["c"].standby is None


def test_a_joiner_that_dies_as_it_is_admitted_costs_the_others_nothing():
    cluster = training()
    cluster.add("d")
    cluster.run_until(lambda: "d" in cluster.members, within=SET_UP_S + 2)
    cluster["d"].crash_trainer()
    cluster.trains_on("abc", within=1)
    assert (paths(cluster), cluster.steps_lost) == (["admitted", "carried_on"], 0)


@pytest.mark.parametrize("script", [{}, {"sharded": True, "block": 1}])
def test_signals_to_all_hosts_lose_no_step_at_whatever_moment_of_the_first_ones_change(script):
    for delay_ms in range(0, 60, 4):
        cluster = training(step_s=0.02, start_s=1, **script)
        cluster["c"].signal()
        cluster.later(delay_ms / 1000, cluster["a"].signal)
        cluster.later(delay_ms / 1000, cluster["b"].signal)
        assert cluster.exits(within=10) == {STOPPED}
        reached = max(world.reached for world in cluster.worlds.values())
        assert (cluster.saved_steps[-1], why_restarted(cluster)) == (reached, ""), delay_ms


def test_an_operators_stop_is_as_without_the_option():
    cluster = training()
    cluster["b"].emit(OperatorAsked(OperatorRequest("1", "stop")))
    assert cluster.exits(within=5) == {DISMISSED}
    assert (cluster.saved_steps[-1], why_restarted(cluster)) == (cluster.worlds[1].reached, "")


@pytest.mark.parametrize("script", [{"steps": 12}, {"stops": lambda trainers: trainers.step == 11}])
def test_a_job_that_has_recovered_in_place_ends_with_its_last_step_committed(script):
    cluster = training(**script)
    cluster["c"].kill()
    assert cluster.exits(within=5) == {FINISHED}
    assert (paths(cluster), cluster.saved_steps[-1]) == (["carried_on"], 12)
