"""Keeps what a failed collective has left behind away from the optimizer and from the script.

Within a forward or backward pass, a failed collective hands out stand-ins, so that DDP and FSDP
finish what they began. The step is left at the first safe point after that. Before any update
comes the commit barrier: if one rank has passed it, all ranks have the whole gradient.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trainer_hooks.backward import around_backward
from trainer_hooks.in_place.world import Interrupted, OnFailure, World
from trainer_hooks.internals import in_backward


class Attempts(ExitStack):
    """Runs the `attempt()` blocks of each step, until it is closed.

    Make it before anything else hooks the backward pass, as its hook raises and so must run last.
    """

    def __init__(self, world: World, pass_barrier: Callable[[], bool]) -> None:
        """`pass_barrier` returns whether this rank is to apply its whole gradient."""
        super().__init__()
        self.is_spoilt = False  # the step is to be undone, and run again
        self._world, self._pass_barrier = world, pass_barrier
        self._is_open = self._is_uncommitted = False
        self._handling: BaseException | None = None
        self.enter_context(around_backward(self._backward_begins, self._backward_ends))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        if self._is_open:
            yield
            return
        self._is_open, self._world.on_failure = True, OnFailure.LEAVE
        try:
            yield
            self.commit()
        except Interrupted:
            self.is_spoilt = True
        finally:
            self._is_open = self._is_uncommitted = False
            self._world.on_failure = OnFailure.VOID if self.is_spoilt else OnFailure.RAISE

    def guarded(self, batches: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, float]]:
        """Yields `batches` for as long as no collective has failed, and then commits."""
        for pair in batches:
            self._leave_if(self._world.failure)
            yield pair
        self.commit()

    def commit(self) -> None:
        """Passes the barrier, if there has been a backward pass since the last one."""
        self._leave_if(self._is_open and not self._world.confirm())
        if self._is_uncommitted and not in_backward():
            # No rank can have passed a barrier that this one has not entered.
            self._leave_if(self._world.failure)
            self._is_uncommitted = False
            self._leave_if(not self._pass_barrier())

    def forget(self) -> None:
        """Makes failed collectives raise again, once a spoilt step has been dealt with."""
        self.is_spoilt, self._world.on_failure = False, OnFailure.RAISE

    def _leave_if(self, reason: object) -> None:
        if reason and self._is_open:
            raise Interrupted

    def _backward_begins(self) -> None:
        self._is_uncommitted |= self._is_open
        self._handling = sys.exception()

    def _backward_ends(self) -> None:
        # An error of the pass itself has left DDP halfway, and must not be hidden.
        if not in_backward() and sys.exception() is self._handling:
            self._leave_if(self._world.failure)
