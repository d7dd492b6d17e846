"""One thing that is wrong, before time has had its say."""

from collections import deque
from typing import Literal

from msgspec import Struct

from ftd.core.health.rules import Severity

# A subject is one of these two, or a GPU's UUID.
HOST = "host"
ALL_GPUS = "gpus"

# An `event` stands until an undrain. A `state` counts while it is seen, and for a cooldown after.
# So does a `passing` one, but only once it has lasted.
Nature = Literal["event", "state", "passing"]


class Finding(Struct, frozen=True):
    check: str
    subject: str
    level: Severity
    nature: Nature
    reason: str
    evidence: str = ""


class Growth:
    """How much a counter has risen lately. What it showed at first counts for nothing."""

    def __init__(self) -> None:
        self._last: int | None = None
        self._rises: deque[tuple[float, int]] = deque(maxlen=4096)
        self._sum = 0

    def within(self, window: float, count: int | None, now: float) -> int:
        rises = self._rises
        while rises and (rises[0][0] <= now - window or len(rises) == rises.maxlen):
            self._sum -= rises.popleft()[1]
        if count is not None:
            if self._last is not None and count > self._last:
                rises.append((now, count - self._last))
                self._sum += count - self._last
            self._last = count
        return self._sum
