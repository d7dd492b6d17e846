"""Tells the ranks that hold a job up from those that only wait for them.

On the CPU, a waiting rank sits in the collective. On CUDA it queues the collective and runs on, to
block wherever it next synchronises or finds the queue of launches full. It may then hold the GIL,
and how far it gets differs from rank to rank. So a silent rank, a low count of collectives and an
odd stack are each weaker evidence than a rank that stands still while it waits for nothing.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from ftd.core.incidents import rank_span
from ftd.protocol.job.progress import (
    WAITS_AT_BARRIER,
    WAITS_FOR_DEVICE,
    WAITS_FOR_NOTHING,
    WAITS_FOR_PEERS,
    StallSample,
)
from ftd.protocol.records import StackGroup
from ftd.protocol.stacks import IN_KERNEL, IN_LAUNCH, STOPPED

AWAITED = "the other ranks wait for it"


class Verdict(NamedTuple):
    ranks: set[int]  # to blame
    evidence: str


def find_suspects(
    ranks: Collection[int],
    starting: Collection[int],
    samples: Mapping[int, StallSample],
    groups: Sequence[StackGroup],
) -> Verdict:
    """`starting` has the ranks of hosts on which some rank has yet to enter `supervise`."""

    launching = _noted(groups, IN_LAUNCH).difference(starting)
    # A rank that has blocked with the GIL held cannot take back an earlier sample.
    seen = {rank: sample for rank, sample in samples.items() if rank not in launching}
    silent = {rank for rank in ranks if rank not in seen and rank not in launching}
    held = {*starting, *_noted(groups, IN_KERNEL)}
    if frozen := _noted(groups, STOPPED) | (silent & held if seen else set()):
        return _silent(frozen)

    behind_device = launching | {r for r, s in seen.items() if s.waits_for == WAITS_FOR_DEVICE}
    if behind_device and 2 * len(silent) > len(ranks):
        silent = set()  # the likelier story is a launch that `IN_LAUNCH` does not recognise
    behind, ahead = _compare_counts(seen.values())
    idle = {r for r, s in seen.items() if s.waits_for == WAITS_FOR_NOTHING and r not in ahead}
    if found := idle & behind.keys():
        return _lagging(found, behind)
    # Where most ranks seem idle, they may be waiting for a silent one in a way that does not show.
    if idle and (2 * len(idle) <= len(ranks) if silent else behind_device):
        return Verdict(idle, "it waits neither for its GPU nor in a collective, as others may")
    if silent and (seen or launching):
        return _silent(silent)

    if behind_device:
        # Rank 0 often blocks before the others, only because it reads the loss to log it.
        behind, _ = _compare_counts(sample for rank, sample in seen.items() if rank)
    done = {r for r, s in seen.items() if s.waits_for == WAITS_AT_BARRIER}
    if lagging := behind.keys() - done:
        return _lagging(lagging, behind)
    if done and idle:
        return Verdict(idle, AWAITED)
    if odd := _odd_stack(groups, behind_device | done) - done:
        return Verdict(odd, "its stack differs from the other ranks'")
    if len(ranks) == 1:
        return Verdict(set(ranks), "it is the only rank")
    where = "a GPU, the network" if behind_device else "the network"
    return Verdict(set(), f"no rank stands out, which points at {where} or the collective itself")


def awaited_ranks(ranks: Collection[int], samples: Mapping[int, StallSample]) -> set[int]:
    """Returns the ranks that the others are seen to wait for, or none if anything is in doubt.

    They wait for nothing, or else send no sample, which the stacks have to explain.
    """
    states = {sample.waits_for for sample in samples.values()}
    if not states <= {WAITS_FOR_NOTHING, WAITS_FOR_PEERS, WAITS_AT_BARRIER, WAITS_FOR_DEVICE}:
        return set()
    behind, ahead = _compare_counts(samples.values())
    idle = {rank for rank, sample in samples.items() if sample.waits_for == WAITS_FOR_NOTHING}
    found = idle or {rank for rank in ranks if rank not in samples}
    # A rank that waits for its GPU may only have given it much to do.
    is_awaited = states & {WAITS_FOR_PEERS, WAITS_AT_BARRIER} or (
        WAITS_FOR_DEVICE in states and found <= behind.keys()
    )
    return found if is_awaited and ahead.isdisjoint(found) else set()


def is_borne_out(awaited: Set[int], silent: Set[int], groups: Sequence[StackGroup]) -> bool:
    """Whether the stacks agree with `awaited_ranks`. `silent` has other hosts' unsampled ranks.

    A rank that is blocked in the kernel is most likely reading or writing on slow storage.
    """
    launching = _noted(groups, IN_LAUNCH)
    excused = launching | _noted(groups, IN_KERNEL)
    return (
        awaited.isdisjoint(excused)
        and silent <= launching
        and not (_noted(groups, STOPPED) - awaited)
    )


def _noted(groups: Sequence[StackGroup], note: str) -> set[int]:
    return {rank for group in groups if group.note == note for rank in group.ranks}


def _silent(ranks: set[int]) -> Verdict:
    return Verdict(
        ranks,
        f"rank {rank_span(sorted(ranks))} runs none of its threads: it holds the GIL, "
        "is stopped, or has not entered supervise() or called heartbeat()",
    )


def _lagging(ranks: set[int], behind: Mapping[int, str]) -> Verdict:
    return Verdict(ranks, f"it never reached the collective: {behind[min(ranks)]}")


def _compare_counts(seen: Iterable[StallSample]) -> tuple[dict[int, str], set[int]]:
    """Returns the ranks that lag in a process group and lead in none, and those that lead."""
    counts: dict[str, dict[int, int]] = {}
    for sample in seen:
        for group, count in sample.collectives:
            counts.setdefault(group, {})[sample.rank] = count
    behind, ahead = {}, set()
    for ranks in counts.values():
        least, most = min(ranks.values()), max(ranks.values())
        for rank, count in ranks.items():
            if count > least:
                ahead.add(rank)
            elif count < most:
                behind[rank] = f"it has begun {count}, and others {most}"
    return {rank: why for rank, why in behind.items() if rank not in ahead}, ahead


def _odd_stack(groups: Sequence[StackGroup], behind_device: set[int]) -> set[int]:
    """Returns the smallest group, if there is one. Ranks that wait for a GPU may be anywhere."""
    others = [set(group.ranks) for group in groups if not behind_device.issuperset(group.ranks)]
    if not others:
        return set()
    next_size = len(others[1]) if len(others) > 1 else len(behind_device - others[0])
    return others[0] if len(others[0]) < next_size else set()
