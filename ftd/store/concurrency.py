"""Runs async work on many items, a bounded number at a time."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import trio

Item = TypeVar("Item")
Result = TypeVar("Result")


async def for_each(
    items: Iterable[Item], work: Callable[[Item], Awaitable[Result]], *, at_once: int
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
