"""Failure detection: this host's probes, and those that it relays for others.

As in SWIM, each interval a host pings one peer. If no ack comes, it asks a few helpers to ping that
peer too, so that one bad link accuses nobody. It also tries TCP, in case only UDP is blocked. If
all stay silent, it suspects the peer.
"""

import math
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from ftd.core.gossip.events import Call
from ftd.core.gossip.membership import Membership
from ftd.core.gossip.outbox import GossipOutbox
from ftd.core.gossip.roster import Roster
from ftd.protocol.gossip import Ack, Address, Host, Nack, Ping, PingRequest

PROBE_INTERVAL_S = 1.0
PROBE_TIMEOUT_S = 0.5  # of the direct ping; the rest of the interval is for the other paths
HELPERS = 3
# A probe on demand has a stalled job waiting on it, so local health does not stretch it.
URGENT_DIRECT_S, URGENT_INDIRECT_S = 0.25, 0.45
MAX_RELAYS = 1024
# Leaves a nack time to arrive before the prober gives up.
_HELPER_PATIENCE = 0.8


class _Probe(Struct):
    target: Host
    urgent: bool
    deadline: float
    indirect_s: float
    # None until the direct ping has timed out.
    helpers: set[str] | None = None
    nacks: int = 0


class _Relay(Struct, frozen=True):
    requester: Address
    sequence: int
    deadline: float


class Prober:
    """Runs probes to their end, and turns a failed one into a suspicion."""

    def __init__(
        self, roster: Roster, outbox: GossipOutbox, membership: Membership, rng: Random, now: float
    ) -> None:
        self._roster = roster
        self._outbox = outbox
        self._membership = membership
        self._health = membership.health
        # Random, so that an ack meant for an earlier run matches nothing.
        self._sequence = rng.getrandbits(30)
        self._next_routine = now + rng.random() * PROBE_INTERVAL_S
        self._probes: dict[int, _Probe] = {}
        self._relays: dict[int, _Relay] = {}
        self._urgent_targets: set[str] = set()

    @property
    def deadline(self) -> float:
        deadline = self._next_routine if self._roster.peers else math.inf
        for probe in self._probes.values():
            deadline = min(deadline, probe.deadline)
        for relay in self._relays.values():
            deadline = min(deadline, relay.deadline)
        return deadline

    def probe_now(self, name: str, now: float) -> None:
        target = self._roster.hosts.get(name)
        if target is None or name == self._roster.me.name or name in self._urgent_targets:
            return
        self._urgent_targets.add(name)
        deadline = now + URGENT_DIRECT_S
        probe = _Probe(target, True, deadline, URGENT_INDIRECT_S)
        self._probes[self.ping(target, "probe on demand")] = probe

    def ping(self, target: Host, reason: str) -> int:
        """Sends a ping, and returns the sequence number that its ack will have."""
        self._sequence += 1
        message = Ping(self._sequence, target.name)
        self._outbox.send(target.address, message, reason, _buddy_notice(target))
        return self._sequence

    def relay(self, request: PingRequest, requester: Address, now: float) -> None:
        """Pings a host for another. By Lifeguard, silence is reported too, with a nack."""
        if len(self._relays) < MAX_RELAYS:
            relay = _Relay(requester, request.sequence, now + request.patience_s)
            self._relays[self.ping(request.target, "probe for another host")] = relay

    def acked(self, ack: Ack, sender: Host) -> None:
        if (relay := self._relays.pop(ack.sequence, None)) is not None:
            forwarded = Ack(relay.sequence, self._roster.digest)
            self._outbox.send(relay.requester, forwarded, "relayed ack", sender)
        elif ack.sequence in self._probes and not self._finish(ack.sequence).urgent:
            self._health.adjust(-1)

    def nacked(self, nack: Nack, sender: Host) -> None:
        probe = self._probes.get(nack.sequence)
        if probe is not None and probe.helpers and sender.name in probe.helpers:
            probe.helpers.remove(sender.name)
            probe.nacks += 1

    def discount_pause(self, now: float) -> None:
        """Gives open probes more time after a pause, as their acks may be waiting unread."""
        for probe in self._probes.values():
            probe.deadline = max(probe.deadline, now + URGENT_DIRECT_S)

    def advance(self, now: float) -> None:
        """Handles each timeout that is due, and starts the next routine probe."""
        for sequence, probe in list(self._probes.items()):
            if probe.deadline > now:
                continue
            if probe.helpers is None:
                self._try_other_paths(sequence, probe, now)
            else:
                self._give_up(self._finish(sequence), now)
        for sequence, relay in list(self._relays.items()):
            if relay.deadline <= now:
                del self._relays[sequence]
                self._outbox.send(relay.requester, Nack(relay.sequence), "the target is silent")
        if self._next_routine <= now and (target := self._roster.next_to_probe()) is not None:
            interval_s = PROBE_INTERVAL_S * self._health.slowdown
            direct_s = PROBE_TIMEOUT_S * self._health.slowdown
            self._next_routine = now + interval_s
            probe = _Probe(target, False, now + direct_s, interval_s - direct_s)
            self._probes[self.ping(target, "routine probe")] = probe

    def _try_other_paths(self, sequence: int, probe: _Probe, now: float) -> None:
        target = probe.target
        peers = self._roster.random_peers(2 * HELPERS + 1)
        helpers = [p for p in peers if p.state == "alive" and p.name != target.name][:HELPERS]
        probe.helpers = {helper.name for helper in helpers}
        probe.deadline = now + probe.indirect_s
        request = PingRequest(sequence, target, probe.indirect_s * _HELPER_PATIENCE)
        for helper in helpers:
            self._outbox.send(helper.address, request, "indirect probe")
        packet = self._outbox.packet(Ping(sequence, target.name), _buddy_notice(target))
        self._outbox.emit(Call(target.address, packet, "fallback probe"))

    def _give_up(self, probe: _Probe, now: float) -> None:
        if not probe.urgent:
            # Nacks show that this host hears well, and that the fault is the target's.
            silent_helpers = len(probe.helpers or ())
            self._health.adjust(silent_helpers if probe.nacks else max(silent_helpers, 1))
        if probe.target.state in ("alive", "suspect"):
            # Accuses the incarnation that was probed; a newer one has shown life since.
            accusation = replace(probe.target, state="suspect", accuser=self._roster.me.name)
            reason = f"silent to direct, indirect and TCP probes; helpers agreeing: {probe.nacks}"
            self._membership.merge(accusation, now, reason, urgent=True)

    def _finish(self, sequence: int) -> _Probe:
        probe = self._probes.pop(sequence)
        if probe.urgent:
            self._urgent_targets.remove(probe.target.name)
        return probe


def _buddy_notice(target: Host) -> Host | None:
    """Returns the suspicion to send along with a ping, if there is one.

    This is Lifeguard's buddy system: the suspect hears of it at once, and its ack refutes it.
    """
    return None if target.state == "alive" else target
