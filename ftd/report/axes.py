"""Maps times and numbers to positions in a chart, and chooses the ticks."""

import math
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from ftd.report.timeline import Span
from ftd.report.wording import DAY, HOUR, MINUTE

MOST_TICKS = 8
# The most of the axis that one pause between runs takes, and that all of them do.
PAUSE_SHARE, PAUSES_SHARE = 0.03, 0.15
_TICK_GAP = 7  # percent
_INTERVALS = (
    *(1, 2, 5, 10, 15, 30),
    *(MINUTE * n for n in (1, 2, 5, 10, 15, 30)),
    *(HOUR * n for n in (1, 2, 3, 6, 12)),
    *(DAY * n for n in (1, 2, 4, 7, 14, 30, 90, 365)),
)


class TimeAxis:
    """Maps a time to a percentage. Pauses are shortened, so that they do not squeeze the runs."""

    def __init__(self, start: float, end: float, spans: Sequence[Span]) -> None:
        self._end = max(end, start + 1)
        pauses = [span for span in spans if span.activity == "off"]
        self._active_s = max(self._end - start - sum(p.end - p.start for p in pauses), 1)
        longest = self._active_s * min(PAUSE_SHARE, PAUSES_SHARE / max(len(pauses), 1))
        self._times, self._places = [start], [0.0]
        for pause in pauses:
            self._extend(pause.start, pause.start - self._times[-1])
            self._extend(pause.end, min(pause.end - pause.start, longest))
        self._extend(self._end, self._end - self._times[-1])

    def _extend(self, until: float, length: float) -> None:
        self._times.append(until)
        self._places.append(self._places[-1] + length)

    def __call__(self, moment: float) -> float:
        index = min(max(bisect_right(self._times, moment), 1), len(self._times) - 1)
        start, end = self._times[index - 1 : index + 1]
        left, right = self._places[index - 1 : index + 1]
        share = min(max((moment - start) / (end - start), 0), 1) if end > start else 1
        return 100 * (left + share * (right - left)) / self._places[-1]

    def ticks(self) -> Iterator[tuple[float, str]]:
        rough = self._active_s / MOST_TICKS
        interval = next((interval for interval in _INTERVALS if interval >= rough), rough)
        form = "%H:%M:%S" if interval < MINUTE else "%H:%M"
        if interval >= DAY:
            form = "%b %d"
        elif self._end - self._times[0] > DAY:
            form = f"%b %d {form}"
        last = -math.inf
        for start, end in zip(self._times[::2], self._times[1::2], strict=True):
            moment = start + -(start + time.localtime(start).tm_gmtoff) % interval
            while moment <= end:
                label = time.strftime(form, time.localtime(round(moment)))
                if (x := self(moment)) - last >= max(_TICK_GAP, len(label) * 0.8):
                    last = x
                    yield x, label
                moment += interval


class ValueAxis:
    """Maps a number to a percentage from the top, between the first and the last tick."""

    def __init__(self, ticks: Sequence[int]) -> None:
        self.ticks = ticks

    def __call__(self, value: float) -> float:
        return 100 * (self.ticks[-1] - value) / (self.ticks[-1] - self.ticks[0])


def round_ticks(least: float, most: float) -> list[int]:
    rough = max((most - least) / 5, 1)
    power = 10 ** math.floor(math.log10(rough))
    stride = next(n * power for n in (1, 2, 4, 5, 10) if n * power >= rough)
    first = math.floor(least / stride)
    return [n * stride for n in range(first, max(math.ceil(most / stride), first + 1) + 1)]
