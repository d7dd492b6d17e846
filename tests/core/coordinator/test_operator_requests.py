import pytest

from ftd.core.job.events import OperatorAsked
from ftd.protocol.job.peers import OperatorRequest
from ftd.sim.cluster import Cluster
from ftd.sim.trainers import Script


def ask(cluster, host, kind):
    job = cluster[host].job
    request = OperatorRequest(f"{kind}@{cluster.now}", kind)
    job.handle(OperatorAsked(request), cluster.now)
    cluster.run_until(lambda: job.reply_to(request), within=10)
    job.handle(OperatorAsked(None), cluster.now)
    return job.reply_to(request)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_checkpoint_on_request_is_of_the_current_step_and_restarts_nothing(sharded):
    cluster = Cluster.training(script=Script(snapshot_every=1000, sharded=sharded), until_step=20)
    for host in "ca":
        asked_at = cluster.step
        ask(cluster, host, "checkpoint")
        assert cluster.saved_steps[-1] >= asked_at
        cluster.run(3)
        assert cluster.step > asked_at + 8
    assert cluster.causes == []


def test_a_request_outlives_the_coordinator():
    cluster = Cluster.training(script=Script(snapshot_every=1000), until_step=20)
    cluster["a"].kill()
    ask(cluster, "c", "checkpoint")
    assert cluster.saved_steps[-1] >= 20


def test_a_spare_gets_every_ranks_stack():
    cluster = Cluster.training("abc", (2, 2))
    [spare] = set("abc") - set(cluster.members)
    cluster[cluster.members[1]].hang()
    cluster.run(1)
    assert [group.ranks for group in ask(cluster, spare, "stacks").groups] == [(0,), (1,)]
