"""Signals and their grace, scripts without hooks, and hosts that go once they have finished."""

import pytest

from ftd.core import timing
from ftd.core.coordinator.restart_policy import MAX_BACK_OFF_S, MAX_TRIES
from ftd.exit_codes import FAILED, FINISHED, STOPPED
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script


def without_hooks(names="abc", nnodes=(1, 3), **settings):
    cluster = Cluster(names, nnodes, script=Script(hooked=False), **settings)
    cluster.run(2)
    return cluster


def finish(host):
    host.trainers.alive = False
    host.tell(trainers="done")


def signal_given_to(cluster, name):
    cluster.run_until(lambda: cluster[name].orders.trainers != "run", within=2)
    return cluster[name].orders.stop_signal


@pytest.mark.parametrize(("received", "passed_on"), [("SIGUSR1", "SIGUSR1"), ("SIGINT", "SIGTERM")])
def test_trainers_that_stay_get_the_warning_but_not_another_hosts_ctrl_c(received, passed_on):
    cluster = without_hooks()
    cluster["b"].tell(exiting=received)
    assert signal_given_to(cluster, "c") == passed_on


@pytest.mark.parametrize("fault", ["kill", "crash_trainer"])
def test_no_grace_delays_the_recovery_from_a_fault(fault):
    cluster = without_hooks()
    getattr(cluster["b"], fault)()
    assert signal_given_to(cluster, "c") == ""


@pytest.mark.parametrize("kind", ["signal", "exception", "exit"])
@pytest.mark.parametrize("name", "ab")
def test_trainers_that_die_of_their_launchers_signal_cost_no_restart(name, kind):
    cluster = without_hooks(max_restarts=0)
    cluster[name].tell(exiting="SIGINT")
    cluster[name].trainers.fail(kind, "interrupted")
    cluster["c"].trainers.fail("exit", "exited with code 1")  # having caught its peer's going
    cluster.run(2)
    assert cluster[name].exit.code == STOPPED
    assert (cluster.causes, cluster.generation.restart_counts.restarts) == (
        [("signalled", name)],
        0,
    )


def test_a_scripts_own_error_is_charged_even_as_another_host_leaves():
    cluster = without_hooks(max_restarts=0)
    cluster["b"].tell(exiting="SIGTERM")
    cluster["c"].trainers.fail("exception", "ValueError: bad batch")
    cluster.run(2)
    assert cluster["a"].exit.code == FAILED


@pytest.mark.parametrize("going", ["kill", "signal", "freeze"])
@pytest.mark.parametrize("early", ["a", "c", "ab"])
def test_a_host_that_has_finished_may_go(early, going):
    cluster = without_hooks(nnodes=(3, 3))
    for name in early:
        finish(cluster[name])
    cluster.run(0.5)
    for name in early:
        getattr(cluster[name], going)()
    cluster.run(2 * timing.DAEMON_SILENCE_S)
    if going == "signal":
        assert {cluster[name].exit.code for name in early} == {STOPPED}
    late = [cluster[name] for name in "abc" if name not in early]
    for host in late:
        finish(host)
    cluster.run_until(lambda: all(host.exit for host in late), within=2)
    assert {host.exit.code for host in late} == {FINISHED}
    assert len(cluster.attempts) == 1


def test_a_host_that_has_finished_is_drained_without_a_restart(monkeypatch):
    monkeypatch.setattr(timing, "FLUSH_S", 5)
    cluster = without_hooks()
    finish(cluster["b"])
    cluster["b"].drain()
    cluster.run_until(lambda: not cluster["b"].job.is_needed, within=1)
    cluster.run(timing.FLUSH_S + 5)
    assert len(cluster.attempts) == 1


def test_losing_a_host_that_has_not_finished_restarts_those_that_have():
    cluster = without_hooks()
    finish(cluster["a"])
    cluster.run(0.5)
    cluster["c"].kill()
    cluster.run(2)
    assert (cluster.members, cluster["a"].facts.trainers) == (["a", "b"], "running")


def test_a_finished_host_stays_until_its_shards_are_committed():
    cluster = Cluster.training("ab", (2, 2), script=Script(steps=8, sharded=True))
    cluster.upload_s = 5
    cluster.run_until(lambda: cluster["b"].facts.trainers == "done", within=2)
    cluster["b"].signal()
    assert cluster.exits(within=15) == {FINISHED}
    assert cluster.saved_steps[-1] == 8


def test_the_shutdown_timeout_bounds_the_wait_for_a_step_boundary():
    cluster = Cluster.training("ab", (2, 2))
    cluster.script.step_s = 100
    cluster.run(1)
    for host in cluster.hosts.values():
        host.tell(exiting="SIGTERM", shutdown_timeout=5)
    cluster.run(4.9)
    assert {host.facts.trainers for host in cluster.hosts.values()} == {"running"}
    assert cluster.exits(within=2) == {STOPPED}
    assert cluster.saved_steps == [cluster.step]


def test_an_explicit_limit_decides_how_often_a_script_without_hooks_may_be_killed():
    limit = MAX_TRIES + 3
    cluster = without_hooks("a", (1, 1), max_restarts=limit)
    for failures in range(1, limit + 1):
        cluster["a"].crash_trainer()
        cluster.run(MAX_BACK_OFF_S + 1)
        assert cluster.generation.restart_counts.restarts == failures
    cluster["a"].crash_trainer()
    assert cluster.exits(within=MAX_BACK_OFF_S + 1) == {FAILED}


def test_a_new_coordinator_knows_how_many_failures_there_have_been():
    cluster = without_hooks(max_restarts=1)
    cluster["b"].crash_trainer()
    cluster.run(2)
    cluster["a"].kill()
    cluster.add("d")
    cluster.run(5)
    assert (cluster.members, cluster.generation.restart_counts.restarts) == (["b", "c", "d"], 1)
    cluster["d"].crash_trainer()
    assert cluster.exits(within=3) == {FAILED}


@pytest.mark.parametrize(("nnodes", "is_hinted"), [((2, 2), True), ((2, 3), False)])
def test_a_job_of_fixed_size_that_has_lost_a_host_mentions_ranges(nnodes, is_hinted):
    cluster = without_hooks("ab", nnodes)
    cluster["b"].kill()
    cluster.run(5)
    assert cluster["a"].orders.note.startswith("waiting for hosts")
    assert ("MIN:MAX" in cluster["a"].orders.note) == is_hinted


@pytest.mark.parametrize("heirs_late_s", [0, 4])
def test_drained_hosts_keep_their_shards_although_the_caretaker_leaves_unawares(heirs_late_s):
    cluster = Cluster.training("abcde", (5, 5), script=Script(sharded=True))
    cluster.latency = 0.02
    cluster.add("x")
    cluster.add("y")
    cluster.run(1)
    heirs = [cluster[name] for name in "abcde"]
    for host in heirs:
        host.drain()
    cluster.run_until(lambda: cluster.members in (["x"], ["y"]), within=2)
    cluster[cluster.members[0]].signal()
    for host in heirs:
        host.freeze()
    cluster.run(heirs_late_s)
    for host in heirs:
        host.thaw()
    cluster.run_until(lambda: cluster.step in cluster.saved_steps, within=30)
    assert "takeover" in [kind for kind, _ in cluster.causes]
