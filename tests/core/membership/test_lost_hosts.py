"""Hosts that die, freeze or lose their links, and daemons that restart."""

import pytest

from ftd.exit_codes import FAILED, FINISHED
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script

each_host = pytest.mark.parametrize("victim", "abcd")


def others(gone, names="abcd"):
    return [name for name in names if name not in gone]


def test_an_undisturbed_job_trains_once_commits_and_exits_0():
    cluster = Cluster("abcd", script=Script(steps=10), nproc=2)
    assert cluster.exits(within=5) == {FINISHED}
    assert (len(cluster.attempts), cluster.saved_steps, cluster.incidents) == (1, [10], [])


@each_host
def test_a_killed_host_is_replaced_a_few_messages_after_its_peers_notice(victim):
    cluster = Cluster.training(nproc=2)
    cluster[victim].kill()
    cluster.run_until(lambda: any(host.facts.failure for host in cluster.hosts.values()), within=1)
    cluster.run_until(lambda: cluster.members == others(victim), within=0.07)
    cluster.trains_on(others(victim), within=0.5)
    cluster.run(0.1)
    [incident] = cluster.incidents
    first = 2 * "abcd".index(victim)
    who = f"host {victim} (ranks {first}-{first + 1})"
    assert incident.line().startswith(f"{who} was lost: its launcher is gone; 0 steps lost, 0.")
    assert cluster.generation.restart_counts.restarts == cluster.steps_lost == 0


@each_host
def test_a_frozen_host_is_put_out_in_under_two_seconds_and_returns_when_it_thaws(victim):
    cluster = Cluster.training(script=Script(step_s=0.05))
    cluster[victim].freeze()
    cluster.run_until(lambda: cluster.members == others(victim), within=1.8)
    cluster.run(2)
    cluster[victim].thaw()
    cluster.trains_on("abcd", within=5)
    assert cluster.causes == [("lost", victim), ("joined", victim)]
    assert cluster.steps_lost == 0


@each_host
def test_a_killed_trainer_is_blamed_and_the_errors_that_follow_are_not(victim):
    cluster = Cluster.training()
    cluster[victim].crash_trainer()
    cluster.run_until(lambda: len(cluster.attempts) == 2, within=0.07)
    cluster.trains_on("abcd", within=1)
    assert cluster.causes == [("crashed", victim)]


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("after", [0.26, 0.28, 0.35, 0.6])
def test_the_next_coordinator_is_lost_during_the_recovery(fault, after):
    cluster = Cluster.training()
    cluster["a"].kill()
    cluster.run(after)
    getattr(cluster["b"], fault)()
    cluster.trains_on("cd", within=8)
    assert cluster.causes == [("lost", "a"), ("lost", "b")]
    assert cluster.generation.start_step >= 6


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("victim", "ab")
def test_either_host_of_a_pair_carries_on_alone(victim, fault):
    cluster = Cluster.training("ab", (1, 2))
    getattr(cluster[victim], fault)()
    cluster.trains_on(others(victim, "ab"), within=2.6 if fault == "freeze" else 0.8)
    assert cluster.steps_lost == 0


def test_below_the_minimum_the_job_commits_says_why_it_waits_and_resumes():
    cluster = Cluster.training("abc", (3, 4))
    cluster["a"].kill()
    cluster.run(2)
    assert cluster.saved_steps == [cluster.step]
    assert cluster["c"].orders.note == "waiting for hosts: 2 of at least 3 hosts are here"
    cluster.add("d")
    cluster.trains_on("bcd", within=4)
    assert cluster.steps_lost == 0


def test_a_job_that_stays_below_the_minimum_fails_with_its_state_saved():
    cluster = Cluster.training("ab", (2, 2), join_timeout=5)
    cluster["a"].kill()
    assert cluster.exits(within=7) == {FAILED}
    assert "1 of at least 2 hosts" in cluster.ledger[-1].head.body.reason
    assert cluster.saved_steps == [cluster.step]


@pytest.mark.parametrize("victims", ["a", "c", "abcd"])
@pytest.mark.parametrize("down_s", [0.1, 15])
def test_restarting_daemons_restarts_no_trainer(victims, down_s):
    cluster = Cluster.training(script=Script(steps=80))
    for name in victims:
        cluster[name].kill_daemon()
    cluster.run(down_s)
    for name in victims:
        cluster[name].start_daemon()
    assert cluster.exits(within=20) == {FINISHED}
    assert len(cluster.attempts) == 1


@pytest.mark.parametrize("victim", "ac")
def test_a_host_without_its_daemon_does_not_hold_up_a_recovery_for_ever(victim):
    cluster = Cluster.training()
    cluster[victim].kill_daemon()
    cluster["d"].kill()
    cluster.trains_on(others(victim + "d"), within=30)
    cluster[victim].start_daemon()
    cluster.trains_on("abc", within=10)


@pytest.mark.parametrize("side", ["a", "d", "ab"])
def test_cutting_control_links_while_steps_advance_restarts_no_trainer(side):
    cluster = Cluster.training(script=Script(steps=100))
    cluster.partition(side, data=False)
    cluster.run(20)
    cluster.heal()
    assert cluster.exits(within=10) == {FINISHED}
    assert len(cluster.attempts) == 1


def test_one_long_step_ejects_nobody():
    cluster = Cluster.training(hang_timeout=20)
    cluster.script.step_s = 15
    cluster.run(17)
    assert cluster.causes == []


@pytest.mark.parametrize("side", ["ab", "ac", "ad"])
def test_one_half_of_an_even_partition_goes_on_and_the_other_returns_later(side):
    cluster = Cluster.training(script=Script(persist_every=4))
    cluster.partition(side)
    cluster.run(12)
    assert cluster.members in (list(side), others(side))
    assert len(cluster.attempts) == 2
    cluster.trains_on(cluster.members, within=1)
    cluster.heal()
    cluster.trains_on("abcd", within=10)


@each_host
def test_an_isolated_host_does_not_evict_the_other_three(victim):
    cluster = Cluster.training(nnodes=(1, 4))
    cluster.partition(victim)
    cluster.trains_on(others(victim), within=3)
    cluster.run(20)
    assert cluster.causes == [("lost", victim)]
    cluster.heal()
    cluster.trains_on("abcd", within=5)


def test_an_isolated_host_yields_to_a_majority_that_is_slow_to_stop():
    cluster = Cluster.training(nnodes=(1, 4))
    cluster["d"].kill_daemon()
    cluster.partition("a")
    cluster.run(8)
    cluster["d"].start_daemon()
    cluster.trains_on("bcd", within=3)
    assert cluster.causes == [("lost", "a")]


def test_the_last_host_of_four_carries_on():
    cluster = Cluster.training(nnodes=(1, 4))
    for name in "abc":
        cluster[name].kill()
    cluster.trains_on("d", within=2.5)


def test_a_pause_of_every_host_at_once_ejects_nobody():
    cluster = Cluster.training()
    for host in cluster.hosts.values():
        host.freeze()
    cluster.run(60)
    for host in cluster.hosts.values():
        cluster.later(cluster.random.uniform(0, 0.5), host.thaw)
    cluster.run(12)
    assert cluster.causes == []


def test_a_host_whose_daemon_dies_before_it_starts_its_trainers_is_put_out():
    cluster = Cluster.training()
    cluster["b"].crash_trainer()
    cluster.run_until(lambda: len(cluster.attempts) == 2, within=1)
    cluster["c"].kill_daemon()
    cluster.trains_on("abd", within=12)


@each_host
def test_a_host_that_returns_to_find_its_peers_stopped_costs_no_restart(victim):
    cluster = Cluster.training(script=Script(step_s=0.05), max_restarts=0)
    cluster.store_down = True  # so that it cannot be dropped
    cluster[victim].freeze()
    cluster.run(3)
    cluster[victim].thaw()
    cluster[victim].trainers.fail("follow_on", "Connection closed by peer")
    cluster.run(2)
    cluster.store_down = False
    cluster.trains_on("abcd", within=5)
    assert (cluster.causes, cluster.generation.restart_counts.restarts) == (
        [("interrupted", "")],
        0,
    )
