"""What a plan lets differ from an undisturbed run, and what ftd must have said for that.

Paths are patterns over the keys of a dump.
"""

import re
from dataclasses import dataclass

from tests.exactness.habits import EPOCH_STEPS, LEGACY_LOOPS, LOCAL_SGD, STAGES

EVERY_RANK = range(3)
BUFFERS = ("net.*.running_*",)
SCORES = ("board.best", "keeper.best")
RATES = ("opt.param_groups.*.lr", "sched._last_lr*")
BY_RANK_0 = {"board": ("board.best", "board.saves"), "keeper": ("keeper.*",)}
COUNTERS = {name: (f"{name}.*",) for name in ("tally", "late_tally", "own_tally")}


@dataclass(frozen=True)
class Excuse:
    name: str  # a regular expression for the entry
    paths: tuple[str, ...]
    ranks: range | list[int] = EVERY_RANK
    beside: str = ""  # what the same line must also say

    def is_given(self, console):
        return any(self.beside in line for line in naming(console, "WARNING", self.name))


def naming(console, marker, name):
    """The lines of ftd's own that hold the marker, and the entry or a key within it."""
    entry = re.compile(rf"(?<![\w./-])(?:{name})(?![\w/-])")
    own = (line for line in console if re.match(r"ftd(\[\w+\])?: ", line))
    return [line for line in own if marker in line and entry.search(line)]


def learner_names(habits):
    return "app" if habits.holder == "app" else r"net\d?|opt"


def scored(habits):
    """What follows from the validation scores."""
    return trained(habits) if habits.scheduler == "plateau" else SCORES


def trained(habits):
    """What follows from the gradients."""
    moments = ("opt.state.*.exp_avg*", "opt.state.*.momentum_buffer")
    plateau = ("sched.*", *RATES) if habits.scheduler == "plateau" else ()
    return ("net.*", *moments, "ema.shadow.*", *SCORES, *plateau)


def sized(plan):
    """What a resize changes whatever ftd does."""
    habits = plan.habits
    noisy = set(habits.felt) - set(habits.shared)
    depends = habits.batchnorm or habits.wrapper in LOCAL_SGD + STAGES or noisy
    separate = {"torch", "python", "numpy"} - set(habits.shared)
    paths = (*trained(habits) * bool(depends), *(f"random.{name}" for name in separate))
    return paths if plan.resized else ()


def excuses(plan, outcome):
    if plan.fault and plan.habits.loop in LEGACY_LOOPS:
        yield from _between_loops(plan.habits)
    if may_rescue(plan):
        yield from _lost_with_the_dead(plan, outcome)
    if plan.resized:
        for name, paths in (BY_RANK_0 | COUNTERS).items():
            yield Excuse(name, paths, EVERY_RANK[1:])


def may_rescue(plan):
    habits = plan.habits
    return bool(plan.dead_ranks) and habits.rescue is not False and habits.wrapper != "fsdp"


def _between_loops(habits):
    """Work outside any step may be skipped or repeated."""
    changed = {"board": ("board.*",), "keeper": ("keeper.*",)}
    if habits.scheduler in ("epoch", "plateau"):
        changed["sched"] = ("sched.*", *RATES, *trained(habits))
    if habits.decays_by_hand:
        changed["app" if habits.holder == "app" else "opt"] = (*RATES, *trained(habits))
    for generator in habits.drawn * habits.epoch_draws:
        felt = trained(habits) * (generator in habits.felt)
        changed[rf"random\.{generator}"] = (f"random.{generator}", *felt)
    for name, paths in changed.items():
        yield Excuse(name, paths, beside="run.epochs()")


def _lost_with_the_dead(plan, outcome):
    habits, dead = plan.habits, plan.dead_ranks
    for generator in set(habits.drawn) - set(habits.shared):
        yield Excuse(rf"random\.{generator}", (f"random.{generator}",), dead)
        if generator in habits.felt:
            yield Excuse(rf"random\.{generator}", trained(habits))
    if habits.batchnorm and habits.wrapper.startswith("ddp"):
        # DDP gives rank 0's statistics to all, so their loss spreads.
        name = r"(?:net|app)\.\S*running_\w+"
        yield Excuse(name, (*BUFFERS, *scored(habits)))
    # Once a complete snapshot has shown ranks to differ, a rescue may not lose the difference.
    if outcome.snapshot_step <= EPOCH_STEPS <= plan.step + 1:
        for name, paths in BY_RANK_0.items():
            yield Excuse(name, paths, dead)
    if outcome.snapshot_step <= habits.turn <= plan.step:
        ranks = EVERY_RANK if plan.resized else dead
        yield Excuse("late_tally", COUNTERS["late_tally"], ranks)
        if habits.bank == "differs_later":
            yield Excuse("bank", ("bank.*",), ranks)
