"""Sums up what several ranks, or several hosts, say of a recovery in place."""

import math
from collections.abc import Sequence

from ftd.protocol.job.in_place import Fitness, Parked


def common_fitness(parts: Sequence[Fitness]) -> Fitness:
    """Returns the changes that all of them can follow."""
    return Fitness(
        obstacle=next((part.obstacle for part in parts if part.obstacle), ""),
        no_joins=next((part.no_joins for part in parts if part.no_joins), ""),
        block=math.lcm(*(part.block for part in parts)),
        resizes=all(part.resizes for part in parts),
        pinned=max(part.pinned for part in parts),
        # All run one script, and a joiner may not have come to that line yet.
        follows_rank=any(part.follows_rank for part in parts),
        per_rank=any(part.per_rank for part in parts),
        scripted=any(part.scripted for part in parts),
        fingerprint=parts[-1].fingerprint,  # no joiner sets up as rank 0
        rank_0_stays=next((part.rank_0_stays for part in parts if part.rank_0_stays), ""),
    )


def common_parked(parts: Sequence[Parked]) -> Parked:
    """Returns what they hold between them. It has no step unless all are at one boundary."""
    places = {(part.step, part.position) for part in parts}
    step, position = places.pop() if len(places) == 1 else (None, ())
    digests = {part.digest for part in parts} - {None}
    sure = (part.sure_of if part.in_doubt or part.step is None else part.step for part in parts)
    return Parked(
        step=step,
        position=position,
        earliest=max(part.earliest for part in parts),
        digest=next(iter(digests)) if len(digests) == 1 else None,
        in_doubt=any(part.in_doubt for part in parts),
        held=any(part.held for part in parts),
        saved=all(part.saved for part in parts),
        alike=len(digests) <= 1 and all(part.alike for part in parts),
        sure_of=max((step for step in sure if step is not None), default=None),
    )
