"""What commands print. Users' text is never read as markup, and a pipe gets no colour."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from ftd import text

ALARM, WARNING, HEADING = "bold red", "yellow", "bold"


class Line(NamedTuple):
    text: str
    style: str = ""


def show(lines: Iterable[Line]) -> None:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        for line in lines:
            print(text.one_line(line.text))
        sys.stdout.flush()
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    for line in lines:
        console.print(Text(text.one_line(line.text), line.style))


def say(message: str, style: str = "") -> None:
    show([Line(message, style)])


def warn(message: str) -> None:
    print(f"ftd: {text.one_line(message)}", file=sys.stderr)


def show_json(value: object, indent: int | None = 2) -> None:
    # msgspec turns NaN into null, and json escapes whatever a terminal would act on.
    print(json.dumps(json.loads(msgspec.json.encode(value)), indent=indent), flush=True)


def table(heading: Sequence[str], rows: Iterable[tuple[Sequence[str], str]]) -> Iterator[Line]:
    """Aligns rows of (cells, style). Each stays one line, so that grep finds all of it."""
    from rich.cells import cell_len

    safe = [
        (list(map(text.one_line, cells)), style) for cells, style in [(heading, HEADING), *rows]
    ]
    widths = [max(cell_len(cells[column]) for cells, _ in safe) for column in range(len(heading))]
    for cells, style in safe:
        padded = (c + " " * (width - cell_len(c)) for c, width in zip(cells, widths, strict=True))
        yield Line("  ".join(padded).rstrip(), style)


@contextmanager
def screen() -> Iterator[Callable[[Sequence[Line]], None]]:
    """Yields a function that shows a frame: in place on a terminal, and elsewhere in sequence."""
    if not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        yield lambda lines: show([*lines, Line("")])
        return
    from rich.console import Console, Group
    from rich.live import Live
    from rich.text import Text

    def draw(lines: Sequence[Line]) -> None:
        if len(lines) > (height := live.console.height):
            lines = [*lines[: height - 1], Line(f"... {len(lines) - height + 1} more lines")]
        rows = (Text(text.one_line(words), style, no_wrap=True) for words, style in lines)
        live.update(Group(*rows), refresh=True)

    console = Console(color_system=None if os.environ.get("NO_COLOR") else "auto")
    with Live(console=console, screen=True, auto_refresh=False) as live:
        yield draw


def field(name: str, value: str, style: str = "") -> Line:
    """An indented line of a name and its value, in aligned columns."""
    return Line(f"  {name:<12}{value}", style)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of (bytes done, bytes in all). Only a terminal sees the bar."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(text.one_line(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
