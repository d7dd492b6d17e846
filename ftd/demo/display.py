"""The demo's progress: redrawn in place on a terminal, and plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from ftd.demo.journal import Step

REDRAW_S = 0.15
PLAIN_LINE_S = 3.0
LOSS_WINDOW = 12  # divisible by every world size, so that it covers whole steps
HOST_STYLES = {"warming up": "yellow", "killed": "red", "draining": "yellow", "drained": "blue"}


class Display:
    """Prints timed lines, with a live summary below them if there is a terminal."""

    def __init__(self, console: Console, live: Live | None) -> None:
        self._console, self._live = console, live
        self._spinner = Spinner("dots")
        self._began = self._shown_at = time.monotonic()

    def say(self, line: str, style: str = "") -> None:
        clock = (f"{time.monotonic() - self._began:5.1f} s  ", "dim")
        self._console.print(Text.assemble(clock, (line, style)), soft_wrap=True)

    def quote(self, output: str) -> None:
        self._console.print(Text(f"\n{output.rstrip()}\n"), soft_wrap=True)

    def progress(self, awaited: str, hosts: Mapping[str, str], steps: list[Step]) -> None:
        """Shows what is awaited and what each host is doing. It limits its own rate."""
        if time.monotonic() - self._shown_at < (REDRAW_S if self._live else PLAIN_LINE_S):
            return
        self._shown_at = time.monotonic()
        summary = f"waiting for {awaited}"
        if steps:
            loss = fmean(step.loss for step in steps[-LOSS_WINDOW:])
            summary = f"step {steps[-1].number}, loss {loss:.3f}; {summary}"
        if self._live is None:
            self.say(f"  {summary}")
            return
        self._spinner.update(text=Text(summary))
        rows = [
            Text.assemble(f"  {name}  ", (doing, HOST_STYLES.get(doing, "green")))
            for name, doing in hosts.items()
        ]
        self._live.update(Group(Text(), *rows, self._spinner), refresh=True)


@contextmanager
def open_display() -> Iterator[Display]:
    colours = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    console = Console(
        highlight=False,
        force_terminal=sys.stdout.isatty(),
        color_system="auto" if colours else None,
    )
    if not console.is_interactive:
        yield Display(console, None)
        return
    # No refreshing thread, because hosts are started with a preexec_fn.
    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield Display(console, live)
