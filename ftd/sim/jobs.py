"""Draws a realistic job at random: its script, and the defects of its bad hosts."""

import math
from dataclasses import dataclass
from random import Random
from typing import Literal
from zlib import crc32

from ftd.protocol.job.in_place import Fitness
from ftd.sim.script import Ranks, Script

# Each range with its weight. A run costs CPU by its virtual length, so the long ones are rare.
Ranges = dict[tuple[float, float], int]
STEP_S: Ranges = {(0.01, 0.1): 6, (0.1, 1): 62, (1, 10): 28, (10, 60): 4}
START_S: Ranges = {(0.1, 1): 58, (1, 10): 30, (10, 100): 11, (100, 600): 1}
EXIT_S: Ranges = {(0.001, 0.01): 70, (0.1, 5): 25, (5, 60): 5}
LATE_S = (0.5, 8)  # short of what would be taken for a hang


def _seconds(random: Random, ranges: Ranges) -> float:
    """Draws a range by its weight, and a time within it on a logarithmic scale."""
    least, most = random.choices(list(ranges), list(ranges.values()))[0]
    return math.exp(random.uniform(math.log(least), math.log(most)))


@dataclass
class RankSpread:
    """The most that a script's ranks differ by, for the bounds of a run."""

    late_s: float = 0
    skew_s: float = 0


def draw_script(random: Random, large: bool) -> tuple[Script, RankSpread]:
    """Draws a script. That of a `large` cluster stays plain, as each virtual second is costly."""
    script = Script(
        step_s=random.choice([1, 2]) if large else _seconds(random, STEP_S),
        snapshot_every=random.choice([None, None, 1, 3, 1000]),
        persist_every=random.choice([None, None, 5]),
        sharded=random.random() < 0.3,
        per_rank=random.random() < 0.3,
        rescue=random.random() < 0.7,
        survivors=random.choice(["raise", "raise", "block", "abort"]),
    )
    spread = RankSpread()
    if large:
        return script, spread
    script.start_s, script.exit_s = _seconds(random, START_S), _seconds(random, EXIT_S)
    script.works, script.hooked = random.random() < 0.7, random.random() < 0.93
    script.copy_s = random.choice([0, 0, 0.5]) * (script.snapshot_every is None)
    script.replica_s = random.choice([0.01, 0.01, 0.01, 3])
    if script.step_s < 0.1:  # or the ledger alone would be most of the run's cost
        script.persist_every = script.persist_every and 100
        script.snapshot_every = script.snapshot_every and 10 * script.snapshot_every
    if random.random() < 0.25:
        script.growth, script.allocate_s = random.choice([1 << 10, 1 << 20]), 0.3
    if random.random() < 0.3:
        spread.late_s = max(random.uniform(*LATE_S), script.step_s * random.random())
        every, rank = random.choice([1, 3, 5, 20]), random.randint(0, 1)
        script.late_s = lambda t: spread.late_s * (rank in t.ranks and (t.step + 1) % every == 0)
    if random.random() < 0.3:
        spread.skew_s = 0.2 * script.start_s
        script.extra_start_s = lambda t: spread.skew_s * (crc32(t.name.encode()) % 5) / 4
    return script, spread


def draw_fitness(random: Random, script: Script) -> None:
    """Draws what the script can follow in place. Most can follow anything."""
    fitness = Fitness(
        obstacle="it never calls run.attempt()" * (random.random() < 0.03),
        no_joins="its set-up needs its peers" * (random.random() < 0.08),
        pinned=random.choice([0] * 9 + [2]),
        follows_rank=random.random() < 0.85,
        scripted=random.random() < 0.2,
    )
    script.fitness, script.block = lambda trainers: fitness, random.choice([0, 2])


@dataclass(frozen=True)
class Defect:
    """What a bad host does at every start."""

    how: Literal["raises", "aborts", "hangs"]
    after_steps: int | None  # None for during start-up

    @classmethod
    def draw(cls, random: Random, hooked: bool) -> "Defect":
        if hooked and random.random() < 0.1:
            return cls("hangs", random.choice([1, 3]))
        after_steps = random.choice([None, 0, 1, 3]) if hooked else None
        return cls(random.choice(["raises", "aborts"]), after_steps)

    def strikes(self, trainers: Ranks) -> bool:
        """Whether it shows in the step that these trainers are in."""
        steps = trainers.step - trainers.generation.start_step
        return self.after_steps is not None and steps >= self.after_steps


def afflict(script: Script, defects: dict[str, Defect]) -> None:
    """Makes the script fail on the hosts in `defects`, which may change as the run goes on."""

    def has(trainers: Ranks, *ways: str) -> bool:
        return trainers.name in defects and defects[trainers.name].how in ways

    script.aborts = lambda t: has(t, "aborts")
    script.crashes_on_import = lambda t: t.name in defects and defects[t.name].after_steps is None
    script.crashes = lambda t: has(t, "raises", "aborts") and defects[t.name].strikes(t)
    script.hangs = lambda t: has(t, "hangs") and defects[t.name].strikes(t)
