"""Stories of the bugs and costs that storms and large clusters have shown."""

import pytest

from ftd.core.membership.record_relay import DIRECT, FAN_OUT
from ftd.protocol.job.peers import Push
from ftd.protocol.records import Generation
from ftd.sim.cluster import Cluster
from ftd.sim.host import Host
from ftd.sim.storm import host_names
from ftd.sim.trainers import Script


def test_a_coordinator_that_hears_the_others_but_cannot_reach_them_does_not_evict_them():
    cluster = Cluster.training(nnodes=(1, 4))
    cluster.sever("a", "bcd", data=True)
    cluster.trains_on("bcd", within=25)
    assert cluster.causes == [("lost", "a")]


@pytest.mark.parametrize("step_s", [0.2, 1])
def test_a_member_that_answers_but_cannot_call_does_not_evict_the_others(step_s):
    cluster = Cluster.training("abc", (1, 3), script=Script(step_s=step_s))
    cluster.sever("b", "ac", data=True)
    cluster.trains_on("ac", within=15)
    assert cluster.causes == [("lost", "b")]


def test_a_majority_that_becomes_a_minority_begins_its_wait_then():
    cluster = Cluster.training("abcde", (1, 5))
    cluster["d"].kill_daemon()  # holds the recovery up, while the claim of a stands
    cluster["e"].kill()
    cluster.run(5)
    cluster.partition("a")
    cluster.run(0.5)
    cluster["d"].start_daemon()
    cluster.trains_on("bcd", within=10)


@pytest.fixture
def records_pushed(monkeypatch):
    """The sender and receiver of each message with a generation in it."""
    pushed, send = [], Host._send

    def spy(host, target, message):
        if isinstance(message, Push) and (
            message.generation or isinstance(message.head.body, Generation)
        ):
            pushed.append((host.name, target.name))
        send(host, target, message)

    monkeypatch.setattr(Host, "_send", spy)
    return pushed


def large(hosts=DIRECT + 17):
    return Cluster.training(host_names(hosts), (2, hosts), 2, script=Script(step_s=0.5))


def test_a_large_generation_reaches_each_member_once_and_no_host_sends_it_to_all(records_pushed):
    cluster = large()
    records_pushed.clear()
    reads = cluster.store_requests["get"]
    cluster["n20"].kill()
    cluster.trains_on(set(cluster.hosts) - {"n20"}, within=2)
    senders, receivers = zip(*records_pushed, strict=True)
    assert sorted(receivers) == sorted(set(cluster.hosts) - {"n1"})
    assert senders.count("n1") <= 2 * FAN_OUT
    assert cluster.store_requests["get"] - reads < 5


def test_a_successor_reads_the_store_for_those_who_follow_it():
    cluster = large()
    cluster["n9"].kill_daemon()  # holds the recovery up
    cluster["n1"].kill()
    cluster.run(1)
    reads = cluster.store_requests["get"]
    cluster.run(3)
    assert cluster.store_requests["get"] - reads < 2 * len(cluster.hosts)
    cluster["n9"].start_daemon()
    cluster.trains_on(set(cluster.hosts) - {"n1"}, within=4)


def test_members_hear_of_a_generation_although_their_relay_cannot_reach_them(records_pushed):
    cluster = large()
    below = host_names(32)[24:]
    cluster.sever(["n3"], below, data=False)
    cluster.without_store.update(below)
    cluster["n40"].kill()
    cluster.trains_on(set(cluster.hosts) - {"n40"}, within=4)
    assert ("n3", below[0]) in records_pushed and ("n1", below[0]) in records_pushed


def test_a_majority_has_time_to_find_its_coordinator_behind_a_long_row_of_silent_members():
    cluster = large(15)
    cluster.partition(host_names(7))
    # With gossip still passing, each round of passing members over takes its longest.
    carries = cluster.carries
    cluster.carries = lambda a, b, transport="tcp": transport == "udp" or carries(a, b)
    cluster.trains_on(host_names(15)[7:], within=16)


def test_an_outage_is_waited_out_although_no_daemon_remembers_the_step_time():
    cluster = Cluster.training("ab", (2, 2), script=Script(exit_s=5))
    cluster.script.lacks_data = lambda trainers: True
    cluster.run(1)
    cluster["a"].kill()
    cluster["b"].kill_daemon()
    cluster.run(1)
    cluster.add("a")
    cluster["b"].start_daemon()
    cluster.run(100)
    assert cluster.generation.step_s == 0
    cluster.script.lacks_data = lambda trainers: False
    cluster.trains_on("ab", within=60)
