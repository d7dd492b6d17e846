"""Sends reports and directives: a change at once, and a repeat at a fixed rate.

Each message is a whole state, and none is acknowledged. The repeat therefore mends any loss, and
also shows the receiver that the sender's daemon is alive.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from ftd.core.timing import REFRESH_S
from ftd.protocol.job.launcher import Send
from ftd.protocol.job.peers import Directive, Report
from ftd.protocol.records import Member

_EACH_STEP = {
    **dict.fromkeys(("step", "step_s", "begun", "work"), 0),
    "phase": "",
    "stage": "step",
    "stall_samples": (),
    "taken": None,
}


class Messenger:
    """Remembers what this host last sent to each of the others."""

    def __init__(self) -> None:
        self._reported: tuple[Report, float] | None = None
        self._directed: dict[str, tuple[Directive, float]] = {}
        self._common = Directive(-1)

    def reset(self) -> None:
        """Makes everything count as unsent, for a new generation or coordinator."""
        self._reported = None
        self._directed.clear()

    def forget(self, nonce: str) -> None:
        self._directed.pop(nonce, None)

    def report(
        self, coordinator: Member, report: Report, now: float, eager: bool = False
    ) -> list[Send]:
        """Returns the report to send, if it is due.

        Mere progress waits for the next repeat, unless it is `eager`.
        """
        if self._reported is not None and now - self._reported[1] < REFRESH_S:
            last = self._reported[0]
            if last == report or (not eager and _stable_fields(last) == _stable_fields(report)):
                return []
        self._reported = report, now
        return [Send(coordinator, report)]

    def direct(
        self, hosts: Iterable[Member], common: Directive, own: Mapping[str, Directive], now: float
    ) -> list[Send]:
        """Returns the directives that are due. A host gets `common` unless it has its `own`."""
        if common == self._common:
            common = self._common  # the same object, so that it is compared once and not per host
        self._common, sends, sent, due = common, [], self._directed, now - REFRESH_S
        for host in hosts:
            directive = own.get(host.nonce, common)
            last, sent_at = sent.get(host.nonce, (None, 0.0))
            if sent_at <= due or (last is not directive and last != directive):
                sent[host.nonce] = directive, now
                sends.append(Send(host, directive))
        return sends


def _stable_fields(report: Report) -> Report:
    """Returns the report without what changes with every step."""
    if report.progress and report.facts.trainers == "running":
        timed = float(report.progress.snapshot_s > 0)  # the first timing sets the cadence
        return replace(report, progress=replace(report.progress, snapshot_s=timed, **_EACH_STEP))
    return report
