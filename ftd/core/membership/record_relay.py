"""Who pushes a new record to whom.

A generation's record grows with the job, so one host cannot send it to all. The members form a
tree, in rank order, and each passes a record on however it learnt of it. A host that this misses
reads the store, or is caught up when it next reports.
"""

from collections.abc import Iterable

from ftd.protocol.job.launcher import Send
from ftd.protocol.job.peers import Push, Report
from ftd.protocol.records import Generation, Member, View

DIRECT = 32  # up to this many members all hear from the author
FAN_OUT = 8
IN_FLIGHT_S = 0.5  # a report this soon after a push may have crossed it


class RecordRelay:
    """Pushes each new record to this host's children in the tree, and to hosts that lag."""

    def __init__(self, me: Member) -> None:
        self._me = me
        self._seq: int | None = None
        self._generation = -1
        self._pushed_at: dict[str, float] = {}

    def is_news(self, view: View) -> bool:
        return view.head.seq != self._seq

    def spread(self, view: View, others: Iterable[Member] | None, now: float) -> list[Send]:
        """Returns the pushes of a new record. Only its author gives `others`, the audience."""
        push = _push(view, self._generation)
        is_first, self._seq, self._generation = (
            self._seq is None,
            view.head.seq,
            view.state.generation,
        )
        self._pushed_at = {}
        members = view.generation.members if view.generation else ()
        width = len(members) if len(members) <= DIRECT else FAN_OUT
        relays, targets = members[: len(members) // FAN_OUT], list[Member]()
        if not is_first and self._me in relays:
            start = width * (relays.index(self._me) + 1)
            targets += members[start : start + width]
        if others is not None:
            self._pushed_at = {member.nonce: now for member in members}
            outsiders = {m.nonce: m for m in others if m.nonce not in self._pushed_at}
            self._pushed_at.update(dict.fromkeys(outsiders, now))
            targets = [*members[:width], *targets, *outsiders.values()]
        return [Send(member, push) for member in targets if member != self._me]

    def catch_up(self, view: View, report: Report, now: float) -> list[Send]:
        """Returns the push for a host whose report shows it to be behind."""
        nonce = report.member.nonce
        if nonce in self._pushed_at and now - self._pushed_at[nonce] < IN_FLIGHT_S:
            return []
        self._pushed_at[nonce] = now
        return [Send(report.member, _push(view, report.generation))]

    def forget(self, nonce: str) -> None:
        self._pushed_at.pop(nonce, None)


def _push(view: View, known_generation: int) -> Push:
    has_it = known_generation >= view.state.generation or isinstance(view.head.body, Generation)
    return Push(view.head, None if has_it else view.generation)
