"""Wakes a job's state machine when `ftd.core.job.turns` says that its next turn is due."""

from collections.abc import Hashable
from contextlib import AbstractContextManager

import trio

from ftd.core.job.job import Job
from ftd.core.job.turns import Turns


class TurnTimer:
    """Keeps a cancel scope's deadline at the time that `Turns` gives."""

    def __init__(self, job: Job) -> None:
        self._turns = Turns(job, trio.current_time())
        self._rest = trio.CancelScope()

    def begin_turn(self) -> float:
        self._rest = trio.CancelScope()
        self._turns.begin(now := trio.current_time())
        return now

    def rest(self) -> AbstractContextManager[object]:
        """Ends the turn, and returns a scope that is cancelled when the next is due."""
        self._turns.end(trio.current_time())
        self._follow()
        return self._rest

    def heard(self, source: Hashable, message: object, now: float) -> None:
        self._turns.heard(source, message, now)
        self._follow()

    def _follow(self) -> None:
        if self._turns.due < self._rest.deadline:
            self._rest.deadline = self._turns.due
