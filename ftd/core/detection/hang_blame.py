"""Gathers the stacks and samples of a hang, and words the verdict of `hang_suspects.py`."""

from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from msgspec.structs import replace

from ftd.core.detection.hang_suspects import AWAITED, find_suspects
from ftd.core.detection.hangs import HangWatch
from ftd.core.incidents import rank_span
from ftd.core.membership.roll_call import RollCall
from ftd.protocol.job.peers import Report
from ftd.protocol.job.progress import WAITS_AT_BARRIER, StallSample
from ftd.protocol.records import Cause, StackGroup
from ftd.protocol.stacks import own_frame

MAX_GROUPS = 16
_STAGE_WORDS = {
    "step": "in step {step}",
    "first": "in its first step, {step}",
    "start": "while starting",
    "save": "while saving or restoring step {step}",
    "phase": "in a phase at step {step}",
}


class EarlyHang(NamedTuple):
    """The ranks of one host that the others wait for, and for how long they may show no work."""

    ranks: frozenset[int]
    limit_s: float


def merge_stacks(groups: Iterable[StackGroup]) -> list[StackGroup]:
    """Merges equal stacks into one group each. The smallest groups come first."""
    ranks: dict[tuple[tuple[str, ...], str], list[int]] = {}
    for group in groups:
        ranks.setdefault((group.frames, group.note), []).extend(group.ranks)
    merged = [StackGroup(tuple(sorted(found)), *key) for key, found in ranks.items() if found]
    return sorted(merged, key=lambda group: (len(group.ranks), group.ranks))


def gathered_stacks(reports: Sequence[Report], inspection: str) -> list[StackGroup]:
    answers = (report.facts.stacks for report in reports)
    return merge_stacks(g for a in answers if a and a.id == inspection for g in a.groups)


def has_answered(report: Report, inspection: str) -> bool:
    return report.facts.stacks is not None and report.facts.stacks.id == inspection


def stall_samples(roll: RollCall) -> dict[int, StallSample]:
    """By rank. A parked host's ranks wait, whatever their last samples say."""
    samples = {s.rank: s for r in roll.present if r.progress for s in r.progress.stall_samples}
    parked = [r.member.nonce for r in roll.present if r.progress and r.progress.parked]
    spans = roll.generation.ranks() if parked else {}
    for rank in (rank for nonce in parked for rank in spans[nonce]):
        samples[rank] = replace(
            samples.get(rank, StallSample(rank, (), "")), waits_for=WAITS_AT_BARRIER
        )
    return samples


def hosts_of(roll: RollCall, ranks: Set[int]) -> tuple[str, ...]:
    """The names of the members that run any of these ranks."""
    spans = roll.generation.ranks()
    return tuple(m.name for m in roll.generation.members if not ranks.isdisjoint(spans[m.nonce]))


def name_hang(
    roll: RollCall, watch: HangWatch, inspection: str, now: float, early: EarlyHang | None = None
) -> Cause:
    """Returns the cause to record: `hung` if one host is to blame, and otherwise `stuck`."""
    groups, seen = gathered_stacks(roll.present, inspection), stall_samples(roll)
    exited = {rank for report in roll.present for rank in report.facts.exited}
    ranks = [rank for rank in range(roll.generation.world_size) if rank not in exited]
    spans = roll.generation.ranks()
    starting = {
        rank for r in roll.present if not r.facts.attached for rank in spans[r.member.nonce]
    }
    suspects, why = find_suspects(ranks, starting, seen, groups)
    if early and suspects != early.ranks:
        suspects, why = set(early.ranks), AWAITED
    hosts = hosts_of(roll, suspects)
    when = _STAGE_WORDS[watch.stage].format(step=roll.reached)
    quiet_s, limits = watch.quiet_for(now), watch.limits
    if early:
        quiet_s, limits = now - watch.still_since, limits._replace(quiet_s=early.limit_s)
    evidence = [
        f"no rank has shown a sign of work for {quiet_s:.0f} s; the limit is {limits.quiet_s:.0f} s"
        if quiet_s >= limits.quiet_s
        else f"stalled for {watch.stalled_for(now):.0f} s; the limit is {limits.working_s:.0f} s",
        why,
    ]
    if early:
        evidence[0] += ", as the others wait for one host and the job recovers in place"
    first = min(suspects, default=ranks[0] if ranks else 0)
    groups.sort(key=lambda group: first not in group.ranks)
    place = own_frame(groups[0].frames) if groups and first in groups[0].ranks else ""
    place = place or (seen[first].place if first in seen else "")
    detail = f"{when}, at {place}" if place else when
    stacks = tuple(groups[:MAX_GROUPS])
    if len(hosts) == 1:
        return Cause("hung", hosts[0], tuple(sorted(suspects)), detail, "", tuple(evidence), stacks)
    if suspects:
        detail += f", on {len(hosts)} hosts, such as {hosts[0]} (rank {first})"
    return Cause("stuck", "", tuple(sorted(suspects)), detail, "", tuple(evidence), stacks)


def name_stall(roll: RollCall, inspection: str, quiet_s: float) -> Cause:
    """Returns the notice for a first start-up that stands still."""
    groups = gathered_stacks(roll.present, inspection)[:MAX_GROUPS]
    detail = (
        f"has shown no sign of work for {quiet_s:.0f} s, and has not entered supervise() "
        "or called heartbeat()"
    )
    if groups and (place := own_frame(groups[0].frames)):
        detail += f": rank {rank_span(groups[0].ranks)} is at {place}"
    return Cause("stalled", detail=f"{detail}; ftd keeps waiting", stacks=tuple(groups))
