"""A value that trio tasks can wait on."""

from collections.abc import Callable
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Notifier:
    """Wakes those who wait for a condition, so that they test it again."""

    def __init__(self) -> None:
        self._event = trio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event = trio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        await trio.lowlevel.checkpoint()
        while not condition():
            await self._event.wait()


class Cell(Generic[T]):
    """Holds a value, and wakes waiting tasks and calls `watchers` when it changes."""

    def __init__(self, value: T) -> None:
        self.value = value
        self.watchers: list[Callable[[T], None]] = []
        self._pulse = Notifier()

    def set(self, value: T) -> None:
        if value != self.value:
            self.value = value
            self._pulse.fire()
            for watcher in self.watchers:
                watcher(value)

    async def until(self, condition: Callable[[T], object]) -> T:
        await self._pulse.until(lambda: condition(self.value))
        return self.value
