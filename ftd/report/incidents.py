"""The report's incidents: numbered, graded, and each with its evidence."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ftd import hostlist
from ftd.core.incidents import ROUTINE_NOTICES, Incident, describe, rank_span
from ftd.protocol.records import Cause, Ended, StackGroup
from ftd.report.axes import length, local_time, plural
from ftd.report.markup import Content, Html, block, join, table, tag
from ftd.report.timeline import Timeline

# The gravest first.
CATEGORIES = {
    "fault": "Fault",
    "ejection": "Ejection",
    "alert": "Alert",
    "planned": "Planned change",
}
PAGE = 100
OPEN_UP_TO = 12
COSTLIEST = 5
ALIKE_NAMED = 4
_CATEGORY_OF = {
    **dict.fromkeys(("joined", "drained", "signalled", "opened", "formed", "stopped"), "planned"),
    **dict.fromkeys(("straggler", "degraded", "benched", "hung_again", "corrupted"), "ejection"),
    **dict.fromkeys(("slow", "kept", "overdue", "stalled", "outage", "needed"), "alert"),
    **dict.fromkeys(("drift", "changed", "inexact", "unrescued", *ROUTINE_NOTICES), "alert"),
}
_SOURCES = {"memory": ", restored from memory", "store": ", restored from the store"}


class NumberedIncident(NamedTuple):
    number: int
    time: float
    causes: tuple[Cause, ...]
    words: str
    afterwards: str
    steps_lost: int | None = None
    seconds_lost: float | None = None

    @property
    def kind(self) -> str:
        """Of its gravest cause."""
        kinds = (cause.kind for cause in self.causes)
        return min(kinds, key=lambda kind: list(CATEGORIES).index(category(kind)), default="failed")

    @property
    def anchor(self) -> str:
        return f"incident-{self.number}"


def category(kind: str) -> str:
    return _CATEGORY_OF.get(kind, "fault")


def number_incidents(timeline: Timeline) -> list[NumberedIncident]:
    has_steps = timeline.reports_steps
    found = [_change(incident, has_steps) for incident in timeline.incidents]
    found += [_failure(at, ended) for at, ended in timeline.endings if ended.outcome == "failed"]
    found += [
        NumberedIncident(
            0, at, (cause,), describe([cause]), "Nobody was ejected, and the job trained on."
        )
        for at, cause in timeline.alerts.values()
    ]
    found.sort(key=lambda event: event.time)
    return [event._replace(number=number) for number, event in enumerate(found, 1)]


def _change(incident: Incident, has_steps: bool) -> NumberedIncident:
    afterwards, where = "waited for hosts", f" at step {incident.step:,}"
    if incident.world_size:
        point = _SOURCES.get(incident.source)
        afterwards = f"went on with {plural(incident.world_size, 'rank')}"
        where = f" from step {incident.step:,}{point}" if point else " from scratch"
    afterwards = f"Generation {incident.generation} {afterwards}{where if has_steps else ''}."
    # What a script without the hooks lost depends on its own checkpoints.
    cost = (incident.steps_lost, incident.seconds_lost) if has_steps else (None, None)
    return NumberedIncident(
        0, incident.time, incident.causes, describe(incident.causes), afterwards, *cost
    )


def _failure(at: float, ended: Ended) -> NumberedIncident:
    words = "; ".join(filter(None, (f"the run failed: {ended.reason}", describe(ended.causes))))
    return NumberedIncident(0, at, ended.causes, words, "The run ended here.")


def by_cause(events: Sequence[NumberedIncident]) -> Html:
    groups: dict[str, list[NumberedIncident]] = defaultdict(list)
    for event in events:
        groups[event.kind].append(event)

    def seconds(kind: str) -> float:
        return sum(event.seconds_lost or 0 for event in groups[kind])

    def row(kind: str) -> list[Content]:
        alike = groups[kind]
        hosts = Counter(c.host for e in alike for c in e.causes if c.kind == kind and c.host)
        host, times = hosts.most_common(1)[0] if hosts else ("", 0)
        counted = any(event.steps_lost is not None for event in alike)
        timed = any(event.seconds_lost is not None for event in alike)
        return [
            _badge(kind),
            f"{host} ({times} times)" if times > 1 else hostlist.brief(hosts, 24),
            f"{len(alike):,}",
            f"{sum(event.steps_lost or 0 for event in alike):,}" if counted else "-",
            length(seconds(kind)) if timed else "-",
        ]

    heading = "Cause", "Most often on", "Count", "Steps lost", "Time lost"
    return table("causes", heading, map(row, sorted(groups, key=seconds, reverse=True)))


def listing(events: Sequence[NumberedIncident]) -> Iterator[Html]:
    # The ledger holds a traceback only the first time that it occurs.
    tracebacks: dict[str, NumberedIncident] = {}
    entries = []
    for event in events:
        entries.append(_entry(event, tracebacks, may_open=len(events) <= OPEN_UP_TO))
        tracebacks |= {cause.detail: event for cause in event.causes if cause.traceback}
    if len(events) <= PAGE:
        yield join(entries)
        return
    yield tag("h3", "The costliest")
    for event in sorted(events, key=lambda e: e.seconds_lost or 0, reverse=True)[:COSTLIEST]:
        yield tag("a.headline", _headline(event), href=f"#{event.anchor}")
    yield tag("h3", "All, in order")
    for first in range(0, len(events), PAGE):
        page = events[first : first + PAGE]
        span = f"{local_time(page[0].time)} to {local_time(page[-1].time)}"
        title = tag("summary", f"{page[0].number:,} to {page[-1].number:,} ", tag("small", span))
        yield tag("details.more", title, entries[first : first + PAGE])


def _badge(kind: str) -> Html:
    return tag(f"span.badge.{category(kind)}", kind.replace("_", " "))


def _headline(event: NumberedIncident) -> list[Html]:
    cost = [] if event.seconds_lost is None else [length(event.seconds_lost)]
    cost += [] if event.steps_lost is None else [plural(event.steps_lost, "step")]
    return [
        tag("b", str(event.number)),
        tag("time", local_time(event.time)),
        _badge(event.kind),
        tag("span.words", event.words),
        tag("span.cost", f"{', '.join(cost)} lost" if cost else ""),
    ]


def _entry(
    event: NumberedIncident, tracebacks: dict[str, NumberedIncident], may_open: bool
) -> Html:
    findings = [*_all_hosts(event.causes)]
    for cause in event.causes:
        found = list(_findings(cause, tracebacks.get(cause.detail)))
        if found and len(event.causes) > 1:
            findings.append(tag("p.cause", describe([cause])))
        findings += found
    return tag(
        "details.incident",
        tag("summary.headline", _headline(event)),
        # A browser opens the <details> around a link's target.
        tag("div", tag("p", event.afterwards), findings, id=event.anchor),
        open=may_open and bool(findings),
    )


def _all_hosts(causes: Sequence[Cause]) -> Iterator[Html]:
    """Names all the hosts, where the headline names only the first few."""
    if len(causes) <= ALIKE_NAMED:
        return
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for cause in causes:
        alike[cause.kind, cause.detail].append(cause.host)
    for (kind, detail), hosts in alike.items():
        yield tag("p", _badge(kind), " ", ": ".join(filter(None, (hostlist.fold(hosts), detail))))


def _findings(cause: Cause, earlier: NumberedIncident | None) -> Iterator[Html]:
    if cause.evidence:
        yield join([tag("h4", "Evidence"), tag("ul", (tag("li", line) for line in cause.evidence))])
    for group in cause.stacks:
        yield tag("h4", _stack_title(group))
        if group.frames:
            yield block("\n".join(frame.replace("\n", r"\n") for frame in group.frames))
    if cause.traceback:
        yield join([tag("h4", "Traceback"), block(cause.traceback)])
    elif earlier:
        link = tag("a", f"incident {earlier.number}", href=f"#{earlier.anchor}")
        yield tag("p", "The traceback of this error is under ", link, ".")


def _stack_title(group: StackGroup) -> str:
    note = f": {group.note}" if group.note else ""
    return f"Stack of rank{'s' * (len(group.ranks) != 1)} {rank_span(group.ranks)}{note}"
