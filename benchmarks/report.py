"""Results, printed as they come in and again as one Markdown table."""

import os
import platform
from importlib.metadata import version

import psutil

MISSED = "**missed**"


def describe_machine() -> str:
    return (
        f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, torch {version('torch')}, "
        f"load average {os.getloadavg()[0]:.1f} at the start"
    )


def verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else MISSED}"


def table(columns: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    return "\n".join(map(_line, [columns, ("---",) * len(columns), *rows]))


class Report:
    def __init__(self, *columns: str) -> None:
        self.has_missed = False
        self._columns = columns
        self._rows: list[tuple[str, ...]] = []
        print(describe_machine(), flush=True)

    def verdict(self, target: str, is_met: bool) -> str:
        self.has_missed |= not is_met
        return verdict(target, is_met)

    def add(self, *cells: str) -> None:
        assert len(cells) == len(self._columns)
        self._rows.append(cells)
        print(_line(cells), flush=True)

    def finish(self) -> int:
        """Returns the exit code."""
        print("", table(self._columns, self._rows), sep="\n")
        return int(self.has_missed)


def _line(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(cells)} |"
