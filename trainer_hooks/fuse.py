"""Keeps what only watches the training from ever raising into it."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from ftd.protocol.console import say

P = ParamSpec("P")
T = TypeVar("T")


class Fuse:
    """The first error in any function that it guards turns them all off, and is said."""

    def __init__(self, rank: int, loss: str) -> None:
        """`loss` says what the rank then does, such as "no longer times its steps"."""
        self.rank, self._loss = rank, loss
        self.blown = False

    def guard(self, function: Callable[P, T], otherwise: T) -> Callable[P, T]:
        @wraps(function)
        def guarded(*arguments: P.args, **options: P.kwargs) -> T:
            if not self.blown:
                try:
                    return function(*arguments, **options)
                except Exception as error:
                    self._blow(error)
            return otherwise

        return guarded

    def _blow(self, error: Exception) -> None:
        if not self.blown:
            self.blown = True
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            say(f"rank {self.rank} {self._loss} ({reason})")
