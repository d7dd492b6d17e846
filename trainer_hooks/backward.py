"""Hooks before and after each backward pass. torch has none, so `backward` is wrapped."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainer_hooks.internals import uncompiled

Hook = Callable[[], None]
_hooks: list[tuple[Hook, Hook]] = []


@contextmanager
def around_backward(before: Hook, after: Hook) -> Iterator[None]:
    """Calls `before` and `after` around each backward pass, while the block lasts.

    They also run for a pass inside another, as under reentrant checkpointing.
    """
    original = torch.autograd.backward
    if not _hooks:  # all share one wrapper, as each costs every step
        torch.autograd.backward = _wrapped(original)
    _hooks.append((before, after))
    try:
        yield
    finally:
        _hooks.remove((before, after))
        torch.autograd.backward = original


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    begin, end = uncompiled(_begin), uncompiled(_end)

    @functools.wraps(function)
    def backward(*arguments: Any, **options: Any) -> Any:
        begin()
        try:
            return function(*arguments, **options)
        finally:
            end()

    return uncompiled(backward, recursive=False)


def _begin() -> None:
    for before, _ in _hooks:
        before()


def _end() -> None:
    for _, after in reversed(_hooks):
        after()
