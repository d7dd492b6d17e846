"""Which hosts are persistently slower than the others, and whether the job gains without them.

Every rank's step takes equally long, so hosts are compared by their own time: the step less
the waiting in collectives. A round is one new timing from every host.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from statistics import median, median_low
from typing import NamedTuple

from ftd.protocol.job.progress import WINDOW_S, WINDOW_STEPS, Timing

SUSPECT = math.log(1.1)
SLOW = math.log(1.18)
GROSS = math.log(2)
NEGLIGIBLE_SHARE = 0.08  # of a step: an excess below this drags nobody
ROUNDS_KEPT = 32
ROUNDS_TO_NAME = 4
ROUNDS_TO_EJECT = 5
GROSS_PATIENCE_S = 8.0
PATIENCE_S = 30.0
CORROBORATED_PATIENCE_S = 15.0
WORTHWHILE = 0.9  # an ejection must cut the step to this share or less
_PARTS = ("input", "forward", "backward", "other")


class Straggler(NamedTuple):
    """A host that is slower than the others, with the figures that show it."""

    host: str
    ratio: float
    at_least: float  # the ratio that three rounds in four exceeded
    rounds: int
    seconds: float
    timing: Timing
    typical: Timing
    from_the_start: bool  # of the generation

    @property
    def part(self) -> str:
        return max(_PARTS, key=lambda p: _part(self.timing, p) - _part(self.typical, p))

    def summary(self) -> str:
        where = "outside input, forward and backward" if self.part == "other" else f"in {self.part}"
        return f"it takes {self.ratio:.1f}x as long as the others, mostly {where}"

    def evidence(self) -> list[str]:
        lines = [f"slow in {self.rounds} rounds of timing over {self.seconds:.0f} s"]
        for who, timing in ((f"rank {self.timing.rank}", self.timing), ("typical", self.typical)):
            parts = ", ".join(f"{part} {1000 * _part(timing, part):.1f}" for part in _PARTS)
            waiting = 1000 * max(timing.step_s - timing.own_s, 0)
            lines.append(f"{who}, in ms: {parts}, waiting {waiting:.1f}")
        return lines

    def is_persistent(self, corroborated: bool, cost_s: float = 0) -> bool:
        """Whether it has been slow for long enough to be ejected.

        Slowness may pass by itself, so it must first have cost as much as ejecting it, `cost_s`.
        `corroborated` is whether its GPUs show a cause.
        """
        patience = CORROBORATED_PATIENCE_S if corroborated else PATIENCE_S
        if math.log(self.at_least) >= GROSS:
            patience = GROSS_PATIENCE_S
        lasted = self.rounds >= ROUNDS_TO_EJECT and self.seconds >= patience
        lost_s = self.seconds * (1 - 1 / self.ratio)
        return lasted and lost_s >= cost_s and math.log(self.at_least) >= SLOW


class _Streak:
    """A host's rounds since it became suspect."""

    def __init__(self, from_the_start: bool) -> None:
        self.from_the_start = from_the_start
        self.seconds = 0.0
        self.excesses: deque[float] = deque(maxlen=ROUNDS_KEPT)  # logarithms of ratios
        self.rounds = self.misses = 0


class Stragglers:
    """Compares the hosts round by round, for one generation."""

    def __init__(self, now: float) -> None:
        self.named: list[Straggler] = []  # the slowest first
        self.slowest: tuple[str, int, float] | None = None
        self._timings: Mapping[str, Timing] = {}
        self._noises: deque[float] = deque(maxlen=8)
        self._streaks: dict[str, _Streak] = {}
        self._rounds, self._round_at = 0, now

    def update(self, timings: Mapping[str, Timing], now: float) -> None:
        """Takes a round, once every host has a new timing."""
        known = self._timings
        if len(timings) < 2 or any(
            h in known and known[h].serial == timings[h].serial for h in timings
        ):
            return
        by_speed = sorted(timings, key=lambda host: timings[host].own_s)
        ratios, named = {}, []
        typicals = {}
        middle = (len(by_speed) - 2) // 2
        for place, host in enumerate(by_speed):
            # The median of the others, so that it also holds for two hosts.
            typicals[host] = timings[by_speed[middle + (place <= middle)]]
            ratios[host] = _log_ratio(timings[host], typicals[host])
        self._measure_noise(timings)
        self._rounds += 1
        # An evaluation or a snapshot between two timings is no time spent being slow.
        longest_s = 2 * max(WINDOW_S, WINDOW_STEPS * timings[by_speed[-1]].step_s)
        round_s = min(now - self._round_at, longest_s)
        for host, ratio in ratios.items():
            timing, typical = timings[host], typicals[host]
            matters = timing.own_s - typical.own_s > NEGLIGIBLE_SHARE * timing.step_s
            streak = self._extend(host, ratio if matters else min(ratio, 0), round_s)
            if streak and (straggler := self._judge(host, streak, timing, typical)):
                named.append(straggler)
        self.named = sorted(named, key=lambda straggler: -straggler.ratio)
        host = max(ratios, key=ratios.__getitem__)
        self.slowest = host, timings[host].rank, round(math.exp(ratios[host]), 2)
        self._timings, self._round_at = timings, now

    def _measure_noise(self, timings: Mapping[str, Timing]) -> None:
        """Estimates noise from each host's change since the last round, less the common change."""
        known = self._timings
        changes = [_log(t.own_s) - _log(known[h].own_s) for h, t in timings.items() if h in known]
        if changes:
            common = median(changes)
            self._noises.append(1.05 * median(abs(change - common) for change in changes))

    def _extend(self, host: str, ratio: float, round_s: float) -> _Streak | None:
        """Adds the round to the host's streak. Two normal rounds in a row end it."""
        streak = self._streaks.get(host)
        if streak is None:
            if ratio <= SUSPECT:
                return None
            streak = self._streaks[host] = _Streak(self._rounds <= ROUNDS_TO_NAME)
        streak.misses = streak.misses + 1 if ratio <= SUSPECT else 0
        if streak.misses == 2:
            del self._streaks[host]
            return None
        streak.excesses.append(ratio)
        streak.seconds += round_s
        streak.rounds += not streak.misses
        return streak

    def _judge(
        self, host: str, streak: _Streak, timing: Timing, typical: Timing
    ) -> Straggler | None:
        """Names the host a straggler if its median excess stands out from the noise."""
        if streak.rounds < ROUNDS_TO_NAME:
            return None
        excesses = sorted(streak.excesses)
        middle = median(excesses)
        doubt = 3 * median_low(self._noises) / math.sqrt(len(excesses))
        if middle < SLOW or middle - doubt < SUSPECT / 2:
            return None
        # A host that has just recovered is not ejected for its past.
        at_least = min(excesses[len(excesses) // 4], streak.excesses[-1])
        return Straggler(
            host,
            math.exp(middle),
            math.exp(at_least),
            streak.rounds,
            streak.seconds,
            timing,
            typical,
            streak.from_the_start,
        )

    def worth_ejecting(
        self, able: Sequence[Straggler], ranks: int, ranks_without: Callable[[list[str]], int]
    ) -> list[Straggler]:
        """Returns the fewest of the slowest hosts whose ejection would shorten the step, or none.

        The others have to share their work, unless spares take their places.
        """
        for count in range(1, len(able) + 1):
            chosen = list(able[:count])
            hosts = [straggler.host for straggler in chosen]
            if not (remaining := ranks_without(hosts)):
                break
            worst = chosen[0]
            next_ratio = max([1, *(s.ratio for s in self.named if s.host not in hosts)])
            fixed_s = max(worst.timing.step_s - worst.timing.own_s, 0)
            now_s = fixed_s + worst.typical.own_s * worst.at_least
            then_s = fixed_s + worst.typical.own_s * next_ratio * ranks / remaining
            if then_s <= WORTHWHILE * now_s:
                return chosen
        return []


def _log_ratio(timing: Timing, typical: Timing) -> float:
    """Returns the logarithm of a host's time over the typical one.

    A larger batch excuses a longer time, but a smaller batch is not held against a host.
    """
    more_work = _log(timing.load) - _log(typical.load) if timing.load and typical.load else 0
    return _log(timing.own_s) - _log(typical.own_s) - max(more_work, 0)


def _log(value: float) -> float:
    return math.log(value) if 1e-9 < value < 1e18 else math.log(1e-9)


def _part(timing: Timing, part: str) -> float:
    seconds: float = getattr(timing, f"{part}_s")
    return seconds
