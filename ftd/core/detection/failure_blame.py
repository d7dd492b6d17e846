"""Which of a generation's failures began it all, and on which hosts.

When one rank dies, every other rank soon fails in a collective. Those failures say nothing about
their hosts or the script, so only the root cause is passed on to the restart policy.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, get_args

from ftd.core.detection.hang_blame import hosts_of
from ftd.core.detection.newcomers import newcomers, newcomers_to_bench
from ftd.core.membership.roll_call import RollCall
from ftd.protocol.job.facts import Failure, FailureKind, HostFacts
from ftd.protocol.job.peers import Report
from ftd.protocol.records import Cause, Member

_BLAME: tuple[FailureKind, ...] = get_args(FailureKind)
_WITHOUT_CULPRIT = ("hang", "abort", "follow_on")
# A script may catch a lost peer's error and only exit, and NCCL's watchdog aborts on one.
_ROOTS = (("fatal", "corrupt", "host", "hang", "exception", "signal"), ("exit",), ("abort",))


class Fault(NamedTuple):
    """The root cause of a generation's failures."""

    failure: Failure  # the one most to blame
    cause: Cause
    hosts: tuple[str, ...] = ()  # on which it began
    by_joining: bool = False  # all that speaks against them is that it came when they did


def blame_order(failure: Failure) -> tuple[int, bool]:
    return _BLAME.index(failure.kind), not failure.maybe_local


def is_excused(facts: HostFacts) -> bool:
    """Whether the host's failure is no fault, because the host was asked to leave.

    The signal may have reached its trainers too, which then end in any way.
    """
    about_the_state = facts.failure is not None and facts.failure.kind in ("fatal", "corrupt")
    return bool(facts.exiting) and not about_the_state


def find_fault(roll: RollCall, hang: Cause | None, late: Collection[str]) -> Fault | None:
    """Returns the root cause, or None if trainers failed only because a host went away."""
    current = [r for r in roll.present if r.facts.generation == roll.generation.number]
    # What fails on broken hardware says nothing about the script.
    failures = [
        (report.member, failure)
        for report in current
        if (failure := report.facts.failure or report.parked_on)
        and not is_excused(report.facts)
        and not (report.leave and report.leave.kind == "unhealthy")
    ]
    failures.sort(key=lambda pair: (blame_order(pair[1]), pair[0].name in late))
    # A host that was missed, and is back, finds its collectives broken by the others' stop.
    disturbed = bool(roll.lost) or roll.planned or any(r.leave or r.lost_touch for r in current)
    if (hang or (failures and not disturbed)) and (left := _left_early(roll)):
        return Fault(Failure("fatal", left.ranks[0], left.detail), left)
    blameless = hang or (failures and all(f.kind in _WITHOUT_CULPRIT for _, f in failures))
    if blameless and not disturbed and (gone := _early_exit(current, hang)):
        return Fault(Failure("hang" if hang else "exit", gone.ranks[0], ""), gone, (gone.host,))
    if hang is not None:
        hosts = _hung_hosts(roll, hang)
        joiners = () if hosts else newcomers_to_bench(roll)
        return Fault(Failure("hang", 0, hang.detail), hang, hosts or joiners, bool(joiners))
    if blameless and not disturbed and (fault := _fault_of_joining(roll, failures)):
        return fault
    for kinds in _ROOTS[: 1 + roll.hooked] if disturbed else _ROOTS:
        if roots := [(member, failure) for member, failure in failures if failure.kind in kinds]:
            member, failure = roots[0]
            if failure.kind == "corrupt":
                return Fault(failure, Cause("corrupt", detail=failure.summary))
            cause = Cause("crashed", member.name, (failure.rank,), failure.summary)
            return Fault(failure, cause, _origins(roll, roots, len(failures), late))
    if disturbed or not failures:
        return None
    return _fault_of_collective(roll, failures, late)


def _fault_of_joining(roll: RollCall, failures: Sequence[tuple[Member, Failure]]) -> Fault | None:
    """Blames joiners for broken collectives. A bad NIC makes its peers raise, or abort."""
    aborted = {member.name for member, failure in failures if failure.kind == "abort"}
    joiners = newcomers_to_bench(roll)
    fitnesses = (report.progress.fitness for report in roll.present if report.progress)
    if roll.generation.in_place and any(fitness and fitness.obstacle for fitness in fitnesses):
        return None  # a trainer could not follow the change in place, which is not its host's fault
    if not joiners or (aborted and aborted <= set(newcomers(roll))):
        return None
    generation = roll.generation
    were_there = not set(joiners).isdisjoint(generation.detector_state.newcomers)
    if aborted and generation.restart_counts.streak and not were_there:
        return None  # it has also failed without these joiners
    member, failure = failures[0]
    return Fault(failure, Cause("collective", member.name, (), failure.summary), joiners, True)


def _fault_of_collective(
    roll: RollCall, failures: Sequence[tuple[Member, Failure]], late: Collection[str]
) -> Fault:
    """Explains follow-on errors that follow from nothing else.

    Those that may be local count against the hosts that had them first, if these are few. One such
    error is as likely a peer's doing, so a host is named only once it has failed before.
    """
    member, failure = failures[0]
    hosts = tuple(m.name for m, f in failures if f.maybe_local and m.name not in late)
    if len(hosts) > max(len(roll.generation.members) // 2, 1):
        hosts = ()
    if len(hosts) == 1 and any(suspect.host in hosts for suspect in roll.suspects):
        return Fault(
            failure, Cause("crashed", member.name, (failure.rank,), failure.summary), hosts
        )
    return Fault(failure, Cause("collective", member.name, (), failure.summary), hosts)


def _hung_hosts(roll: RollCall, hang: Cause) -> tuple[str, ...]:
    """Returns the hosts to blame for a hang. If it has a rank on every host, there are none."""
    hosts = hosts_of(roll, set(hang.ranks))
    return hosts if hang.host or len(hosts) < len(roll.generation.members) else ()


def _origins(
    roll: RollCall, roots: Sequence[tuple[Member, Failure]], failed: int, late: Collection[str]
) -> tuple[str, ...]:
    """Returns the hosts on which the failure began."""
    hosts = tuple(member.name for member, _ in roots)
    if roots[0][1].kind != "abort":
        return hosts
    hosts = tuple(host for host in hosts if host not in late) or hosts
    # With no watch for hangs, the watchdogs of all who wait for a hung rank abort together.
    members = len(roll.generation.members)
    return () if not roll.hooked and failed < members < 2 * len(hosts) else hosts


def _left_early(roll: RollCall) -> Cause | None:
    """Finds a rank that left its loop at a step which others have gone on from."""
    hosts = [(r.member.name, r.progress) for r in roll.present if r.progress]
    leavers = [(*progress.left_at, name) for name, progress in hosts if progress.left_at]
    if not leavers:
        return None
    step, rank, host = min(leavers)
    if not any(progress.begun > step for _, progress in hosts):
        return None
    return Cause("left", host, (rank,), f"after step {step}")


def _early_exit(reports: Sequence[Report], hang: Cause | None) -> Cause | None:
    """Finds a rank that exited with code 0, and so left the others without their peer."""
    gone = [r for r in reports if r.facts.exited and not r.facts.own_save]
    if not gone:
        return None
    first = min(gone, key=lambda report: report.progress.step if report.progress else -1)
    stacks = hang.stacks if hang else ()
    return Cause("quit", first.member.name, first.facts.exited[:1], stacks=stacks)
