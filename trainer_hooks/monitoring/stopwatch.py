"""Splits each step into this rank's own time, by part, and its waiting in collectives.

On CUDA the marks are events on the training stream, read once they have passed, so nothing
synchronises. `CollectiveTimer` has the hooks that place the marks.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch

from ftd.protocol.job.progress import WINDOW_S, WINDOW_STEPS, Timing
from trainer_hooks.monitoring.breaker import CircuitBreaker

INPUT, FORWARD, BACKWARD, OTHER, WAITING, EXCUSED = range(6)
KEPT_SHARE = 0.8  # of a window's steps: the longest are dropped, as one-off pauses
MAX_WINDOW_STEPS = 4096
MAX_MARKS = 16384
MAX_PENDING = 8
_ITEMS_WEIGHED = 16


class _HostClock:
    """Marks are readings of the CPU's clock."""

    mark = staticmethod(time.perf_counter)

    def begin(self) -> None:
        pass

    def spans(self, marks: list[Any]) -> list[float] | None:
        return [later - earlier for earlier, later in pairwise(marks)]


class _DeviceClock:
    """Marks are CUDA events, which are reused."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._idle: list[torch.cuda.Event] = []

    def begin(self) -> None:
        self._stream = torch.cuda.current_stream(self._device)

    def mark(self) -> torch.cuda.Event | None:
        if torch.cuda.is_current_stream_capturing():
            return None
        event = self._idle.pop() if self._idle else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def spans(self, marks: list[Any]) -> list[float] | None:
        """Returns the seconds between marks, or None until the device has passed the last."""
        if not marks[-1].query():
            return None
        self._idle += marks
        return [earlier.elapsed_time(later) / 1000 for earlier, later in pairwise(marks)]


class Stopwatch:
    """Times the parts of each step, and sums them up over windows of steps.

    None of its methods raises: an error trips its `breaker`, and no timing follows.
    """

    def __init__(self, rank: int, device: int | None) -> None:
        self.part = OTHER
        self._rank = rank
        self._clock = _HostClock() if device is None else _DeviceClock(device)
        self._marks: list[Any] = []  # empty between steps
        self._parts: list[int] = []
        self._load = 0
        self._pending: deque[tuple[list[Any], list[int], int]] = deque(maxlen=MAX_PENDING)
        self._window: list[list[float]] = []  # each step's seconds by part, and its load last
        self._window_began = time.monotonic()
        self._serial = 0
        self.breaker = CircuitBreaker(
            rank, "no longer times its steps, so stragglers may go unnoticed"
        )
        self.begin = self.breaker.guard(self._begin, None)
        self.end = self.breaker.guard(self._end, None)
        self._mark = self.breaker.guard(self._clock.mark, None)
        self._weigh = self.breaker.guard(_elements, 0)

    def move(self, rank: int) -> None:
        """Takes the rank that the process has after a recovery in place.

        The steps so far, which were of another size or were spoilt, go into no timing.
        """
        self._rank, self._marks, self._serial = rank, [], 0
        self._pending.clear()
        self._window, self._window_began = [], time.monotonic()

    def _begin(self, part: int) -> None:
        self._clock.begin()
        self._marks, self._parts, self._load, self.part = [self._clock.mark()], [part], 0, part

    def switch(self, part: int) -> int:
        """Starts `part` unless the present one is excused, and returns the present one."""
        before = self.part
        if before != EXCUSED:
            self.resume(part)
        return before

    def resume(self, part: int) -> None:
        """Starts `part`, even in an excused one."""
        wanted = part != self.part and 0 < len(self._marks) < MAX_MARKS
        if wanted and (mark := self._mark()) is not None:
            self._marks.append(mark)
            self._parts.append(part)
        self.part = part

    def timed(self, batches: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, float]]:
        """Yields `batches`, timing their loading as input and the loop's body as forward."""
        self.switch(INPUT)
        for pair in batches:
            self._load += self._weigh(pair[0], depth=3)
            self.switch(FORWARD)
            yield pair
            self.switch(INPUT)
        self.switch(OTHER)

    def _end(self) -> Timing | None:
        """Ends a step. Returns a timing if that fills a window."""
        if self._marks:
            self._pending.append(([*self._marks, self._clock.mark()], self._parts, self._load))
            self._marks = []
        while self._pending and (spans := self._clock.spans(self._pending[0][0])) is not None:
            _, parts, load = self._pending.popleft()
            step = [0.0] * (EXCUSED + 1)
            for part, span in zip(parts, spans, strict=True):
                step[part] += span
            step[-1] = load  # in place of the excused time, which is dropped
            if len(self._window) < MAX_WINDOW_STEPS:
                self._window.append(step)
        if len(self._window) < WINDOW_STEPS or time.monotonic() - self._window_began < WINDOW_S:
            return None
        self._serial += 1
        timing = summarise(self._serial, self._rank, self._window)
        self._window, self._window_began = [], time.monotonic()
        return timing


def summarise(serial: int, rank: int, steps: list[list[float]]) -> Timing:
    """Returns the mean of each part over a window's steps, leaving out the longest steps."""
    kept = sorted(steps, key=lambda step: sum(step[:WAITING]))[: int(KEPT_SHARE * len(steps))]
    *own, waiting, load = (sum(column) / len(kept) for column in zip(*kept, strict=True))
    return Timing(serial, rank, sum(own) + waiting, *own, load)  # type: ignore[call-arg]


def _elements(batch: Any, depth: int) -> int:
    """A measure of a batch's work, so that longer sequences are not taken for a slower host."""
    if isinstance(batch, torch.Tensor):
        return batch.numel()
    if not depth or not isinstance(batch, list | tuple | Mapping):
        return len(batch) if isinstance(batch, str | bytes) else 1
    items = list(batch.values()) if isinstance(batch, Mapping) else batch
    weighed = items[:_ITEMS_WEIGHED]
    return sum(_elements(item, depth - 1) for item in weighed) * len(items) // max(len(weighed), 1)
