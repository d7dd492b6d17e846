import pytest

from ftd.core.job.events import EjectionPaused
from ftd.core.job.status import job_status
from ftd.protocol.job.peers import HealthVerdict
from ftd.protocol.records import Noticed
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script

HOT = HealthVerdict("degraded", "GPU 1 is throttled by heat", ("91 C",))
BROKEN = HealthVerdict("failed", "GPU 0 has fallen off the bus", ("Xid 79",))


def alerts(cluster, host="a"):
    return {alert.host: alert.detail for alert in job_status(cluster[host].job).alerts}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_degraded_host_leaves_at_a_boundary_and_returns_after_a_check(sharded):
    cluster = Cluster.training(script=Script(sharded=sharded))
    cluster["b"].unfit = HOT
    cluster.trains_on("acd", within=2)
    assert cluster.generation.causes[0].evidence == ("91 C",)
    cluster.run(30)

    cluster["b"].unfit, cluster["b"].checkup_problem = None, "a copy came back wrong"
    cluster.run(100)
    assert cluster.members == list("acd")
    assert "a copy came back wrong" in cluster["b"].orders.note
    cluster["b"].checkup_problem = ""
    cluster.trains_on("abcd", within=65)
    assert cluster.causes == [("degraded", "b"), ("joined", "b")]
    assert cluster.steps_lost == 0


@pytest.mark.parametrize("host", "ac")
def test_a_failed_host_leaves_without_a_boundary_and_rescues_nothing(host):
    cluster = Cluster.training(script=Script(snapshot_every=1000))
    cluster[host].hang()
    cluster[host].unfit = BROKEN
    cluster.trains_on(set("abcd") - {host}, within=1.5)
    assert cluster.causes == [("unhealthy", host)]
    assert cluster.generation.restart_counts.restarts == 0
    assert cluster[host].me.nonce not in [h.nonce for h in cluster.generation.restore.holders]


@pytest.mark.parametrize("verdict", [HOT, BROKEN])
@pytest.mark.parametrize(("hosts", "cap"), [(4, 1), (25, 2)])
def test_a_verdict_on_every_host_ejects_no_more_than_the_cap(verdict, hosts, cap):
    cluster = Cluster.training([f"h{i}" for i in range(hosts)], (1, hosts))
    for host in cluster.hosts.values():
        host.unfit = verdict
    cluster.run(20)
    assert len(cluster.members) == hosts - cap
    coordinator = cluster[cluster.members[0]]
    assert "cap on automatic ejections" in coordinator.orders.note
    assert cluster.bodies(Noticed)[-1].causes[0].evidence == verdict.evidence

    coordinator.kill()
    cluster.run(20)
    assert len(cluster.members) == hosts - cap - 1


def test_a_host_that_recovers_or_is_drained_frees_the_cap():
    cluster = Cluster.training(nnodes=(1, 4))
    cluster["b"].unfit = cluster["c"].unfit = cluster["d"].unfit = HOT
    cluster.run(10)
    [first] = set("abcd") - set(cluster.members)
    cluster[first].drain()
    cluster.run(10)
    [second] = set("abcd") - {first, *cluster.members}
    cluster[second].unfit = None
    cluster.trains_on(["a", second], within=15)


def test_the_minimum_keeps_a_host_that_works_but_not_one_whose_trainers_die():
    cluster = Cluster.training("ab", (2, 2))
    cluster["b"].unfit = BROKEN
    cluster.run(10)
    assert cluster.causes == []
    assert "below its minimum" in alerts(cluster)["b"]
    cluster["b"].crash_trainer()
    cluster.run(10)
    assert (cluster.causes, cluster.generation.training) == ([("unhealthy", "b")], False)
    cluster.add("c")
    cluster.trains_on("ac", within=5)


def test_a_spare_lets_a_job_of_fixed_size_eject():
    cluster = Cluster.training("abc", (2, 2))
    leaver, stayer = cluster.members
    [spare] = set("abc") - {leaver, stayer}
    cluster[leaver].unfit = HOT
    cluster.trains_on([stayer, spare], within=3)
    assert cluster.steps_lost == 0


def test_a_degraded_spare_joins_only_a_job_that_cannot_do_without_it():
    cluster = Cluster.training("ab", (2, 4))
    cluster.add("hot").unfit, cluster.add("broken").unfit = HOT, BROKEN
    cluster.run(20)
    assert cluster.members == ["a", "b"]
    cluster["b"].kill()
    cluster.trains_on(["a", "hot"], within=5)


def test_a_failed_host_that_opens_the_job_does_not_train():
    cluster = Cluster(nnodes=(2, 3))
    cluster.add("a").unfit = BROKEN
    cluster.run(2)
    cluster.add("b"), cluster.add("c")
    cluster.trains_on("bc", within=10)
    assert len(cluster.attempts) == 1


def test_a_pause_withholds_ejections_until_it_ends():
    cluster = Cluster.training()
    cluster["c"].daemon.handle(EjectionPaused(True))
    cluster.run(1)
    cluster["b"].unfit = HOT
    cluster.run(10)
    assert "paused" in alerts(cluster, "d")["b"]
    cluster["c"].daemon.handle(EjectionPaused(False))
    cluster.trains_on("acd", within=3)


def test_a_forced_drain_waits_for_no_boundary():
    cluster = Cluster.training(script=Script(extra_s=lambda t: 500 * (t.step == 7), works=True))
    cluster.run(2)
    cluster["b"].drain(now=True)
    cluster.run(1)
    assert cluster.causes == [("drained", "b")]


def test_an_error_on_every_host_does_not_get_round_the_cap():
    cluster = Cluster.training(nnodes=(1, 4))
    for host in cluster.hosts.values():
        host.unfit = BROKEN
    cluster.run(10)
    members = cluster.members
    for name in members:
        cluster[name].trainers.fail("exception", "ValueError: bad batch")
    cluster.trains_on(members, within=5)
    assert [kind for kind, _ in cluster.causes] == ["unhealthy", "crashed"]


def test_a_failed_host_that_was_kept_rescues_nothing():
    cluster = Cluster.training("ab", (2, 2), script=Script(snapshot_every=1000))
    cluster["b"].unfit = BROKEN
    cluster.run(10)
    cluster["a"].crash_trainer()
    cluster.run_until(lambda: cluster.causes, within=5)
    assert cluster.generation.start_step == 1
