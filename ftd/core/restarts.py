"""Whom to blame for failed trainers, and whether to try again."""

import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from ftd.protocol.job import Failure, FailureKind, HostFacts
from ftd.protocol.records import Cause, Member, Settings, Tally

MAX_TRIES = 4
BENCH_AFTER_TRIES = 2
FALL_BACK_AFTER_TRIES = 3
SURELY_PROGRESS_S = 3600.0  # for a script without hooks, whatever error it ends with
MAX_BACK_OFF_S = 8.0

_BLAME: tuple[FailureKind, ...] = get_args(FailureKind)


class Verdict(NamedTuple):
    causes: tuple[Cause, ...]
    tally: Tally
    give_up: str = ""
    bench: str = ""  # a host to leave out, if the job can do without it
    distrust_restore: bool = False


def blame_order(failure: Failure) -> int:
    return _BLAME.index(failure.kind)


def is_excused(facts: HostFacts) -> bool:
    """A signal that asks a host to leave may reach its trainers, which then end in any way."""
    about_the_state = facts.failure is not None and facts.failure.kind in ("fatal", "corrupt")
    return bool(facts.exiting) and not about_the_state


def back_off(tally: Tally, progressed: bool) -> float:
    """Also lets the other ranks fail by themselves, which tells a bad script from a bad host."""
    if progressed or not tally.tries:
        return 0
    return min(0.5 * 2.0 ** min(tally.tries, 32), MAX_BACK_OFF_S)


def judge(
    settings: Settings,
    tally: Tally,
    failures: Sequence[tuple[Member, Failure]],
    *,
    disturbed: bool,
    reached: int,
    progressed: bool,
    hooked: bool,
    lasted_s: float = 0,
) -> Verdict:
    ranked = sorted(failures, key=lambda pair: blame_order(pair[1]))
    # A script without hooks may have caught a lost peer's error, and only exited.
    echoes = ("abort", "follow_on", "exit") if disturbed and not hooked else ("abort", "follow_on")
    roots = [pair for pair in ranked if pair[1].kind not in echoes]
    if not ranked or (disturbed and not roots):
        return Verdict((), replace(tally, tries=0, high_water=reached) if progressed else tally)
    member, failure = ranked[0]
    if failure.kind == "corrupt":
        return Verdict((Cause("corrupt", detail=failure.summary),), tally, distrust_restore=True)
    signature = _signature(failure.traceback) or tally.shown
    traceback = "" if signature == tally.shown else failure.traceback
    if failure.kind == "follow_on":
        cause = Cause("collective", member.name, (), failure.summary, traceback)
    else:
        cause = Cause("crashed", member.name, (failure.rank,), failure.summary, traceback)
    suspect = member.name if len(roots) == 1 and not disturbed else ""
    # Without steps to count, the same error again outweighs having lasted a while.
    repeated = not hooked and failure.kind == "exception" and signature == tally.shown
    repeated &= lasted_s < SURELY_PROGRESS_S and not (progressed and bool(settings.max_restarts))
    tries = 1 if progressed and not repeated else tally.tries + 1
    after = Tally(tally.restarts + 1, tries, max(tally.high_water, reached), suspect, signature)
    # Nor can ftd tell whether such a script gets further, so a limit that the user gave decides.
    may_differ = not hooked and not repeated and failure.kind in ("signal", "exception")
    give_up = ""
    if failure.kind == "fatal":
        give_up = "trying again cannot help"
    elif settings.max_restarts is not None and after.restarts > settings.max_restarts:
        give_up = f"trainers failed {after.restarts} times with --max-restarts {tally.restarts}"
    elif tries >= MAX_TRIES and not (may_differ and settings.max_restarts is not None):
        give_up = f"the script failed {tries} times in a row without getting any further"
    bench = suspect if tries >= BENCH_AFTER_TRIES and suspect == tally.suspect else ""
    distrust = tries == FALL_BACK_AFTER_TRIES and failure.kind not in ("host", "hang")
    return Verdict((cause,), after, give_up, bench, distrust)


def _signature(traceback: str) -> str:
    """Equal for the same error from the same lines, whatever rank or step its message names."""
    if not traceback:
        return ""
    places = re.findall(r'File "[^"]*", line \d+', traceback)
    return hashlib.sha256("\n".join(places[-3:]).encode()).hexdigest()[:16]
