"""The recovery benchmark's medians and ranges, as an SVG on a logarithmic scale."""

import math
from collections.abc import Iterator
from html import escape
from statistics import median

from recovery_faults import FAULTS, SYSTEMS
from recovery_tables import Cells, trials_of, values

ORDER = ("trainer", "host", "setup", "coordinator", "frozen", "hang", "slow", "join", "drain")
COLOURS = {"ftd": "#0b62c4", "torchrun": "#b35900", "torchft": "#5c6670"}
TICKS_S = (0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50)
WIDTH, LEFT, RIGHT, TOP, ROW, GAP, BOTTOM = 880, 260, 110, 72, 18, 14, 30
INK, FAINT, GRID = "#1f2328", "#59636e", "#e3e6ea"


def _x(seconds: float) -> float:
    least, most = TICKS_S[0], TICKS_S[-1]
    share = math.log(min(max(seconds, least), most) / least) / math.log(most / least)
    return round(LEFT + share * (WIDTH - LEFT - RIGHT), 1)


def _text(x: float, y: float, words: str, colour: str = INK, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y + 4:g}" fill="{colour}" {style}>{escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, width: int = 1) -> str:
    ends = f'x1="{x1:g}" y1="{y1:g}" x2="{x2:g}" y2="{y2:g}"'
    return f'<line {ends} stroke="{colour}" stroke-width="{width}"/>'


def _row(system: str, trials: list[dict], y: float) -> Iterator[str]:
    colour, seconds = COLOURS[system], values(trials)
    yield _text(LEFT - 10, y, system, colour, 'text-anchor="end"')
    if not seconds:
        limit_s = max(values(trials, "limit_s"))
        yield _text(WIDTH - 16, y, f"none in {limit_s:g} s →", colour, 'text-anchor="end"')
        return
    yield _line(_x(min(seconds)), y, _x(max(seconds)), y, colour, 2)
    yield f'<circle cx="{_x(typical := median(seconds))}" cy="{y}" r="4.5" fill="{colour}"/>'
    label = f"{typical:.2f} s" if typical < 1 else f"{typical:.1f} s"
    if failed := len(trials) - len(seconds):
        label += f" ({failed} of {len(trials)}: none)"
    yield _text(_x(max(seconds)) + 9, y, label, colour)


def draw(cells: Cells) -> str:
    return draw_groups(
        {FAULTS[name].title: {s: trials_of(cells, s, name) for s in SYSTEMS} for name in ORDER}
    )


def draw_groups(groups: dict[str, Cells], setting: str = "") -> str:
    """`groups` has each system's trials, under the title of their fault."""
    rows, y = [], TOP
    for heading, systems in groups.items():
        shown = {system: trials for system, trials in systems.items() if trials}
        if not shown:
            continue
        rows.append(_line(16, y - (ROW + GAP) / 2, WIDTH - 16, y - (ROW + GAP) / 2, GRID))
        rows.append(_text(16, y, heading, INK, 'font-weight="600"'))
        for system, trials in shown.items():
            rows += _row(system, trials, y)
            y += ROW
        y += GAP
    axis_y, grid = y - (ROW + GAP) / 2, []
    for tick in TICKS_S:
        grid.append(_line(_x(tick), TOP - (ROW + GAP) / 2, _x(tick), axis_y, GRID))
        grid.append(_text(_x(tick), axis_y + 12, f"{tick:g} s", FAINT, 'text-anchor="middle"'))
    title = f"Time from a fault to the next finished step{setting}"
    method = "Median and range, on a log scale. Four local hosts on CPUs; ftd on its defaults, "
    method += "the others tuned. A join or drain: the pause."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {axis_y + BOTTOM:g}" '
        f'width="{WIDTH}" role="img" font-family="Helvetica, Arial, sans-serif" font-size="12">',
        f"<title>{title}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(16, 20, title, INK, 'font-size="16" font-weight="600"'),
        _text(16, 40, method, FAINT),
    ]
    return "\n".join([*parts, *grid, *rows, "</svg>\n"])
