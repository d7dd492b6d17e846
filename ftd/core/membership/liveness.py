"""Whether other launchers answer, by direct pings.

Launchers answer pings themselves, so a host whose daemon is restarting still counts as alive. A
refused connection is proof of death. Silence is not, so it takes a wait, which is shorter if gossip
suspects the host too.
"""

from collections.abc import Iterable, Set

from ftd.core import timing
from ftd.protocol.records import Member


class Liveness:
    """Schedules pings, and times the silence of each host that is watched."""

    def __init__(self) -> None:
        self.suspects: Set[str] = frozenset()  # host names that gossip doubts
        self.sheddable: Set[str] = frozenset()  # nonces that the job can lose without a restart
        self.unanswered_since: dict[str, float] = {}  # by nonce; nobody else can be gone
        self.deadline = float("inf")  # when a ping or a verdict next comes due
        self._pinged_at: dict[str, float] = {}
        self._answers: dict[str, bool] = {}

    def watch(
        self, targets: Iterable[Member], now: float, retry: float, rest: float
    ) -> list[Member]:
        """Returns those due a ping, and forgets what it knew of anybody else.

        A host is pinged again after `rest` if it has answered, and after `retry` if not.
        """
        watched = {member.nonce: member for member in targets}
        pinged_at, unanswered = self._pinged_at, self.unanswered_since
        for nonce in pinged_at.keys() - watched.keys():
            del pinged_at[nonce]
            unanswered.pop(nonce, None)
            self._answers.pop(nonce, None)
        due = [
            member
            for nonce, member in watched.items()
            if nonce not in pinged_at
            or now >= pinged_at[nonce] + (retry if nonce in unanswered else rest)
        ]
        for member in due:
            pinged_at[member.nonce] = now
            unanswered.setdefault(member.nonce, now)
        self.deadline = min(pinged_at.values(), default=float("inf")) + rest
        for nonce, since in unanswered.items():
            verdict = since + self._patience(watched[nonce])
            retried = pinged_at[nonce] + retry
            self.deadline = min(self.deadline, verdict if now < verdict < retried else retried)
        return due

    def probed(self, nonce: str, alive: bool, now: float) -> bool:
        """Returns whether this is news, as a timely repeat of the last answer is not."""
        if nonce not in self._pinged_at:
            return False
        before, self._answers[nonce] = self._answers.get(nonce), alive
        since = self.unanswered_since.pop(nonce, now) if alive else now
        if not alive:
            self.unanswered_since.setdefault(nonce, now)
        return alive != before or now - since >= self._suspect_patience(nonce)

    def forget(self) -> None:
        """Drops all that it knew. Silence proves nothing if this host was not listening."""
        self.watch((), 0, 0, 0)

    def silence(self, member: Member, now: float) -> float:
        return now - self.unanswered_since.get(member.nonce, now)

    def refused(self, member: Member) -> bool:
        return self._answers.get(member.nonce) is False

    def answers(self, member: Member, now: float) -> bool:
        recent = self.silence(member, now) < timing.SUSPECT_SILENCE_S
        return recent and self._answers.get(member.nonce, False)

    def is_gone(self, member: Member, now: float) -> bool:
        since = self.unanswered_since.get(member.nonce)
        return since is not None and (self.refused(member) or now >= since + self._patience(member))

    def _patience(self, member: Member) -> float:
        is_suspect = member.name in self.suspects
        return self._suspect_patience(member.nonce) if is_suspect else timing.PING_SILENCE_S

    def _suspect_patience(self, nonce: str) -> float:
        return timing.SHED_SILENCE_S if nonce in self.sheddable else timing.SUSPECT_SILENCE_S
