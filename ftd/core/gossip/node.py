"""One host's part in the pool: routes each event to the rules that it concerns."""

import math
from collections.abc import Mapping
from random import Random

from ftd.core.gossip import events
from ftd.core.gossip.events import Effect, Event, Reply, Trouble
from ftd.core.gossip.membership import Membership
from ftd.core.gossip.outbox import GossipOutbox
from ftd.core.gossip.probes import Prober
from ftd.core.gossip.roster import Roster, is_live
from ftd.core.gossip.syncs import Syncer
from ftd.protocol.gossip import (
    MAX_NAME_BYTES,
    Ack,
    Address,
    Drain,
    Host,
    HostInfo,
    Nack,
    Packet,
    Ping,
    PingRequest,
    State,
    is_valid_name,
)

LATE_S = 0.25  # a timer this late means that this host was not running
HEAL_INTERVAL_S = 2.0  # between tries of dead hosts and lost seeds, which is how partitions heal
_LEAVE_PINGS = 8  # peers that are told directly when this host leaves
# A newcomer does not repeat a table of more hosts than this to the pool that it came from.
_SMALL_POOL = 32


class Node:
    """One member of the pool. Call `handle` with each event, and with a `Tick` at `deadline`."""

    def __init__(self, name: str, address: Address, rng: Random, now: float) -> None:
        self._rng = rng
        self._roster = roster = Roster(Host(name, address, "alive", 0, HostInfo()), rng)
        self.hosts: Mapping[str, Host] = roster.hosts
        self.drains: Mapping[str, Drain] = roster.drains
        self._outbox = outbox = GossipOutbox(roster)
        self._membership = Membership(roster, outbox)
        self._prober = Prober(roster, outbox, self._membership, rng, now)
        self._syncer = Syncer(roster, outbox, rng)
        self._next_heal = now + rng.random() * HEAL_INTERVAL_S
        self._unacked: set[int] = set()  # the pings that announced the leave
        self.deadline = self._next_heal
        outbox.spread(roster.me)

    @property
    def slowdown(self) -> int:
        return self._membership.health.slowdown

    @property
    def has_left(self) -> bool:
        """Whether every host told of the leave has acknowledged it."""
        return self._roster.me.state == "left" and not self._unacked

    def knows_seed(self, address: Address) -> bool:
        return self._syncer.knows_seed(address)

    def handle(self, event: Event, now: float) -> list[Effect]:
        if self._roster.me.state == "left":
            match event:
                case events.PacketReceived(Packet(message=Ack(sequence))):
                    self._unacked.discard(sequence)
            return []
        if now - self.deadline > LATE_S:
            self._discount_pause(now - self.deadline, now)
        self._dispatch(event, now)
        effects = self._outbox.flush(now)
        self.deadline = max(now, self._next_deadline())
        return effects

    def _dispatch(self, event: Event, now: float) -> None:
        match event:
            case events.Tick():
                self._advance(now)
            case events.PacketReceived(packet, source):
                self._receive(packet, source, now)
            case events.Called(request):
                self._serve(request, now)
            case events.Answered(call, reply):
                self._take_answer(call, reply, now)
            case events.Meet(address):
                self._syncer.meet(address, now)
                self._syncer.advance(now)
            case events.ProbeHost(name):
                self._prober.probe_now(name, now)
            case events.Publish(info):
                self._membership.publish(info.truncated(), now)
            case events.MergeDrain(drain):
                self._write_drain(drain)
            case events.Leave():
                self._membership.leave(now)
                peers = self._roster.random_peers(_LEAVE_PINGS)
                pings = ((self._prober.ping(peer, "leaving"), peer) for peer in peers)
                self._unacked = {sequence for sequence, peer in pings if peer.state == "alive"}

    def _next_deadline(self) -> float:
        if self._roster.me.state == "left":
            return math.inf
        return min(
            self._next_heal,
            self._prober.deadline,
            self._membership.deadline,
            self._syncer.deadline,
            self._outbox.deadline,
        )

    def _discount_pause(self, paused_s: float, now: float) -> None:
        """Makes sure that this host's own pause is not taken for the silence of others."""
        self._prober.discount_pause(now)
        self._membership.discount_pause(paused_s, now)
        detail = f"a timer was {paused_s:.2f} s late, which counts against no other host"
        self._outbox.emit(Trouble("this host was paused or overloaded", detail))

    def _advance(self, now: float) -> None:
        # Probes first, as a failed one may confirm a suspicion and so make it due.
        self._prober.advance(now)
        self._membership.expire(now)
        self._syncer.advance(now)
        if self._next_heal <= now:
            self._next_heal = now + HEAL_INTERVAL_S
            self._syncer.retry_a_lost_seed(now)
            dead = self._roster.dead.names
            # Scaled so that the pool as a whole, not each host, tries each once an interval.
            if self._rng.random() * self._roster.size < len(dead):
                self._prober.ping(self._roster.hosts[self._rng.choice(dead)], "may be back")

    def _receive(self, packet: Packet, source: Address, now: float) -> None:
        self._merge_packet(packet, now)
        sender = packet.sender
        correction = self._correction_for(sender)
        match packet.message:
            case Ping(sequence, target) if target == self._roster.me.name:
                self._outbox.send(source, Ack(sequence, self._roster.digest), "ack", correction)
                return
            case PingRequest() as request:
                self._prober.relay(request, source, now)
            case Ack() as ack:
                self._prober.acked(ack, sender)
                self._syncer.heard_digest(ack.digest, sender.address, now)
            case Nack() as nack:
                self._prober.nacked(nack, sender)
        # While another host holds our name, the sender would correct us in turn, without end.
        claims = (sender, *packet.hosts)
        if correction is not None and not any(map(self._membership.is_unrefuted, claims)):
            self._outbox.send(source, None, "the sender's record is outdated", correction)

    def _serve(self, request: Packet | State, now: float) -> None:
        if isinstance(request, State):
            self._merge_state(request, now)
            self._outbox.emit(Reply(self._syncer.state(now, request.sender.name)))
            return
        self._merge_packet(request, now)
        match request.message:
            case Ping(sequence, target) if target == self._roster.me.name:
                ack = Ack(sequence, self._roster.digest)
                correction = self._correction_for(request.sender)
                self._outbox.emit(Reply(self._outbox.packet(ack, correction)))

    def _take_answer(self, call: events.Call, reply: Packet | State | None, now: float) -> None:
        if isinstance(call.request, State):
            state = reply if isinstance(reply, State) else None
            if state is not None:
                self._merge_state(state, now)
            self._syncer.finished(call.address, state, now)
        elif isinstance(reply, Packet):
            self._receive(reply, call.address, now)

    def _merge_packet(self, packet: Packet, now: float) -> None:
        sender, membership = packet.sender, self._membership
        is_stranger = not is_live(self._roster.hosts.get(sender.name))
        if is_stranger and is_live(sender):
            self._syncer.heard_stranger(sender.address)
        membership.merge(sender, now, "its own word")
        # A stranger may be from the far side of a partition, where our side was declared dead.
        merge = membership.merge_death_as_suspicion if is_stranger else membership.merge
        reason = f"heard from {sender.name}"
        for claim in packet.hosts:
            merge(claim, now, reason)
        for drain in packet.drains:
            membership.merge_drain(drain)

    def _merge_state(self, state: State, now: float) -> None:
        spread = bool(self._roster.peers) or len(state.hosts) <= _SMALL_POOL
        reason = f"synced with {state.sender.name}"
        self._membership.merge(state.sender, now, "its own word")
        for claim in state.hosts:
            self._membership.merge_death_as_suspicion(claim, now, reason, spread=spread)
        for drain in state.drains:
            self._membership.merge_drain(drain)

    def _correction_for(self, sender: Host) -> Host | None:
        """Returns our record of the sender if it differs from its own, so that it can refute it."""
        known = self._roster.hosts.get(sender.name)
        return None if known == sender else known

    def _write_drain(self, drain: Drain) -> None:
        if not is_valid_name(drain.host):
            detail = f"no host can be named {drain.host[:MAX_NAME_BYTES]!r}"
            self._outbox.emit(Trouble("drain ignored", detail))
            return
        self._membership.merge_drain(drain.truncated(), urgent=True)
