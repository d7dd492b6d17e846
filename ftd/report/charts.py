"""The rows that share the time axis. Shapes are SVG that stretches; text is HTML that does not."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ftd.core.incidents import describe
from ftd.core.membership.selection import natural_key
from ftd.report.axes import TimeAxis, ValueAxis, length, local_time, plural, round_ticks
from ftd.report.incidents import CATEGORIES, NumberedIncident, category
from ftd.report.markup import Content, Html, tag
from ftd.report.timeline import Point, Span, Timeline, lost_from

LANES_SHOWN = 16
NUMBERED_UP_TO = 30
MARKS_ACROSS = 150  # in one row; where marks would hide each other, the gravest stays

Mark = tuple[NumberedIncident, str, str]  # with its grade and its words


class Charts:
    def __init__(
        self, timeline: Timeline, spans: Sequence[Span], events: Sequence[NumberedIncident]
    ) -> None:
        self._timeline, self._spans, self._events = timeline, spans, events
        self._x = TimeAxis(timeline.start, timeline.end, spans)
        self.categories = {category(cause.kind) for event in events for cause in event.causes}
        self._is_sparse = len(events) <= NUMBERED_UP_TO

    def incidents(self) -> Html | None:
        marks = [(event, category(event.kind), event.words) for event in self._events]
        name = "pins" if self._is_sparse else "pins.dense"
        return _row(name, "Incidents", self._marks(marks, self._is_sparse)) if marks else None

    def progress(self) -> Html:
        kept: list[list[Point]] = []
        lost: list[list[Point]] = []
        outline: list[Point] = []
        for generation in self._timeline.generations:
            progress = generation.progress() or [Point(generation.start, generation.start_step)]
            turn = lost_from(generation, progress)
            before = [
                Point(generation.start, generation.start_step),
                *(p for p in progress if p < turn),
                turn,
            ]
            after = [
                turn,
                *(p for p in progress if p > turn),
                Point(generation.end, progress[-1].step),
            ]
            # An open generation has gone on by an unknown number of steps.
            if generation.ended_by == "open":
                after.pop()
            outline += before + after
            if turn == progress[-1]:
                kept.append(before + after)
            else:
                kept.append(before)
                lost.append(after)
        steps = [point.step for point in outline]
        y = ValueAxis(round_ticks(min(steps), max(steps)))
        base = y.ticks[0]
        area = [Point(outline[0].time, base), *outline, Point(outline[-1].time, base)]
        shapes = [self._path("area", [area], y), self._path("line", kept, y)]
        shapes.append(self._path("line.lost", lost, y))
        return self._chart("progress", "Step", y, shapes, self._checkpoints(y))

    def world_size(self) -> Html:
        points = [Point(self._timeline.start, 0)]
        for generation in self._timeline.generations:
            if generation.start > points[-1].time:
                points += [Point(points[-1].time, 0), Point(generation.start, 0)]
            points += [
                Point(generation.start, generation.world_size),
                Point(generation.end, generation.world_size),
            ]
        y = ValueAxis(
            [0, max(generation.world_size for generation in self._timeline.generations) or 1]
        )
        area = [*points, Point(points[-1].time, 0)]
        shapes = [self._path("area", [area], y), self._path("line", [points], y)]
        return self._chart("ranks", "Ranks", y, shapes)

    def activity(self) -> Html:
        pauses = [span for span in self._spans if span.activity == "off"][:NUMBERED_UP_TO]
        labels = [
            tag(
                "span.pause",
                title=f"{length(pause.end - pause.start)} between runs",
                style=f"left:{self._x(pause.start):.2f}%;right:{100 - self._x(pause.end):.2f}%",
            )
            for pause in pauses
        ]
        return _row("activity", "Activity", [_svg(self._bars(self._spans)), labels])

    def clock(self) -> Html:
        ticks = (tag("span", label, style=f"left:{x:.2f}%") for x, label in self._x.ticks())
        return _row("clock", "", ticks)

    def lanes(self) -> Iterator[Html]:
        marks: dict[str, list[Mark]] = defaultdict(list)
        for event in self._events:
            for cause in event.causes:
                if cause.host and cause.kind != "collective":  # which blames nobody
                    marks[cause.host].append((event, category(cause.kind), describe([cause])))
        names = sorted(self._timeline.lanes.keys() | marks.keys(), key=natural_key)
        troubles = {name: sum(mark[1] != "planned" for mark in marks[name]) for name in names}

        def lane(name: str) -> Html:
            count = tag("i", str(troubles[name])) if troubles[name] > 1 else None
            bars = _svg(self._bars(self._timeline.lanes.get(name, ())))
            return _row(
                "lane", [tag("span", name, title=name), count], [bars, self._marks(marks[name])]
            )

        if len(names) <= LANES_SHOWN:
            yield from map(lane, names)
            return
        worst = sorted(names, key=lambda name: (-troubles[name], -len(marks[name])))[:LANES_SHOWN]
        yield from map(lane, worst)
        others = [name for name in names if name not in worst]
        note = tag("small", "those above had the most incidents") if marks[worst[0]] else None
        title = tag("summary", f"{plural(len(others), 'more host')} ", note)
        yield tag("details.more", title, tag("div.others", map(lane, others)))

    def _chart(
        self, name: str, title: str, y: ValueAxis, shapes: list[Html], above: Content = None
    ) -> Html:
        grid = "".join(f"M0 {y(tick):.1f}H100" for tick in y.ticks)
        guides = "".join(f"M{self._x(e.time):.2f} 0V100" for e in self._events if self._is_sparse)
        pauses = self._bars(span for span in self._spans if span.activity == "off")
        backdrop = [pauses, tag("path.grid", d=grid), tag("path.guide", d=guides)]
        labels = [tag("span.value", f"{tick:,}", style=f"top:{y(tick):.1f}%") for tick in y.ticks]
        return _row(f"chart.{name}", title, [_svg([backdrop, shapes]), labels, above])

    def _path(self, name: str, lines: Iterable[Sequence[Point]], y: ValueAxis) -> Html:
        def trace(line: Sequence[Point]) -> str:
            places = (f"{self._x(point.time):.2f} {y(point.step):.1f}" for point in line)
            return "M" + "L".join(place for place, _ in groupby(places))

        return tag(f"path.{name}", d="".join(map(trace, lines)))

    def _bars(self, spans: Iterable[Span]) -> Iterator[Html]:
        """True to scale: with a least width, a thousand short faults would paint a job red."""
        bars: dict[str, list[list[float]]] = defaultdict(list)
        for span in spans:
            left, right = round(self._x(span.start), 2), round(self._x(span.end), 2)
            alike = bars[span.activity]
            if alike and alike[-1][1] == left:
                alike[-1][1] = right
            elif right > left:
                alike.append([left, right])
        for activity, alike in bars.items():
            outline = "".join(f"M{left:g} 0H{right:g}V100H{left:g}z" for left, right in alike)
            yield tag(f"path.bar.{activity}", d=outline)

    def _marks(self, marks: Sequence[Mark], numbered: bool = False) -> Iterator[Html]:
        places: dict[int, list[Mark]] = defaultdict(list)
        for mark in marks:
            places[round(self._x(mark[0].time) * MARKS_ACROSS / 100)].append(mark)
        for crowd in places.values():
            event, its_category, words = min(
                crowd, key=lambda mark: list(CATEGORIES).index(mark[1])
            )
            more = f" (and {len(crowd) - 1} more nearby)" if len(crowd) > 1 else ""
            yield tag(
                f"a.mark.{its_category}",
                str(event.number) if numbered else None,
                href=f"#{event.anchor}",
                title=f"{event.number}. {local_time(event.time)}: {words}{more}",
                style=f"left:{self._x(event.time):.2f}%",
            )

    def _checkpoints(self, y: ValueAxis) -> Iterator[Html]:
        # A non-finite one comes last, and so is never the one that a neighbour hides.
        ordered = sorted(self._timeline.checkpoints, key=lambda saved: not saved.finite)
        for saved in {round(self._x(saved.time) / 2): saved for saved in ordered}.values():
            flaw = "" if saved.finite else ", which holds NaN or infinity"
            yield tag(
                "span.checkpoint" if saved.finite else "span.checkpoint.nonfinite",
                title=f"{local_time(saved.time)}: checkpoint of step {saved.step:,}{flaw}",
                style=f"left:{self._x(saved.time):.2f}%;top:{min(max(y(saved.step), 0), 100):.1f}%",
            )


def _svg(shapes: Content) -> Html:
    return tag("svg", shapes, viewBox="0 0 100 100", preserveAspectRatio="none")


def _row(name: str, label: Content, plot: Content) -> Html:
    return tag(f"div.row.{name}", tag("div.label", label), tag("div.plot", plot))
