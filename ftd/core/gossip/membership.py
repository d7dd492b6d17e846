"""Which claims to believe: precedence, suspicion, refutation and the drain table."""

import math

from msgspec import Struct
from msgspec.structs import replace

from ftd.core.gossip.events import DrainChanged, HostChanged, HostForgotten, Trouble
from ftd.core.gossip.outbox import GossipOutbox
from ftd.core.gossip.roster import Roster, is_live
from ftd.core.gossip.settings import GossipSettings
from ftd.protocol.gossip import MAX_DRAINS, MAX_HOSTS, MAX_INCARNATION, Drain, Host, HostInfo

_GRAVITY = {"alive": 0, "suspect": 1, "dead": 2, "left": 3}
# A restart meets its former self once or twice. More often means a living namesake.
_NAMESAKE_BURST = 3
_NAMESAKE_INTERVAL_S = 5.0


class LocalHealth:
    """Lifeguard's doubt in oneself: the factor by which this host slows its own probes."""

    def __init__(self, max_slowdown: int) -> None:
        self.slowdown = 1
        self._max_slowdown = max_slowdown

    def adjust(self, change: int) -> None:
        self.slowdown = min(max(self.slowdown + change, 1), self._max_slowdown)


class Suspicion(Struct):
    started_at: float
    shortest_s: float
    longest_s: float
    confirmations_wanted: int
    accusers: set[str]

    @property
    def deadline(self) -> float:
        if self.confirmations_wanted == 0:
            return self.started_at + self.shortest_s
        certainty = math.log(len(self.accusers)) / math.log(self.confirmations_wanted + 1)
        return self.started_at + self.longest_s - certainty * (self.longest_s - self.shortest_s)

    def confirm(self, accuser: str) -> bool:
        if accuser in self.accusers or len(self.accusers) > self.confirmations_wanted:
            return False
        self.accusers.add(accuser)
        return True


class Membership:
    def __init__(
        self, roster: Roster, outbox: GossipOutbox, health: LocalHealth, settings: GossipSettings
    ) -> None:
        self._roster = roster
        self._outbox = outbox
        self._health = health
        self._settings = settings
        self._suspicions: dict[str, Suspicion] = {}
        self._earliest: float | None = None
        self._no_verdict_before = -math.inf
        self._namesake_debt_until = -math.inf

    @property
    def deadline(self) -> float:
        # Cached, as a partition makes suspects of hundreds and every event asks.
        if self._earliest is None:
            self._earliest = min((s.deadline for s in self._suspicions.values()), default=math.inf)
        return max(self._earliest, self._no_verdict_before)

    def merge(
        self, claim: Host, now: float, reason: str, *, spread: bool = True, urgent: bool = False
    ) -> None:
        if claim.name == self._roster.me.name:
            self._defend(claim, now)
            return
        known = self._roster.hosts.get(claim.name)
        if known is None and not self._make_room():
            return
        if known is None or _precedence(claim) > _precedence(known):
            self._record(claim, now, reason)
        elif not self._confirms(claim, known):
            return
        if spread and (known is not None or is_live(claim)):
            self._outbox.spread(claim, urgent=urgent)

    def merge_doubting(self, claim: Host, now: float, reason: str, *, spread: bool = True) -> None:
        """Takes a death as a suspicion: across a partition, each side has buried the other."""
        if claim.state == "dead" and is_live(self._roster.hosts.get(claim.name)):
            claim = replace(claim, state="suspect")
        self.merge(claim, now, reason, spread=spread)

    def merge_drain(self, drain: Drain, *, urgent: bool = False) -> None:
        known = self._roster.drains.get(drain.host)
        if known is None and len(self._roster.drains) >= MAX_DRAINS:
            self._outbox.emit(Trouble("drain table is full", f"ignored {drain.host!r}"))
        elif known is None or drain.precedence > known.precedence:
            self._roster.put_drain(drain)
            self._outbox.emit(DrainChanged(drain))
            self._outbox.spread(drain, urgent=urgent)

    def is_unrefuted(self, claim: Host) -> bool:
        me = self._roster.me
        return claim.name == me.name and claim.incarnation >= me.incarnation and claim != me

    def publish(self, info: HostInfo, now: float) -> None:
        me = self._roster.me
        if info != me.info:
            self._announce(replace(me, info=info), me.incarnation, now, "published")

    def leave(self, now: float) -> None:
        me = self._roster.me
        self._announce(replace(me, state="left"), me.incarnation, now, "leaving")

    def discount_pause(self, paused_s: float, now: float) -> None:
        for suspicion in self._suspicions.values():
            suspicion.started_at += paused_s
        self._earliest = None
        self._no_verdict_before = now + self._settings.probe_timeout_s

    def expire(self, now: float) -> None:
        if self.deadline <= now:
            for name in [name for name, s in self._suspicions.items() if s.deadline <= now]:
                verdict = replace(self._roster.hosts[name], state="dead")
                self.merge(verdict, now, "did not refute the suspicion")
        while self._roster.departed:
            name, since = next(iter(self._roster.departed.items()))
            if now - since < self._settings.keep_departed_s:
                break
            self._forget(name)

    def _record(self, host: Host, now: float, reason: str) -> None:
        previous = self._roster.hosts.get(host.name)
        self._roster.put(host, now)
        ended = self._suspicions.pop(host.name, None)
        if ended is not None and ended.deadline == self._earliest:
            self._earliest = None
        if host.state == "suspect":
            self._start_suspicion(host, now)
        self._outbox.emit(HostChanged(host, previous, reason))

    def _start_suspicion(self, host: Host, now: float) -> None:
        settings, size = self._settings, self._roster.size
        shortest_s = settings.shortest_suspicion_s(size)
        # Neither the suspect nor its accuser can confirm.
        wanted = settings.confirmations if size - 2 >= settings.confirmations else 0
        self._suspicions[host.name] = Suspicion(
            now, shortest_s, shortest_s * settings.suspicion_spread, wanted, {host.accuser}
        )
        self._hasten(self._suspicions[host.name])

    def _hasten(self, suspicion: Suspicion) -> None:
        if self._earliest is not None:
            self._earliest = min(self._earliest, suspicion.deadline)

    def _confirms(self, claim: Host, known: Host | None) -> bool:
        if known is None or known.state != "suspect" or _precedence(claim) != _precedence(known):
            return False
        if not self._suspicions[claim.name].confirm(claim.accuser):
            return False
        self._hasten(self._suspicions[claim.name])
        return True

    def _defend(self, claim: Host, now: float) -> None:
        me = self._roster.me
        if not self.is_unrefuted(claim):
            return
        if claim.address != me.address:
            if not self._may_reclaim_name(claim, now):
                return
            reason = "replaced an earlier run of this host"
        elif claim.state in ("suspect", "dead"):
            self._health.adjust(+1)
            reason = f"refuted being {claim.state}, as accused by {claim.accuser}"
        else:
            reason = "replaced an earlier run of this host"
        self._announce(me, claim.incarnation, now, reason)

    def _may_reclaim_name(self, claim: Host, now: float) -> bool:
        """Keeps two hosts of one name from outbidding each other at network speed."""
        debt_until = max(self._namesake_debt_until, now) + _NAMESAKE_INTERVAL_S
        if debt_until - now > _NAMESAKE_BURST * _NAMESAKE_INTERVAL_S:
            ip, port = claim.address
            detail = f"{claim.name!r} is also at {ip} port {port}; give each host its own name"
            self._outbox.emit(Trouble("two hosts share a name", detail))
            return False
        self._namesake_debt_until = debt_until
        return True

    def _announce(self, me: Host, outbid: int, now: float, reason: str) -> None:
        me = replace(me, incarnation=min(outbid + 1, MAX_INCARNATION))
        self._record(me, now, reason)
        self._outbox.spread(me, urgent=True)

    def _make_room(self) -> bool:
        if len(self._roster.hosts) < MAX_HOSTS:
            return True
        if not self._roster.departed:
            self._outbox.emit(Trouble("host table is full", f"the limit is {MAX_HOSTS} hosts"))
            return False
        self._forget(next(iter(self._roster.departed)))
        return True

    def _forget(self, name: str) -> None:
        self._roster.forget(name)
        self._outbox.emit(HostForgotten(name))


def _precedence(host: Host) -> tuple[int, int]:
    return host.incarnation, _GRAVITY[host.state]
