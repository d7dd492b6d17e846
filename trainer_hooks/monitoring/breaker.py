"""Keeps an error in monitoring from ever reaching the training loop."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from ftd.protocol.console import say

P = ParamSpec("P")
T = TypeVar("T")


class CircuitBreaker:
    """Guards functions. The first error in any of them is printed, and turns them all off."""

    def __init__(self, rank: int, loss: str) -> None:
        """`loss` completes the message "rank 3 ...", as in "no longer times its steps"."""
        self.rank, self._loss = rank, loss
        self.tripped = False

    def guard(self, function: Callable[P, T], otherwise: T) -> Callable[P, T]:
        """Wraps `function`, to return `otherwise` if it raises or the breaker has tripped."""

        @wraps(function)
        def guarded(*arguments: P.args, **options: P.kwargs) -> T:
            if not self.tripped:
                try:
                    return function(*arguments, **options)
                except Exception as error:
                    self._trip(error)
            return otherwise

        return guarded

    def _trip(self, error: Exception) -> None:
        if not self.tripped:
            self.tripped = True
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            say(f"rank {self.rank} {self._loss} ({reason})")
