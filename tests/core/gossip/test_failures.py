"""Crashes, pauses, broken links and restarts, in virtual time."""

from random import Random

import pytest

from ftd.core.gossip.events import HostChanged, Leave, ProbeHost, Publish, SendPacket, Trouble
from ftd.protocol.gossip import HostInfo, Ping
from tests.core.gossip.network import Network

seeds = pytest.mark.parametrize("seed", range(5))


@seeds
@pytest.mark.parametrize("names", ["ab", "abcd", "abcdefgh"])
def test_a_crashed_host_is_suspected_then_declared_dead_with_its_accuser(names, seed):
    network = Network.of(names, seed)
    network.kill("b")
    network.run_until(lambda: network.views_of("b") == {"suspect"}, within=10)
    network.run(3)
    assert network.views_of("b") == {"suspect"}
    # Unconfirmed, the suspicion would last 24 s in all but the pair.
    network.run_until(lambda: network.views_of("b") == {"dead"}, within=12)
    assert network["a"].hosts["b"].accuser in set(network.processes)
    assert network.ever("suspect") == {"b"}


def test_a_lone_accuser_waits_the_longest_time():
    network = Network.of("abcde")
    network.partition("a")
    network.tell("a", ProbeHost("b"))
    network.run(24)
    assert network["a"].hosts["b"].state == "suspect"
    network.run(1)
    assert network["a"].hosts["b"].state == "dead"


def test_a_probe_on_demand_is_quick_even_from_a_host_that_doubts_itself():
    network = Network.of("abcd")
    network.pause("a", 2)
    network.run(2.001)
    assert network["a"].slowdown > 1
    network.kill("b")
    network.tell("a", ProbeHost("b"))
    network.run(0.8)
    assert network.views_of("b") == {"suspect"}


def test_repeated_and_pointless_probes_send_nothing():
    network = Network.of("abc")
    assert [type(effect.packet.message) for effect in network.tell("a", ProbeHost("b"))] == [Ping]
    for name in ["b", "a", "nobody"]:
        assert network.tell("a", ProbeHost(name)) == []
    network.run(0.1)
    assert network.tell("a", ProbeHost("b"))


@pytest.mark.parametrize("state", ["suspect", "dead"])
def test_a_probe_on_demand_brings_back_a_host_that_answers(state):
    network = Network.of("abc")
    network.partition("b")
    network.run_until(lambda: network["a"].hosts["b"].state == state, within=30)
    network.heal()
    network.tell("a", ProbeHost("b"))
    network.run(0.01)
    assert network["a"].hosts["b"].state == "alive"


@pytest.mark.parametrize(
    "blocks",
    [
        pytest.param(lambda *ends: set(ends[:2]) == {"a", "b"}, id="one link, so helpers probe"),
        pytest.param(lambda *ends: ends[2] == "udp", id="all UDP, so TCP probes"),
    ],
)
def test_a_host_that_can_be_reached_somehow_is_never_suspected(blocks):
    network = Network.of("abcd")
    network.blocks = blocks
    network.tell("a", ProbeHost("b"))
    network.run(60)
    assert network.ever("suspect") == set()


@seeds
def test_a_briefly_paused_host_refutes_and_names_its_accuser(seed):
    network = Network.of("abcd", seed)
    network.pause("b", 3)
    network.tell("a", ProbeHost("b"))
    network.run(30)
    assert (network.ever("suspect"), network.ever("dead")) == ({"b"}, set())
    assert network.all_alive()
    assert any("accused by a" in change.reason for change in network.seen(HostChanged, by="b"))


def test_a_host_paused_in_mid_probe_reads_its_acks_before_accusing():
    network = Network.of("ab")
    network.pause("b", 0.6)
    network.tell("a", ProbeHost("b"))
    network.run(0.3)
    network.pause("a", 10)
    # Holds the acks back until just after the overdue timer.
    network.pause("b", 10.1)
    network.run(11)
    assert "b" not in network.ever("suspect")
    assert "paused" in network.seen(Trouble, by="a")[0].problem


def test_time_spent_paused_does_not_count_against_a_suspect():
    network = Network.of("ab")
    network.kill("b")
    network.tell("a", ProbeHost("b"))
    network.run(1)
    network.pause("a", 60)
    network.run(61)
    assert network.views_of("b") == {"suspect"}
    network.run_until(lambda: network.views_of("b") == {"dead"}, within=4)


def test_a_cut_off_host_slows_down_while_those_who_get_nacks_do_not():
    network = Network.of("abcde")
    network.partition("a")
    network.run(15)
    assert network["a"].slowdown == 8
    assert {network[name].slowdown for name in "bcde"} == {1}
    network.heal()
    network.run_until(lambda: network["a"].slowdown == 1, within=90)


@seeds
@pytest.mark.parametrize("side", ["a", "def"])
def test_a_long_partition_heals_without_declaring_anyone_else_dead(side, seed):
    network = Network.of("abcdef", seed)
    network.partition(side)
    network.run(300)
    assert network["a"].hosts["f"].state == network["f"].hosts["a"].state == "dead"
    network.forget_history()
    network.heal()
    network.run_until(network.all_alive, within=30)
    assert network.ever("dead") == set()


@seeds
@pytest.mark.parametrize("ending", ["crash", "long crash", "leave"])
def test_a_host_restarted_on_a_new_port_is_accepted_at_once(ending, seed):
    network = Network.of("abcd", seed)
    for note in "xyz":
        network.tell("b", Publish(HostInfo(note)))
    if ending == "leave":
        network.tell("b", Leave())
    network.kill("b")
    network.run(60 if ending == "long crash" else 0.1)
    network.start("b", network.processes["a"].address)
    network.run_until(network.all_alive, within=0.05)


@seeds
@pytest.mark.parametrize("down_s", [0, 60])
def test_a_host_restarted_in_place_with_no_seed_is_found(down_s, seed):
    network = Network.of("abcd", seed)
    address = network.kill("c")
    network.run(down_s)
    network.start("c", address=address)
    network.run_until(network.all_alive, within=20)


def test_a_new_host_on_an_old_address_does_not_answer_for_the_old_one():
    network = Network.of("abc")
    network.start("z", address=network.kill("b"))
    network.tell("a", ProbeHost("b"))
    network.run(0.8)
    assert network["a"].hosts["b"].state == "suspect"
    assert network.views_of("z") == {"alive"}


def test_a_host_that_leaves_is_never_suspected():
    network = Network.of("abcdefghijkl")
    network.tell("b", Leave())
    assert not network["b"].has_left
    network.run(0.01)
    assert network["b"].has_left
    network.kill("b")
    network.run(30)
    assert (network.views_of("b"), network.ever("suspect")) == ({"left"}, set())


def test_hosts_that_share_a_name_are_reported_and_cause_no_storm():
    network = Network.of("abc")
    for name in "ab":
        network.start(name, network.processes["c"].address)
    network.run(60)
    assert "two hosts share a name" in {trouble.problem for trouble in network.seen(Trouble)}
    assert network["c"].hosts["a"].incarnation < 40
    assert len(network.seen(SendPacket)) < 5000


def test_loss_and_short_pauses_kill_nobody():
    names = [f"gpu{i}" for i in range(30)]
    network, rng = Network.of(names), Random(0)
    network.loss = 0.05
    for _ in range(100):
        network.pause(rng.choice(names), rng.uniform(0, 1.5))
        network.run(1)
    assert network.ever("suspect")
    assert network.ever("dead") == set()
