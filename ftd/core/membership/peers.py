"""What one host knows of the others: who the coordinator is, and whom to ping.

There is no vote. Every host takes the first member that it can reach to be the coordinator, so
hosts that see the same members agree. Hosts that do not may choose differently for a while. The
ledger makes that safe, and `quorum.py` makes the larger side win.
"""

from collections.abc import Mapping
from zlib import crc32

from ftd.core.membership.liveness import Liveness
from ftd.core.membership.messenger import Messenger
from ftd.core.membership.pacing import MAX_PROBES, ping_rest, ping_retry
from ftd.core.membership.record_relay import IN_FLIGHT_S, RecordRelay
from ftd.core.timing import DAEMON_SILENCE_S, POLL_S, REFRESH_S, REPORT_STALE_S
from ftd.protocol.job.launcher import Send
from ftd.protocol.job.peers import Directive, Report
from ftd.protocol.records import Generation, Member, View

REACHABILITY_SAMPLE = 4  # of each end of the member list, pinged by a spare

# By nonce, each host's last report and when it came.
LastReports = Mapping[str, tuple[Report, float]]


class Peers:
    """Holds the last message from each host, and elects the coordinator from those."""

    def __init__(self, me: Member, now: float) -> None:
        self.liveness = Liveness()
        self.messenger = Messenger()
        self.reports: dict[str, tuple[Report, float]] = {}
        self.coordinator: Member | None = None
        self.namesake: Member | None = None  # a member with this host's name
        self._me = me
        self._number = self._highest_seq = -1
        self._members: tuple[Member, ...] = ()
        self._former: tuple[Member, ...] = ()
        self._directives: dict[str, tuple[Directive, float]] = {}
        self._others: dict[str, Member] = {}  # the members but for this host
        self._relay = RecordRelay(me)
        self._expired_at, self._behind_since = now, float("inf")
        self._unchecked: dict[str, None] = {}  # senders of reports that may be behind
        self._silent: set[str] = set()  # coordinators whose launcher answers, but not their daemon
        self._resigned: set[str] = set()
        self._place = 0  # of the coordinator among the members
        self._coordinator_since = now
        self._directed_at = self._disputed_at = float("-inf")

    def enter(self, generation: Generation, now: float) -> None:
        self._former, self._members = self._members, generation.members
        self._number = generation.number
        lost = {cause.host for cause in generation.causes if cause.kind == "lost"}
        for member in self._former:
            if member.name in lost:
                self.reports.pop(member.nonce, None)
        self._silent.clear()
        self._resigned.clear()
        self._others, self._behind_since = {}, float("inf")
        self.messenger.reset()
        self._coordinator_since = now
        namesakes = (m for m in self._members if m.name == self._me.name and m != self._me)
        self.namesake = next(namesakes, None)

    def paused(self, now: float) -> None:
        self.liveness.forget()
        self._coordinator_since = now

    def received(self, sender: str, message: Report | Directive, now: float) -> bool:
        """Stores a message. Returns whether it is news, as a timely repeat is not."""
        self._silent.discard(sender)
        last = (self.reports if isinstance(message, Report) else self._directives).get(sender)
        is_news = last is None or now - last[1] >= REPORT_STALE_S or last[0] != message
        if isinstance(message, Report):
            self.reports[sender] = (message, now)
            self._unchecked[sender] = None
            self._highest_seq = max(self._highest_seq, message.seq)
            expected = self.coordinator == self._me
        elif message.resigned:
            if message.generation == self._number:
                self._resigned.add(sender)
            return True
        else:
            self._resigned.discard(sender)
            self._directives[sender] = (message, now)
            if message.generation > self._number:
                self._behind_since = min(self._behind_since, now)
            expected = self.coordinator is not None and sender == self.coordinator.nonce
            self._directed_at = now
        if not expected and message.generation == self._number:
            self._disputed_at = now
        return is_news or not expected

    def elect(self, now: float, alert: bool) -> Member | None:
        """Returns the first member that is not gone, resigned, or silent in the role.

        Unless this host is `alert`, training goes well, and a silent coordinator is left alone.
        """
        coordinator = self.coordinator
        if alert and coordinator is not None and coordinator != self._me:
            heard_at = self._directives.get(coordinator.nonce, (None, self._coordinator_since))[1]
            silent_s = now - max(heard_at, self._coordinator_since)
            if silent_s > DAEMON_SILENCE_S and self._me in self._members:
                self._silent.add(coordinator.nonce)
        self._place, self.coordinator = self._first_able(now)
        if self.coordinator is None and self._resigned:
            self._resigned.clear()  # the role has gone all the way round
            self._place, self.coordinator = self._first_able(now)
        if self.coordinator != coordinator:
            self._coordinator_since = now
            self.messenger.reset()
        if now - self._expired_at >= REFRESH_S:
            self._expire(now)
        return self.coordinator

    def _first_able(self, now: float) -> tuple[int, Member | None]:
        passed_over = self._silent | self._resigned
        for place, member in enumerate(self._members):
            if member.nonce not in passed_over and not self.liveness.is_gone(member, now):
                return place, member
        return len(self._members), None

    def resign(self, now: float) -> None:
        """Gives up the role, if a later member is in touch and can use the store."""
        reports = (self.reports.get(member.nonce) for member in self._members[self._place + 1 :])
        if any(r and now - r[1] < REPORT_STALE_S and r[0].reads_store for r in reports):
            self._resigned.add(self._me.nonce)

    def resignations(self, now: float) -> list[Send]:
        if self._me.nonce not in self._resigned:
            return []
        return self.messenger.direct(
            self.contacts(), Directive(self._number, resigned=True), {}, now
        )

    def _expire(self, now: float) -> None:
        self._expired_at = now
        stale = [n for n, (_, at) in self.reports.items() if now - at > DAEMON_SILENCE_S]
        members = {member.nonce for member in self._members} if stale else set()
        for nonce in stale:
            if nonce not in members:
                del self.reports[nonce]
                self.messenger.forget(nonce)
                self._relay.forget(nonce)
        kept_s, heard = 2 * DAEMON_SILENCE_S, self._directives.items()
        self._directives = {nonce: last for nonce, last in heard if now - last[1] <= kept_s}

    def _last_directive(self) -> tuple[Directive, float] | None:
        return self._directives.get(self.coordinator.nonce) if self.coordinator else None

    def directive(self) -> Directive | None:
        known = self._last_directive()
        return known[0] if known and known[0].generation == self._number else None

    def hears_coordinator(self, now: float) -> bool:
        known = self._last_directive()
        return self.coordinator == self._me or bool(known and now - known[1] < REPORT_STALE_S)

    def has_heard_a_coordinator(self, now: float) -> bool:
        """Whether a directive came lately, which shows that others can connect to this host."""
        return now - self._directed_at < DAEMON_SILENCE_S

    def is_disputed(self, now: float) -> bool:
        """Whether another host takes somebody else to be the coordinator."""
        return now - self._disputed_at < REPORT_STALE_S

    def is_calm(self, seq: int, now: float) -> bool:
        """Whether news of the ledger can be left to the coordinator's pushes."""
        # A successor may lead a minority, so it reads the store for those who follow it.
        if not self.hears_coordinator(now) or (self._place and self.coordinator == self._me):
            return False
        known = self._last_directive()
        if known is not None and known[0].generation > self._number:
            return now - self._behind_since < IN_FLIGHT_S  # a directive can overtake its record
        silent = self.liveness.unanswered_since.items()
        return self.coordinator != self._me or not (
            self._highest_seq > seq
            or any(now - since > POLL_S and nonce in self._others for nonce, since in silent)
        )

    def contacts(self) -> list[Member]:
        """Returns the other members, and the spares that report to this host."""
        me = self._me.nonce
        # Built on first use, since only a coordinator needs it.
        others = self._others = self._others or {m.nonce: m for m in self._members if m.nonce != me}
        spares = [r.member for n, (r, _) in self.reports.items() if n not in others and n != me]
        return [*others.values(), *spares]

    def due_pings(self, now: float, alert: bool, is_member: bool) -> list[Member]:
        """Returns whom to ping now. While training goes well, a member pings nobody."""
        targets: list[Member] = []
        if alert and self.coordinator == self._me:
            targets = self.contacts()
        elif alert:
            # Doubling gets past a dead rack in a few rounds, and costs two pings when all is well.
            targets = [m for m in self._members[: 2 * self._place + 2] if m != self._me]
        if not is_member:
            targets += self._sample()
        if not alert:
            return self.liveness.watch(targets, now, REFRESH_S, REFRESH_S)
        hosts = max(len(self._members), len(targets))
        retry = ping_retry(len(self.liveness.unanswered_since))
        return self.liveness.watch(targets, now, retry, ping_rest(hosts))

    def to_probe(self, pinged: list[Member], now: float) -> list[str]:
        """Returns the silent hosts that gossip should probe out of turn.

        If there are many, each host takes its own few, and rumour covers the rest.
        """
        liveness = self.liveness
        silent = [
            m.name for m in pinged if liveness.silence(m, now) and not liveness.is_gone(m, now)
        ]
        if len(silent) <= MAX_PROBES:
            return silent
        new = [name for name in silent if name not in liveness.suspects]
        return sorted(new, key=lambda name: crc32(f"{name}{self._me.nonce}".encode()))[:MAX_PROBES]

    def _sample(self) -> list[Member]:
        ends = self._members[:REACHABILITY_SAMPLE] + self._members[-REACHABILITY_SAMPLE:]
        return list(dict.fromkeys([*ends, *([self.namesake] if self.namesake else [])]))

    def unreachable(self, now: float) -> tuple[str, ...]:
        return tuple(m.nonce for m in self._sample() if not self.liveness.answers(m, now))

    def link_problem(self, now: float) -> str:
        """Why this spare cannot join, naming the pair of hosts."""
        if self.coordinator is None:
            return "no host of the job answers; taking it over if its heartbeat has stopped"
        for member in self._sample():
            if self.liveness.silence(member, now) > DAEMON_SILENCE_S:
                return f"{self._me.name} cannot reach {member.name} at {member.address[0]}"
        if now - max(self._directed_at, self._coordinator_since) > DAEMON_SILENCE_S:
            return (
                f"{self.coordinator.name} does not reach {self._me.name} at {self._me.address[0]}; "
                "if that address is wrong, set --local-addr"
            )
        return ""

    def pushes(self, view: View, is_author: bool, now: float) -> list[Send]:
        """Passes a new record on, and takes the newest to those who are behind."""
        sends = []
        if self._relay.is_news(view):
            former = self._former if isinstance(view.head.body, Generation) else ()
            others = [*self.contacts(), *former] if is_author else None
            sends = self._relay.spread(view, others, now)
        for nonce in self._unchecked:
            heard = self.reports.get(nonce)
            if heard and heard[0].seq < view.head.seq and nonce != self._me.nonce:
                sends += self._relay.catch_up(view, heard[0], now)
        self._unchecked.clear()
        return sends
