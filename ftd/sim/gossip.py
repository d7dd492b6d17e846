"""The production gossip node on the virtual network, as `ftd.daemon.pool` has it on sockets."""

from collections.abc import Sequence
from random import Random

from ftd.core.gossip import events
from ftd.core.gossip.node import Node
from ftd.protocol.gossip import Address, Packet, State, encode
from ftd.protocol.sealing import MAX_PACKET_BYTES, SEAL_BYTES
from ftd.sim.clock import Action, Process, Timer
from ftd.sim.network import Network
from ftd.sim.violation import BOUNDED, require

CALL_TIMEOUT_S = 2.0


class Gossiper:
    """Runs one gossip node. `on_suspicion` is called whenever `suspected` changes."""

    def __init__(
        self,
        network: Network,
        listeners: "dict[Address, Gossiper]",
        process: Process,
        address: Address,
        on_suspicion: Action = lambda: None,
    ) -> None:
        self.process, self.address = process, address
        self.node = Node(process.name, address, Random(network.random.random()), network.now)
        self.suspected: set[str] = set()
        self.bytes_sent = 0
        self.running = True
        self._network, self._listeners, self._on_suspicion = network, listeners, on_suspicion
        self._timer = Timer(process, self._tick)
        listeners[address] = self
        self._timer.ring_by(self.node.deadline)

    def stop(self) -> None:
        self.running = False
        del self._listeners[self.address]

    def meet(self, address: Address) -> None:
        if not self.node.knows_seed(address):
            self.handle(events.Meet(address))

    def handle(self, event: events.Event) -> list[events.Effect]:
        if not self.running:
            return []
        effects = self.node.handle(event, self._network.now)
        for effect in effects:
            if isinstance(effect, events.SendPacket):
                self._send(effect)
            elif isinstance(effect, events.HostChanged):
                self._suspect(effect.host.name, effect.host.state != "alive")
            elif isinstance(effect, events.Call):
                self._call(effect)
        self._timer.ring_by(self.node.deadline)
        return effects

    def _suspect(self, name: str, suspected: bool) -> None:
        if suspected != (name in self.suspected):
            self.suspected ^= {name}
            self._on_suspicion()

    def _tick(self) -> None:
        if not self.running:
            return
        now = self._network.now
        if self.node.deadline > now:
            self._timer.ring_by(self.node.deadline)
        else:
            self.handle(events.Tick())
            require(self.node.deadline > now, BOUNDED, "a gossip tick made no progress")

    def _send(self, send: events.SendPacket) -> None:
        size = len(encode(send.packet))
        require(size <= MAX_PACKET_BYTES, BOUNDED, "a gossip packet outgrew a datagram")
        self.bytes_sent += size + SEAL_BYTES
        if target := self._listeners.get(send.address):
            event = events.PacketReceived(send.packet, self.address)
            self._network.datagram(self.process, target.process, target.handle, event)

    def _call(self, call: events.Call) -> None:
        """Makes a request over TCP. The reply or the timeout answers it, whichever is first."""
        network, unanswered = self._network, [call]

        def answer(reply: Packet | State | None) -> None:
            if unanswered:
                self.handle(events.Answered(unanswered.pop(), reply))

        def serve(target: Gossiper) -> None:
            self.bytes_sent += len(encode(call.request)) + SEAL_BYTES
            for effect in target.handle(events.Called(call.request)):
                if isinstance(effect, events.Reply):
                    target.bytes_sent += len(encode(effect.reply)) + SEAL_BYTES
                    network.reply(target.process, self.process, answer, effect.reply)

        self.process.later(CALL_TIMEOUT_S, answer, None)
        target = self._listeners.get(call.address)
        if target is not None and network.carries(self.process, target.process):
            network.reply(self.process, target.process, serve, target)


def settle(pool: Sequence[Gossiper]) -> None:
    """Hands each node the whole table, as in a pool whose daemons met long before the job."""
    hosts = tuple(gossiper.node.hosts[gossiper.process.name] for gossiper in pool)
    for gossiper, own in zip(pool, hosts, strict=True):
        gossiper.handle(events.Called(State(own, hosts, ())))
