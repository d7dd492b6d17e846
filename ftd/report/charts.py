"""The rows that share the time axis. Shapes are SVG that stretches; text is HTML that does not."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ftd.core.incidents import describe
from ftd.core.membership.selection import natural_key
from ftd.report.axes import TimeAxis, ValueAxis, round_ticks
from ftd.report.incidents import CATEGORIES, ReportItem, category
from ftd.report.markup import Content, Html, tag
from ftd.report.timeline import Point, Span, Timeline
from ftd.report.wording import count_of, elapsed, local_time

LANES_SHOWN = 16
NUMBERED_UP_TO = 30
MARKS_ACROSS = 150  # in one row; where marks would hide each other, the most serious stays

Mark = tuple[ReportItem, str, str]  # with its category and its words


class Charts:
    """Draws each row of the page's timeline."""

    def __init__(self, timeline: Timeline, spans: list[Span], items: list[ReportItem]) -> None:
        self._timeline, self._spans, self._items = timeline, spans, items
        self._x = TimeAxis(timeline.start, timeline.end, spans)
        self._pauses = [span for span in spans if span.activity == "off"]
        self.categories = {category(cause.kind) for item in items for cause in item.causes}
        self._is_sparse = len(items) <= NUMBERED_UP_TO

    def incidents(self) -> Html | None:
        marks = [(item, category(item.kind), item.words) for item in self._items]
        name = "pins" if self._is_sparse else "pins.dense"
        return _row(name, "Incidents", self._marks(marks, self._is_sparse)) if marks else None

    def progress(self) -> Html:
        """Draws the step over time, with lost steps and checkpoints."""
        kept: list[list[Point]] = []
        lost: list[list[Point]] = []
        outline: list[Point] = []
        for generation in self._timeline.generations:
            start = Point(generation.start, generation.start_step)
            progress = generation.progress() or [start]
            turn, end = generation.first_lost(progress), Point(generation.end, progress[-1].step)
            before = [start, *(point for point in progress if point < turn), turn]
            after = [turn, *(point for point in progress if point > turn), end]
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
        for each in self._timeline.generations:
            if each.start > points[-1].time:
                points += [Point(points[-1].time, 0), Point(each.start, 0)]
            points += [Point(each.start, each.world_size), Point(each.end, each.world_size)]
        y = ValueAxis([0, max(each.world_size for each in self._timeline.generations) or 1])
        area = [*points, Point(points[-1].time, 0)]
        shapes = [self._path("area", [area], y), self._path("line", [points], y)]
        return self._chart("ranks", "Ranks", y, shapes)

    def activity(self) -> Html:
        labels = [
            tag(
                "span.pause",
                title=f"{elapsed(pause.end - pause.start)} between runs",
                style=f"left:{self._x(pause.start):.2f}%;right:{100 - self._x(pause.end):.2f}%",
            )
            for pause in self._pauses[:NUMBERED_UP_TO]
        ]
        return _row("activity", "Activity", [_svg(self._bars(self._spans)), labels])

    def clock(self) -> Html:
        ticks = (tag("span", label, style=f"left:{x:.2f}%") for x, label in self._x.ticks())
        return _row("clock", "", ticks)

    def lanes(self) -> Iterator[Html]:
        """Draws a row for each host. Of many, those with the fewest incidents are folded away."""
        marks: dict[str, list[Mark]] = defaultdict(list)
        for item in self._items:
            for cause in item.causes:
                if cause.host and cause.kind != "collective":  # which blames nobody
                    marks[cause.host].append((item, category(cause.kind), describe([cause])))
        names = sorted(self._timeline.lanes.keys() | marks.keys(), key=natural_key)
        troubles = {name: sum(mark[1] != "planned" for mark in marks[name]) for name in names}

        def lane(name: str) -> Html:
            count = tag("i", str(troubles[name])) if troubles[name] > 1 else None
            bars = _svg(self._bars(self._timeline.lanes.get(name, ())))
            label = [tag("span", name, title=name), count]
            return _row("lane", label, [bars, self._marks(marks[name])])

        if len(names) <= LANES_SHOWN:
            yield from map(lane, names)
            return
        worst = sorted(names, key=lambda name: (-troubles[name], -len(marks[name])))[:LANES_SHOWN]
        yield from map(lane, worst)
        others = [name for name in names if name not in worst]
        note = tag("small", "those above had the most incidents") if marks[worst[0]] else None
        title = tag("summary", f"{count_of(len(others), 'more host')} ", note)
        yield tag("details.more", title, tag("div.others", map(lane, others)))

    def _chart(
        self, name: str, title: str, y: ValueAxis, shapes: list[Html], above: Content = None
    ) -> Html:
        grid = "".join(f"M0 {y(tick):.1f}H100" for tick in y.ticks)
        guides = "".join(f"M{self._x(e.time):.2f} 0V100" for e in self._items if self._is_sparse)
        backdrop = [self._bars(self._pauses), tag("path.grid", d=grid), tag("path.guide", d=guides)]
        labels = [tag("span.value", f"{tick:,}", style=f"top:{y(tick):.1f}%") for tick in y.ticks]
        return _row(f"chart.{name}", title, [_svg([backdrop, shapes]), labels, above])

    def _path(self, name: str, lines: Iterable[Sequence[Point]], y: ValueAxis) -> Html:
        def trace(line: Sequence[Point]) -> str:
            places = (f"{self._x(point.time):.2f} {y(point.step):.1f}" for point in line)
            return "M" + "L".join(place for place, _ in groupby(places))

        return tag(f"path.{name}", d="".join(map(trace, lines)))

    def _bars(self, spans: Iterable[Span]) -> Iterator[Html]:
        """Draws spans to scale: with a least width, many short faults would paint a job red."""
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
            item, its_category, words = min(crowd, key=lambda mark: list(CATEGORIES).index(mark[1]))
            more = f" (and {len(crowd) - 1} more nearby)" if len(crowd) > 1 else ""
            yield tag(
                f"a.mark.{its_category}",
                str(item.number) if numbered else None,
                href=f"#{item.anchor}",
                title=f"{item.number}. {local_time(item.time)}: {words}{more}",
                style=f"left:{self._x(item.time):.2f}%",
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
