"""When to exchange whole tables, and with whom: seeds, strangers and hosts that disagree."""

import math
from random import Random

from msgspec import Struct

from ftd.core.gossip.events import Call
from ftd.core.gossip.outbox import GossipOutbox
from ftd.core.gossip.roster import Roster
from ftd.protocol.gossip import Address, State

MAX_SEEDS = 4096
MAX_SYNCS = 16
SYNC_INTERVAL_S = 30.0  # between repairs, in a pool of up to 128
FIRST_SEED_RETRY_S, LAST_SEED_RETRY_S = 0.25, 5.0
SHARE_DEPARTED_S = 3600.0
_STRANGER_SPACING_S = 1.0


class _Retry(Struct):
    at: float
    wait_s: float


class Syncer:
    """Starts exchanges of whole tables over TCP, which repair what gossip has missed.

    memberlist calls this push/pull, and does it on a timer. Here each ack carries a digest of its
    sender's tables, so hosts that agree never exchange them.
    """

    def __init__(self, roster: Roster, outbox: GossipOutbox, rng: Random) -> None:
        self._roster = roster
        self._outbox = outbox
        self._rng = rng
        # Each seed, with the address that it gave as its own: a seed may be a DNS name.
        self._seeds: dict[Address, Address] = {}
        self._unanswered: dict[Address, _Retry] = {}
        self._in_flight: set[Address] = set()
        self._stranger: Address | None = None
        self._next_stranger = -math.inf
        self._next_repair = -math.inf

    @property
    def deadline(self) -> float:
        if len(self._in_flight) >= MAX_SYNCS:
            return math.inf
        deadline = math.inf if self._stranger is None else self._next_stranger
        for retry in self._unanswered.values():
            deadline = min(deadline, retry.at)
        return deadline

    def knows_seed(self, address: Address) -> bool:
        return address in self._seeds

    def meet(self, address: Address, now: float) -> None:
        """Adds a seed, which is called until it answers."""
        if address in self._seeds:
            return
        if len(self._seeds) >= MAX_SEEDS:
            oldest = next(iter(self._seeds))
            del self._seeds[oldest]
            self._unanswered.pop(oldest, None)
        self._seeds[address] = address
        self._unanswered[address] = _Retry(now, FIRST_SEED_RETRY_S)

    def heard_stranger(self, address: Address) -> None:
        """Plans a sync with a host that we did not count as live: it may know a whole pool."""
        self._stranger = address

    def heard_digest(self, digest: int, address: Address, now: float) -> None:
        # While rumours are still going round, tables differ without anything having been lost.
        is_calm = self._outbox.deadline == math.inf
        if digest != self._roster.digest and is_calm and now >= self._next_repair:
            # Tables grow with the pool, so spacing syncs alike keeps a host's bytes flat.
            self._next_repair = now + SYNC_INTERVAL_S * max(1.0, self._roster.size / 128)
            self._sync(address, "tables differ", now)

    def finished(self, address: Address, reply: State | None, now: float) -> None:
        self._in_flight.discard(address)
        if reply is not None and address in self._seeds:
            self._seeds[address] = reply.sender.address
            self._unanswered.pop(address, None)
        elif (retry := self._unanswered.get(address)) is not None:
            retry.at = now + retry.wait_s
            retry.wait_s = min(2 * retry.wait_s, LAST_SEED_RETRY_S)

    def advance(self, now: float) -> None:
        if self.deadline > now:
            return
        if self._stranger is not None and self._next_stranger <= now:
            self._sync(self._stranger, "heard from a stranger", now)
            self._stranger, self._next_stranger = None, now + _STRANGER_SPACING_S
        # Newest first, as old seeds that never answer must not hold up a new one.
        for address, retry in reversed(list(self._unanswered.items())):
            if self._roster.has_live_host_at(address):
                del self._unanswered[address]
            elif retry.at <= now and len(self._in_flight) < MAX_SYNCS:
                retry.at = math.inf
                self._sync(address, "seed", now)

    def retry_a_lost_seed(self, now: float) -> None:
        """May call a seed at whose address no host is live, to rejoin after a long partition."""
        lost = [
            seed
            for seed, address in self._seeds.items()
            if not self._roster.has_live_host_at(address) and seed not in self._unanswered
        ]
        # Scaled so that the pool as a whole, not each host, tries a seed once an interval.
        if lost and self._rng.random() * self._roster.size < len(lost):
            self._sync(self._rng.choice(lost), "lost seed", now)

    def state(self, now: float, peer: str = "") -> State:
        """Returns the tables to send to `peer`.

        Other hosts that are long gone are left out, or the pool would teach them to itself for
        ever.
        """
        roster = self._roster
        horizon = now - SHARE_DEPARTED_S
        hosts = tuple(
            host
            for name, host in roster.hosts.items()
            if name == peer or roster.departed.get(name, now) > horizon
        )
        return State(roster.me, hosts, tuple(roster.drains.values()))

    def _sync(self, address: Address, reason: str, now: float) -> None:
        if address not in self._in_flight and len(self._in_flight) < MAX_SYNCS:
            self._in_flight.add(address)
            self._outbox.emit(Call(address, self.state(now), reason))
