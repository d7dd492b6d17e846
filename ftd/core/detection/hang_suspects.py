"""Tells the ranks that hold a job up from those that only wait for them.

On the CPU, a waiting rank sits in the collective. On CUDA it queues the collective and runs on, to
block wherever it next synchronises or finds the queue of launches full. It may then hold the GIL,
and how far it gets differs from rank to rank. So a silent rank, a low count of collectives and an
odd stack are each weaker evidence than a rank that stands still while it waits for nothing.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ftd.core.incidents import rank_span
from ftd.protocol.job.progress import WAITS_FOR_DEVICE, WAITS_FOR_NOTHING, StallSample
from ftd.protocol.records import StackGroup
from ftd.protocol.stacks import IN_KERNEL, IN_LAUNCH, STOPPED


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

    def noted(note: str) -> set[int]:
        return {rank for group in groups if group.note == note for rank in group.ranks}

    launching = noted(IN_LAUNCH).difference(starting)
    # A rank that has blocked with the GIL held cannot take back an earlier sample.
    seen = {rank: sample for rank, sample in samples.items() if rank not in launching}
    silent = {rank for rank in ranks if rank not in seen and rank not in launching}
    if frozen := noted(STOPPED) | (silent & {*starting, *noted(IN_KERNEL)} if seen else set()):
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
    if behind:
        return _lagging(set(behind), behind)
    if odd := _odd_stack(groups, behind_device):
        return Verdict(odd, "its stack differs from the other ranks'")
    if len(ranks) == 1:
        return Verdict(set(ranks), "it is the only rank")
    where = "a GPU, the network" if behind_device else "the network"
    return Verdict(set(), f"no rank stands out, which points at {where} or the collective itself")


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
