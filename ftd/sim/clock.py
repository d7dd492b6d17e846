"""Virtual time, and processes that can be frozen or killed in it."""

import types
from collections.abc import Callable, Coroutine, Generator
from heapq import heappop, heappush
from typing import Any, TypeVar

T = TypeVar("T")
Action = Callable[..., object]
NEVER = float("inf")


class Clock:
    """A queue of events in virtual time.

    Events of one instant run in the order in which they were scheduled, so a run depends on nothing
    but its seed.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.events = 0
        self._queue: list[tuple[float, int, Process | None, Action, tuple[Any, ...]]] = []

    def at(
        self, when: float, process: "Process | None", action: Action, args: tuple[Any, ...] = ()
    ) -> None:
        """Schedules an action. One that belongs to a process is frozen and killed with it."""
        self.events += 1
        heappush(self._queue, (when, self.events, process, action, args))

    def later(self, delay: float, action: Action, *args: object) -> None:
        self.at(self.now + delay, None, action, args)

    def run(self, seconds: float) -> None:
        self.reaches(None, seconds)

    def reaches(self, condition: Callable[[], object] | None, within: float) -> bool:
        """Runs for at most `within` seconds, and returns whether the condition came to hold.

        The condition is tested after every event.
        """
        end, queue = self.now + within, self._queue
        while condition is None or not condition():
            if not queue or queue[0][0] > end:
                self.now = end
                return False
            self.now, _, process, action, args = heappop(queue)
            if process is not None and process.frozen:
                process.backlog.append((action, args))
            elif process is None or process.alive:
                action(*args)
        return True


class Process:
    """All that runs on one machine. What comes due while it is frozen happens when it thaws."""

    def __init__(self, clock: Clock, name: str) -> None:
        self.clock, self.name = clock, name
        self.alive, self.frozen = True, False
        self.troubled_at = -NEVER  # when a fault last kept it from doing its part
        self.backlog: list[tuple[Action, tuple[Any, ...]]] = []

    def later(self, delay: float, action: Action, *args: object) -> None:
        self.clock.at(self.clock.now + delay, self, action, args)

    def kill(self) -> None:
        self.alive = self.frozen = False
        self.backlog.clear()

    def freeze(self) -> None:
        self.frozen = self.alive

    def thaw(self) -> None:
        self.frozen, backlog, self.backlog = False, self.backlog, []
        self.trouble()
        for action, args in backlog:
            self.later(0, action, *args)

    def pause(self, seconds: float) -> None:
        self.freeze()
        self.clock.later(seconds, self.thaw)

    def trouble(self, lasting: float = 0) -> None:
        """Notes that a fault is hindering it, so that evicting it breaks no invariant."""
        self.troubled_at = max(self.troubled_at, self.clock.now + lasting)

    def spawn(self, task: Coroutine[float, None, T], done: Callable[[T], object]) -> None:
        """Runs a coroutine that awaits nothing but `sleep`."""
        try:
            delay = task.send(None)
        except StopIteration as stop:
            done(stop.value)
        else:
            self.later(delay, self.spawn, task, done)


class Timer:
    """Calls `action` in a process once, at the earliest time that was asked for."""

    def __init__(self, process: Process, action: Action) -> None:
        self._process, self._action, self._due = process, action, NEVER

    def ring_by(self, when: float) -> None:
        if when < self._due:
            self._due = when
            self._process.clock.at(when, self._process, self._ring, (when,))

    def _ring(self, when: float) -> None:
        if when == self._due:  # or else an earlier time has replaced this one
            self._due = NEVER
            self._action()


@types.coroutine
def sleep(seconds: float) -> Generator[float, None, None]:
    yield seconds
