"""Whether a failure counts against its hosts or against the script, and whether to try again."""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from ftd.core import suspects
from ftd.core.culprits import Fault
from ftd.core.roll import RollCall
from ftd.protocol.job import Failure
from ftd.protocol.records import Cause, Settings, Tally

MAX_TRIES = 4
FALL_BACK_AFTER_TRIES = 3
MAX_BACK_OFF_S = 30.0
OUTAGE_S = 300.0  # how long a job that has trained keeps trying
BRIEF_S = 10.0  # of training, which earns no more patience than the usual tries take
# Failures in a row, each after less training than this share of what it cost.
MAX_CRAWLS, CRAWL_SHARE = 10, 0.1
# A script without hooks reports no steps, so only its lifetime can count as progress.
UNHOOKED_PROGRESS_S = 60.0
SURELY_PROGRESS_S = 3600.0  # whatever error it ends with
SAME_AGE = 0.35  # the share by which two of its lifetimes may differ


class Verdict(NamedTuple):
    tally: Tally
    causes: tuple[Cause, ...] = ()
    give_up: str = ""
    distrust_restore: bool = False
    # The step in which a rank raised. The others may have finished it, and be rescued after it.
    unfinished: int | None = None
    redo: bool = False  # that step, as skipping it has not ended the error


def back_off(tally: Tally) -> float:
    """Before a restart that follows others which got no further."""
    return min(0.5 * 2.0 ** min(max(tally.tries, tally.streak - 6, 1), 32), MAX_BACK_OFF_S)


def judge(roll: RollCall, fault: Fault | None) -> Verdict:
    before = roll.generation.tally
    tally = replace(before, suspects=roll.suspects)
    if roll.progressed:
        crawls = before.crawls if fault else 0
        tally = replace(tally, tries=0, streak=0, moves=0, failing_s=0, crawls=crawls)
    if roll.generation.training and not tally.streak:
        trained_s = roll.trained_s if roll.hooked else roll.idle_s
        tally = replace(tally, trained_s=before.trained_s + trained_s)
    tally = _strike_lost(roll, replace(tally, high_water=max(before.high_water, roll.reached)))
    if fault is None:
        return Verdict(tally)
    if fault.failure.kind == "corrupt":
        return Verdict(tally, (fault.cause,), distrust_restore=True)

    failure, signature = fault.failure, _signature(fault.failure)
    is_new = failure.traceback and signature != before.shown
    causes = [replace(fault.cause, traceback=failure.traceback) if is_new else fault.cause]
    took_s = roll.trained_s * roll.hooked + roll.idle_s
    tally = replace(
        tally,
        restarts=tally.restarts + 1,
        streak=tally.streak + 1,
        failing_s=tally.failing_s + took_s if tally.streak else 0,
        shown=signature if failure.traceback else tally.shown,
        last=signature,
        lasted_s=roll.idle_s,
    )
    if failure.kind == "fatal":
        return Verdict(tally, tuple(causes), "trying again cannot help")
    tries, same = _tries(tally), signature == before.last
    tally = _blame(roll, fault, tally, same)
    patience_s = _patience(roll, failure, tally)
    if _tries(tally) >= FALL_BACK_AFTER_TRIES and tally.failing_s < patience_s:
        # The count stands still meanwhile, so that an outage costs no checkpoint either.
        held = FALL_BACK_AFTER_TRIES - 1
        tally = replace(tally, tries=min(tally.tries, held), moves=min(tally.moves, held + 1))
        causes.append(Cause("outage", detail=f"{patience_s - tally.failing_s:.0f} s"))
    distrust = tries < _tries(tally) == FALL_BACK_AFTER_TRIES
    distrust &= failure.kind not in ("host", "hang") and not failure.os_error
    give_up = _why_give_up(roll, fault, tally, same)
    unfinished = failure.step if failure.kind == "exception" else None
    return Verdict(tally, tuple(causes), give_up, distrust, unfinished, redo=not is_new)


def _tries(tally: Tally) -> int:
    """A failure that turns up on one host after another is the script's."""
    return max(tally.tries, tally.moves - 1)


def _blame(roll: RollCall, fault: Fault, tally: Tally, same: bool) -> Tally:
    """Counts the failure against its hosts, the script, or both. `same` is if it is as the last."""
    hosts, members = set(fault.hosts), {member.name for member in roll.generation.members}
    out = set(suspects.benched(tally.suspects)) - members
    can_spare = bool(hosts) and _can_do_without(roll, hosts | out)
    if not hosts or (hosts == members and not can_spare and len(members) > 1):
        tried_others = any(suspect.fresh and suspect.benched for suspect in tally.suspects)
        # The failures before were the same one, on whichever host met it first.
        tries = tally.streak if hosts and same and tally.streak == 2 else tally.tries + 1
        acquitted = suspects.acquit(tally.suspects) if hosts or tried_others else tally.suspects
        return _count(roll, replace(tally, suspects=acquitted), tries)

    known = {suspect.host: suspect for suspect in tally.suspects}
    limit = roll.view.state.settings.max_restarts
    enough = suspects.STRIKES_TO_BENCH
    vigil = roll.generation.vigil
    # A hang may be a long wait, until its step has had its second chance on any host.
    may_be_a_wait = fault.failure.kind == "hang" and (
        vigil.hangs < 2 or roll.reached != vigil.hang_step
    )
    if fault.cause.kind == "collective" or (tally.streak > 1 and not may_be_a_wait):
        enough = 1
    elif tally.streak > 1 or (limit is not None and tally.restarts - tally.excused > limit):
        enough = 2
    tally = replace(tally, suspects=suspects.strike(tally.suspects, fault.hosts, members, enough))
    following = {member.name for member in roll.next_members(tally.suspects)}
    goes = bool(following) and hosts.isdisjoint(following)
    if all(host in known and known[host].proven for host in hosts):
        return replace(tally, excused=tally.excused + 1)
    on_trial = any(known[host].fresh for host in out)
    if (on_trial and same) or (goes and not can_spare):
        tally = replace(tally, moves=tally.moves + 1)
    elif goes and not hosts.isdisjoint(known):
        earlier = max(
            known[h].strikes if h in known and not known[h].benchings else 0 for h in hosts
        )
        tally = replace(tally, excused=min(tally.excused + 1 + earlier, tally.restarts))
    return tally if goes or can_spare else _count(roll, tally, tally.tries + 1)


def _count(roll: RollCall, tally: Tally, tries: int) -> Tally:
    cost_s = roll.pace.restart_s + roll.idle_s
    crawls = tally.crawls + (tally.streak == 1) if roll.trained_s < CRAWL_SHARE * cost_s else 0
    return replace(tally, tries=tries, crawls=crawls if roll.hooked else 0)


def _can_do_without(roll: RollCall, hosts: set[str]) -> bool:
    """Also if it will be able to, once the spares that are here have imported torch."""
    if roll.members_without(hosts):
        return True
    spares = [r for r in roll.spares if r.leave is None and r.member.name not in hosts]
    here = len(roll.staying(hosts)) + sum(r.eligible or not r.facts.warm for r in spares)
    return here >= roll.view.state.settings.nnodes[0] and not all(r.facts.warm for r in spares)


def _strike_lost(roll: RollCall, tally: Tally) -> Tally:
    """A host that dies as it starts comes back as a new launcher, which remembers nothing."""
    if not roll.lost or not roll.generation.training or roll.trained_s:
        return tally
    hosts = [member.name for member in roll.lost]
    members = [member.name for member in roll.generation.members]
    struck = suspects.strike(tally.suspects, hosts, members, suspects.STRIKES_TO_BENCH)
    return replace(tally, suspects=struck)


def _patience(roll: RollCall, failure: Failure, tally: Tally) -> float:
    """A script that has worked may be failing for a reason outside it, which will pass."""
    if failure.kind == "hang":
        return 0  # each has been given longer than the one before
    # Without steps to count, the script has worked if it used to last much longer.
    has_trained = tally.trained_s > 2 * roll.idle_s
    if roll.hooked:  # state in memory tells of steps even if no daemon that timed them is left
        restore = roll.generation.restore
        has_trained = roll.step_s > 0 or bool(restore and restore.holders)
    if not has_trained or (tally.trained_s < BRIEF_S and not failure.os_error):
        return 0
    return OUTAGE_S if failure.os_error else min(tally.trained_s, OUTAGE_S)


def _why_give_up(roll: RollCall, fault: Fault, tally: Tally, same: bool) -> str:
    settings, failure = roll.view.state.settings, fault.failure
    limit = settings.max_restarts
    if limit is not None and tally.restarts - tally.excused > limit:
        free = f" (and {tally.excused} more on bad hosts)" if tally.excused else ""
        counted = tally.restarts - tally.excused
        return f"trainers failed {counted} times with --max-restarts {limit}{free}"
    # Nor can ftd tell whether a script without hooks gets further, so a given limit decides.
    may_differ = not roll.hooked and (
        failure.kind == "signal" or (failure.kind == "exception" and not same)
    )
    exhausted = _tries(tally) >= MAX_TRIES and not (may_differ and limit is not None)
    if exhausted or (tally.streak > MAX_TRIES and _has_no_host_left(roll, tally)):
        where = ", last on every host" * (len(fault.hosts) == len(roll.generation.members) > 1)
        return f"the script failed {tally.streak} times in a row without getting any further{where}"
    if tally.crawls >= MAX_CRAWLS and limit is None:
        return (
            f"the script failed {tally.crawls} times in a row, each after far less training than "
            "a restart costs; give --max-restarts to put up with that"
        )
    return ""


def _has_no_host_left(roll: RollCall, tally: Tally) -> bool:
    """Known bad hosts stand in for missing ones for as long as the job would wait for hosts."""
    needs_them = not roll.members_without(suspects.benched(tally.suspects))
    return needs_them and tally.failing_s > roll.view.state.settings.join_timeout


def seems_to_progress(
    settings: Settings, tally: Tally, failures: Iterable[Failure], lasted_s: float
) -> bool:
    """For a script that counts no steps. The same error again outweighs having lasted a while."""
    if lasted_s <= UNHOOKED_PROGRESS_S:
        return False
    if lasted_s >= SURELY_PROGRESS_S or settings.max_restarts:
        return True
    same_age = abs(lasted_s - tally.lasted_s) <= SAME_AGE * lasted_s
    alike = (failure for failure in failures if _signature(failure) == tally.last)
    return not any(failure.kind == "exception" or same_age for failure in alike)


def _signature(failure: Failure) -> str:
    """Equal for the same error from the same lines, whatever rank or step its message names."""
    places = re.findall(r'File "[^"]*", line \d+', failure.traceback)
    text = "\n".join(places[-3:]) if failure.traceback else failure.summary
    return hashlib.sha256(text.encode()).hexdigest()[:16]
