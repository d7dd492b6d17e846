"""Small tools for trio tasks: waiting for a condition, and running several at once."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import trio

T = TypeVar("T")
Result = TypeVar("Result")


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
        self._changed = Notifier()

    def set(self, value: T) -> None:
        if value != self.value:
            self.value = value
            self._changed.fire()
            for watcher in self.watchers:
                watcher(value)

    async def until(self, condition: Callable[[T], object]) -> T:
        await self._changed.until(lambda: condition(self.value))
        return self.value


@asynccontextmanager
async def alongside(*tasks: Callable[[], Awaitable[object]]) -> AsyncIterator[trio.Nursery]:
    """Runs `tasks`, and any started in the nursery that it yields, until the block ends."""
    async with trio.open_nursery() as nursery:
        for task in tasks:
            nursery.start_soon(task)
        yield nursery
        nursery.cancel_scope.cancel()


async def for_each(
    items: Iterable[T], work: Callable[[T], Awaitable[Result]], *, at_once: int
) -> list[Result]:
    """Returns the result of `work` for each item, in order.

    The first error cancels the rest and is raised bare, so that callers need no `except*`.
    """
    remaining = enumerate(items)
    results: dict[int, Result] = {}
    errors: list[Exception] = []

    async def worker() -> None:
        try:
            for index, item in remaining:
                results[index] = await work(item)
        except Exception as error:
            errors.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for _ in range(at_once):
            nursery.start_soon(worker)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # a cycle through the traceback would keep buffers mapped
    return [results[index] for index in range(len(results))]
