"""Sends the launcher's facts to its daemon, with the files of one snapshot in one message.

Each rank seals its own file, and waking the daemon for each would be much of what the daemon costs.
"""

import math
from collections.abc import Callable

import trio
from msgspec.structs import replace

from ftd.protocol.job.facts import HostFacts
from ftd.tasks import Cell

# Of the time between snapshots, so that frequent ones are not held up.
DELAY_SHARE = 0.1
LONGEST_DELAY_S = 0.1


class FactsFeed:
    """Delays a change briefly if it only adds to a routine snapshot. Sends any other at once."""

    def __init__(self, tell: Callable[[HostFacts], None]) -> None:
        self._tell = tell
        self._told = HostFacts()
        self._held: Cell[HostFacts | None] = Cell(None)
        self._newest_step, self._newest_at, self._delay = -1, -math.inf, 0.0

    def changed(self, facts: HostFacts) -> None:
        newest = max((holding.snapshot for holding in facts.holdings), default=None)
        if newest is not None and newest.step != self._newest_step:
            now = trio.current_time()
            self._delay = min(DELAY_SHARE * (now - self._newest_at), LONGEST_DELAY_S)
            self._newest_step, self._newest_at = newest.step, now
        is_routine = (
            newest is not None
            and not newest.final  # a flush or a rescue waits for it
            and (facts.trainers, facts.failure) == ("running", None)
            and replace(facts, holdings=self._told.holdings) == self._told
        )
        if is_routine:
            self._held.set(facts)
        else:
            self._send(facts)

    async def run(self) -> None:
        while True:
            await self._held.until(lambda facts: facts is not None)
            await trio.sleep(self._delay)
            if self._held.value is not None:
                self._send(self._held.value)

    def _send(self, facts: HostFacts) -> None:
        self._told = facts
        self._held.set(None)
        self._tell(facts)
