"""Faults that a job with `--in-place` recovers from without a restart."""

import pytest

from ftd.core.lifecycle import Phase
from ftd.protocol.consistency import Section
from ftd.protocol.job.peers import HealthVerdict
from ftd.protocol.records import Resumed
from tests.core.in_place.stories import (
    SET_UP_S,
    in_step,
    longest_pause,
    next_attempt,
    paths,
    stand_by,
    training,
    why_restarted,
)


@pytest.mark.parametrize("victim", "ac")
@pytest.mark.parametrize("nproc", [1, 2])
def test_a_killed_host_costs_no_step_no_copy_and_no_timer(victim, nproc):
    cluster = training(step_s=0.05, settings={"nproc": nproc})
    cluster[victim].kill()
    pause_s = longest_pause(cluster, lambda: victim not in cluster.members, within=1)
    generation = cluster.generation
    assert pause_s < 0.1
    assert (paths(cluster), cluster.steps_lost, generation.steps_lost) == (["carried_on"], 0, 0)
    assert generation.restore.snapshot.step == 1 < generation.in_place.step
    assert (cluster.causes, generation.restart_counts.restarts) == ([("lost", victim)], 0)


def test_its_cost_is_recorded_apart_from_that_of_a_restart():
    cluster = training()
    restart_s = cluster.state.restart_s
    cluster["c"].kill()
    cluster.run_until(lambda: len(cluster.bodies(Resumed)) == 2, within=2)
    assert 0 < cluster.state.in_place_s < 0.3 < SET_UP_S < restart_s == cluster.state.restart_s


def test_a_frozen_host_is_left_behind_and_returns_as_a_joiner():
    cluster = training()
    cluster["c"].pause(5)
    cluster.trains_on("ab", within=3)
    cluster.trains_on("abc", within=SET_UP_S + 8)
    assert (paths(cluster), cluster.steps_lost) == (["carried_on", "admitted"], 0)


@pytest.mark.parametrize("victim", "ac")
def test_a_host_whose_trainer_is_killed_drops_out_stands_by_and_rejoins(victim):
    cluster = training()
    cluster[victim].crash_trainer()
    assert longest_pause(cluster, lambda: len(cluster.attempts) == 3, SET_UP_S + 3) < 0.4
    assert cluster.causes == [("crashed", victim), ("joined", victim)]
    assert (paths(cluster), cluster.steps_lost) == (["carried_on", "admitted"], 0)
    assert cluster.generation.restart_counts.restarts == 1


def test_a_hung_host_is_not_waited_for_and_stays_out_after_its_second_hang():
    cluster = training()
    cluster["b"].hang()
    cluster.trains_on("ac", within=14)
    cluster.trains_on("abc", within=SET_UP_S + 3)
    cluster.run(5)
    cluster["b"].hang()
    cluster.trains_on("ac", within=14)
    cluster.run(3 * SET_UP_S)
    assert paths(cluster) == ["carried_on", "admitted", "carried_on"]
    assert ("hung_again", "b") in cluster.causes and cluster["b"].standby.is_ready


@pytest.mark.parametrize(
    ("kind", "strike"),
    [
        ("unhealthy", lambda host: setattr(host, "unfit", HealthVerdict("failed", "Xid 79"))),
        ("degraded", lambda host: setattr(host, "unfit", HealthVerdict("degraded", "hot"))),
        ("straggler", lambda host: setattr(host, "slowdown", 4)),
        ("drained", lambda host: host.drain(now=True)),
        ("signalled", lambda host: host.signal()),
    ],
)
def test_each_other_cause_goes_in_place(kind, strike):
    cluster = training()
    strike(cluster["b"])
    cluster.trains_on("ac", within=90)
    cluster.run(2)
    assert (cluster.causes, paths(cluster), cluster.steps_lost) == (
        [(kind, "b")],
        ["carried_on"],
        0,
    )
    assert bool(cluster["b"].standby) == (kind == "straggler")


def test_a_collective_error_with_nobody_to_blame_keeps_all_hosts_and_counts_as_a_failure():
    cluster = training(per_rank=True)
    cluster["b"].trainers.fail("follow_on", "Connection reset by peer")
    generation = next_attempt(cluster, within=1)
    cluster.trains_on("abc", within=1)
    assert [(c.kind, c.detail[:10]) for c in generation.causes] == [("collective", "Connection")]
    assert (paths(cluster), generation.restart_counts.restarts) == (["carried_on"], 1)


@pytest.mark.parametrize(
    ("missing", "sharded", "finished"), [("b", False, 1), ("ab", False, 1), ("ab", True, 0)]
)
def test_ranks_in_doubt_finish_their_step_if_any_other_did_or_all_can(missing, sharded, finished):
    cluster = training("abcd", sharded=sharded, block=2, settings={"world_multiple": 2})
    step = cluster.step + 1

    def misses_commit(trainers):
        if trainers.step == step and cluster["d"].alive:
            cluster.later(0, cluster["d"].kill)
        is_in_doubt = trainers.name in missing or trainers.name in "cd"
        return trainers.step == step and trainers.generation.in_place is None and is_in_doubt

    cluster.script.misses_commit = misses_commit
    generation = next_attempt(cluster, within=2)
    cluster.trains_on("ab", within=1)
    assert (generation.path, generation.start_step) == ("carried_on", step + finished)


def test_a_rank_that_cannot_undo_its_step_sends_all_back_to_a_snapshot_in_their_processes():
    cluster = training(snapshot_every=4, is_spoilt=lambda trainers: trainers.name == "b")
    cluster["c"].kill()
    cluster.trains_on("ab", within=1)
    assert (paths(cluster), cluster.generation.start_step) == (["reloaded"], 4)
    assert cluster.generation.steps_lost == cluster.steps_lost == 2


def own(kind):
    return {"holds": lambda trainers: {Section("x", kind): trainers.name}}


@pytest.mark.parametrize(
    ("script", "victim", "path", "kept"),
    [
        (own("random"), "a", "carried_on", True),
        (own("buffers"), "c", "carried_on", True),
        (own("buffers"), "a", "reloaded", False),
        (own("values"), "c", "reloaded", False),
        ({"per_rank": True}, "c", "reloaded", False),
        ({"fitness": {"scripted": True}}, "d", "carried_on", True),
        ({"fitness": {"scripted": True}}, "a", "reloaded", True),
        ({"digest": lambda trainers: trainers.ranks[0]}, "d", "reloaded", True),
    ],
)
def test_survivors_carry_on_only_with_what_a_restore_would_give_them(script, victim, path, kept):
    cluster = training("abcd", **script)
    cluster[victim].kill()
    cluster.trains_on(set("abcd") - {victim}, within=1)
    assert (paths(cluster), cluster.steps_lost == 0) == ([path], kept)


def test_what_is_known_of_the_ranks_outlives_a_generation_that_took_no_snapshot():
    for second, path in (("c", "carried_on"), ("a", "reloaded")):
        cluster = training("abcde", (2, 5), **own("buffers"))
        cluster["e"].kill()
        next_attempt(cluster, within=1)
        cluster[second].kill()
        cluster.trains_on(set("abcd") - {second}, within=2)
        assert paths(cluster) == ["carried_on", path]


@pytest.mark.parametrize("second", "ab")
def test_a_second_loss_at_any_moment_of_a_recovery_loses_no_step(second):
    for delay_ms in range(0, 40, 4):
        cluster = training("abcde", (2, 5), step_s=0.02, start_s=1)
        cluster["e"].kill()
        cluster.later(delay_ms / 1000, cluster[second].kill)
        cluster.trains_on(set("abcd") - {second}, within=1)
        assert (set(paths(cluster)), cluster.steps_lost) == ({"carried_on"}, 0), delay_ms


def test_a_new_coordinator_finds_the_ranks_parked():
    cluster = training("abcd", survivors="block")
    cluster.store_down = True
    cluster["d"].kill()
    cluster.run_until(lambda: cluster["c"].trainers.parked, within=2)
    cluster["a"].kill_daemon()
    cluster["a"].start_daemon()
    cluster.run(15)
    assert cluster["a"].job.coordinator.lifecycle.phase is Phase.PARKING
    cluster.store_down = False
    cluster.trains_on("abc", within=3)
    assert (paths(cluster), cluster.steps_lost) == (["carried_on"], 0)


def test_a_parked_minority_yields_to_the_majority():
    cluster = training("abcde", (1, 5))
    cluster.partition("ab")
    cluster.trains_on("cde", within=15)
    assert (paths(cluster), cluster.steps_lost) == (["carried_on"], 0)


def test_a_job_of_fixed_size_waits_parked_for_its_dropped_member():
    cluster = training("abc", (3, 3))
    cluster["b"].crash_trainer()
    cluster.trains_on("abc", within=SET_UP_S + 1)
    assert cluster.generation.in_place.joiners == (cluster["b"].me.nonce,)
    assert (paths(cluster), cluster.steps_lost) == (["admitted"], 0)
    assert "the trainers wait while host b does the script's set-up" in cluster["a"].notes


@pytest.mark.parametrize("strike", ["kill", "crash_trainer"])
@pytest.mark.parametrize("victim", "ab")
def test_pure_sharding_takes_a_ready_spare_into_the_hole(strike, victim):
    cluster = training("abc", (3, 3), sharded=True, snapshot_every=2)
    stand_by(cluster, "d")
    getattr(cluster[victim], strike)()
    cluster.trains_on("abcd".replace(victim, ""), within=2)
    assert "".join(cluster.members) == "abc".replace(victim, "d")
    assert paths(cluster) == ["reloaded"] and cluster.steps_lost <= 2


def test_hsdp_drops_the_broken_replica_whole_and_regains_it():
    cluster = training("abcdef", (2, 6), sharded=True, block=2, settings={"world_multiple": 2})
    cluster["c"].kill()
    cluster.trains_on("abef", within=1)
    cluster.add("g")
    cluster.trains_on("abdefg", within=SET_UP_S + 3)
    assert "".join(cluster.members) == "abefdg"
    assert (paths(cluster), cluster.steps_lost) == (["carried_on", "admitted"], 0)


def test_a_restart_after_carrying_on_rescues_the_steps_that_no_snapshot_has():
    cluster = training(rescue=True)
    cluster["c"].kill()
    step = next_attempt(cluster, within=1).start_step
    cluster["b"].later(0.1, lambda: cluster["b"].trainers.fail("follow_on", "reset by peer"))
    cluster.trains_on("ab", within=SET_UP_S + 3)
    assert why_restarted(cluster) == "the last recovery in place failed before its first step"
    assert (cluster.generation.start_step, cluster.steps_lost) == (step, 0)


def test_an_upload_goes_on_through_a_recovery():
    cluster = training(settings={"persist_interval": 5})
    cluster.upload_s = 3
    cluster.run_until(lambda: cluster.state.saving, within=10)
    saving = cluster.state.saving
    cluster.run(1)
    cluster["c"].kill()
    cluster.run_until(lambda: cluster.state.checkpoints, within=8)
    assert cluster.state.checkpoints[0].folder == saving.folder
    assert cluster.generation.start_step > saving.snapshot.step


def test_an_error_that_comes_again_is_backed_off_from_as_without_the_option():
    cluster = training(snapshot_every=5, start_s=1)
    step = cluster.step + 1
    cluster.script.crashes = in_step(cluster, "b", step)
    next_attempt(cluster, within=2)
    cluster.run_until(lambda: cluster.step == step - 1, within=3)
    cluster["c"].trainers.fail("follow_on", "reset by peer")
    cluster["b"].later(0.1, cluster["b"].trainers.fail, "exception", "ValueError")
    began = cluster.now
    assert next_attempt(cluster, within=3).path == "restarted"
    assert cluster.now - began >= 1


def test_a_commit_makes_way_for_the_generation_that_training_waits_for():
    cluster = training(settings={"persist_interval": 5})
    cluster.upload_s = 0.6
    cluster.run_until(lambda: cluster.state.saving, within=10)
    cluster.script.late_s = lambda trainers: 0.7 * (trainers.name == "b")
    cluster["c"].drain()
    cluster.run_until(lambda: cluster.state.checkpoints, within=2)
    assert paths(cluster) == ["carried_on"]


def test_snapshots_that_a_lost_host_left_unfinished_give_up_their_slots_to_the_save():
    cluster = training("abcd", snapshot_every=1, digest=lambda trainers: trainers.ranks[0])
    cluster.script.replica_s = 100
    cluster.run(0.6)
    cluster["d"].kill()
    next_attempt(cluster, within=4)
    assert (paths(cluster), cluster.steps_lost) == (["reloaded"], 0)


def test_a_host_with_failed_hardware_adds_nothing_to_the_save():
    cluster = training("abcd", digest=lambda trainers: trainers.ranks[0])
    cluster["d"].unfit = HealthVerdict("failed", "Xid 48")
    restore = next_attempt(cluster, within=2).restore
    cluster.run(0.1)
    held = [host.buffers.holding(restore.snapshot) for host in cluster.hosts.values()]
    assert restore.snapshot.final and {rank for h in held if h for rank in h.ranks} == {0, 1, 2}


@pytest.mark.parametrize("outage_s", [2, 2.5, 3])
def test_a_side_that_is_too_small_keeps_its_trainers_until_the_store_gives_it_the_say(outage_s):
    cluster = training()
    cuts = [*cluster.partition("a"), *cluster.partition("b")]
    cluster.run(outage_s)
    cluster.mend(*cuts)
    step = cluster.step
    cluster.run_until(lambda: cluster.step > step + 3, within=SET_UP_S + 10)
    assert set(paths(cluster)) == {"carried_on"}, why_restarted(cluster)


def test_a_benched_host_stays_if_it_is_the_only_survivor():
    cluster = training("ab", nnodes=(2, 2))
    for _ in range(3):
        cluster["b"].crash_trainer()
        next_attempt(cluster, within=SET_UP_S + 10)
        cluster.run(3)
    assert [s.host for s in cluster.generation.restart_counts.suspects if s.benched] == ["b"]
    stand_by(cluster, "c", "d")
    cluster["a"].kill()
    next_attempt(cluster, within=5)
    assert "restarted" not in paths(cluster), why_restarted(cluster)
    assert "b" in cluster.members
