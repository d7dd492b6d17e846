"""Bounded fan-out whose failure is one plain exception."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import trio

Item = TypeVar("Item")


async def for_each(
    items: Iterable[Item], work: Callable[[Item], Awaitable[object]], *, at_once: int
) -> None:
    """The first error cancels the rest and is raised bare, so that callers need no `except*`."""
    remaining = iter(items)
    errors: list[Exception] = []

    async def worker() -> None:
        try:
            for item in remaining:
                await work(item)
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


async def together(*jobs: Callable[[], Awaitable[object]]) -> None:
    await for_each(jobs, lambda job: job(), at_once=len(jobs))
