"""Gossip nodes with no job, on the simulator's network, and a record of all that they did."""

from collections import Counter
from itertools import count

from ftd.core.gossip import events
from ftd.sim import network
from ftd.sim.clock import Process
from ftd.sim.gossip import Gossiper


class Recorded(Gossiper):
    def handle(self, event):
        effects = super().handle(event)
        self._network.effects += [(self.process.name, effect) for effect in effects]
        return effects


class Network(network.Network):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.latency = 0.00125
        # Takes the sender's name, the receiver's and "udp" or "tcp".
        self.blocks = lambda source, target, transport: False
        self.processes = {}
        self.effects = []
        self._listeners = {}
        self._ports = count(7000)

    @classmethod
    def of(cls, names, seed=0):
        """A pool in which everyone has met, with nothing left to say."""
        network = cls(seed)
        first = network.start(names[0])
        for name in names[1:]:
            network.start(name, first.address)
        network.run_until(network.all_alive, within=60)
        network.run(5)
        network.forget_history()
        return network

    def __getitem__(self, name):
        return self.processes[name].node

    def start(self, name, *seeds, address=None):
        address = address or ("192.0.2.1", next(self._ports))
        gossiper = Recorded(self, self._listeners, Process(self, name), address)
        self.processes[name] = gossiper
        for seed in seeds:
            gossiper.meet(seed)
        return gossiper

    def kill(self, name):
        gossiper = self.processes.pop(name)
        gossiper.stop()
        return gossiper.address

    def pause(self, name, seconds):
        self.processes[name].process.pause(seconds)

    def carries(self, source, target, transport="tcp"):
        back = transport == "tcp" and self.blocks(target.name, source.name, transport)
        return not back and not self.blocks(source.name, target.name, transport)

    def partition(self, side):
        self.blocks = lambda source, target, _: (source in side) != (target in side)

    def heal(self):
        self.partition(())

    def tell(self, name, event):
        return self.processes[name].handle(event)

    def run_until(self, condition, within):
        end = self.now + within
        while not condition():
            assert self.now < end, f"not within {within} virtual seconds"
            self.run(min(within / 100, end - self.now) + 1e-9)

    def views_of(self, name):
        """The states that the other running hosts hold `name` in."""
        nodes = [gossiper.node for other, gossiper in self.processes.items() if other != name]
        return {node.hosts[name].state if name in node.hosts else None for node in nodes}

    def all_alive(self):
        return all(
            gossiper.node.hosts.get(name) == other.node.hosts[name]
            for gossiper in self.processes.values()
            for name, other in self.processes.items()
        )

    def seen(self, kind, by=None):
        return [e for name, e in self.effects if isinstance(e, kind) and by in (None, name)]

    def ever(self, state):
        return {e.host.name for e in self.seen(events.HostChanged) if e.host.state == state}

    @property
    def bytes_sent(self):
        return Counter({name: gossiper.bytes_sent for name, gossiper in self.processes.items()})

    def forget_history(self):
        self.effects.clear()
        for gossiper in self.processes.values():
            gossiper.bytes_sent = 0
