"""Collects a node's effects, and fills its packets with the rumours sent least."""

import math

from ftd.core.gossip.events import Effect, SendPacket
from ftd.core.gossip.roster import Roster
from ftd.protocol.gossip import Address, Drain, Host, Message, Packet, encode
from ftd.protocol.sealing import MAX_PACKET_BYTES

# Besides riding on probes, as in SWIM, rumours get packets of their own, to spread sooner.
GOSSIP_INTERVAL_S = 0.2
FAN_OUT = 3
# An epidemic reaches n hosts in about log n rounds. So each host sends a rumour this many times
# for each factor of ten in the pool's size.
RETRANSMITS = 4
MAX_RUMOURS = 4096
# Each of a packet's two lists needs a longer prefix past 15 entries.
_PREFIX_GROWTH_BYTES = 4

Rumour = Host | Drain
_Subject = tuple[bool, str]


class RumourQueue:
    """The newest rumour on each subject. What it drops when full, a sync delivers."""

    def __init__(self) -> None:
        # Tier n holds what was sent n times, with its size.
        self._tiers: list[dict[_Subject, tuple[Rumour, int]]] = [{}]
        self._times_sent: dict[_Subject, int] = {}

    def __len__(self) -> int:
        return len(self._times_sent)

    def add(self, rumour: Rumour) -> None:
        subject = (True, rumour.name) if isinstance(rumour, Host) else (False, rumour.host)
        if subject in self._times_sent:
            self._remove(subject)
        elif len(self) >= MAX_RUMOURS:
            most_sent = next(tier for tier in reversed(self._tiers) if tier)
            self._remove(next(iter(most_sent)))
        self._insert(subject, (rumour, len(encode(rumour))), 0)

    def take(self, room: int, retransmits: int) -> list[Rumour]:
        """Returns what fits in `room` bytes, the least sent and newest first."""
        taken = []
        for subject in self._choose(room):
            times_sent = self._times_sent[subject] + 1
            entry = self._remove(subject)
            taken.append(entry[0])
            if times_sent < retransmits:
                self._insert(subject, entry, times_sent)
        return taken

    def _choose(self, room: int) -> list[_Subject]:
        chosen: list[_Subject] = []
        for tier in self._tiers:
            for subject, (_, size) in reversed(tier.items()):
                if size > room:
                    return chosen
                room -= size
                chosen.append(subject)
        return chosen

    def _insert(self, subject: _Subject, entry: tuple[Rumour, int], times_sent: int) -> None:
        if times_sent == len(self._tiers):
            self._tiers.append({})
        self._tiers[times_sent][subject] = entry
        self._times_sent[subject] = times_sent

    def _remove(self, subject: _Subject) -> tuple[Rumour, int]:
        return self._tiers[self._times_sent.pop(subject)].pop(subject)


class GossipOutbox:
    """Holds the effects of one event until `flush`, and the rumours still to be spread."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._effects: list[Effect] = []
        self._rumours = RumourQueue()
        self._next_round = -math.inf

    @property
    def deadline(self) -> float:
        return self._next_round if self._rumours and self._roster.peers else math.inf

    def emit(self, effect: Effect) -> None:
        self._effects.append(effect)

    def spread(self, rumour: Rumour, *, urgent: bool = False) -> None:
        """Queues a rumour. An urgent one does not wait for the next round."""
        self._rumours.add(rumour)
        if urgent:
            self._next_round = -math.inf

    def send(
        self, address: Address, message: Message | None, reason: str, about: Host | None = None
    ) -> None:
        self.emit(SendPacket(address, self.packet(message, about), reason))

    def packet(self, message: Message | None, about: Host | None = None) -> Packet:
        """Builds a packet, and fills it up with rumours. `about` goes in whatever is waiting."""
        me = self._roster.me
        required = () if about is None else (about,)
        bare = Packet(me, message, required)
        if not self._rumours:
            return bare
        room = MAX_PACKET_BYTES - _PREFIX_GROWTH_BYTES - len(encode(bare))
        retransmits = RETRANSMITS * math.ceil(math.log10(self._roster.size + 1))
        rumours = self._rumours.take(room, retransmits)
        hosts = (*required, *(rumour for rumour in rumours if isinstance(rumour, Host)))
        drains = tuple(rumour for rumour in rumours if isinstance(rumour, Drain))
        return Packet(me, message, hosts, drains)

    def flush(self, now: float) -> list[Effect]:
        """Gossips if a round is due, and hands over all effects since the last flush."""
        if self.deadline <= now:
            self._next_round = now + GOSSIP_INTERVAL_S
            for peer in self._roster.random_peers(FAN_OUT):
                if self._rumours:
                    self.send(peer.address, None, "gossip")
        effects, self._effects = self._effects, []
        return effects
