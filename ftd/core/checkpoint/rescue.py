"""Which step a host rescues from its surviving trainers, and which of them copies what.

After a failure, each survivor offers the last step boundary that it still holds. Only replicated
state is rescued, so any one of them can write the share of any local rank.
"""

from collections.abc import Mapping
from typing import NamedTuple

OFFER_S = 3.0
SLOWEST_COPY = 500e6  # bytes a second
# Over the slowest snapshot: a rescue plans afresh, may need a new slot, and shares the GIL.
SLOWER = 10


class RescuePlan(NamedTuple):
    step: int
    shares: dict[int, list[int]]  # for each local rank that copies: whose shares, its own first


def plan_rescue(offered: Mapping[int, int], start_step: int, nproc: int) -> RescuePlan | None:
    """Picks the newest of the steps `offered` by local rank, and deals out the missing shares.

    Returns None if no trainer got past the step that the generation started from.
    """
    step = max(offered.values(), default=0)
    if step <= start_step:
        return None
    able = [local_rank for local_rank, own in offered.items() if own == step]
    missing = [share for share in range(nproc) if share not in able]
    return RescuePlan(step, {rank: [rank, *missing[i :: len(able)]] for i, rank in enumerate(able)})


def rescue_timeout(patience_s: float, snapshot_s: float, size: int) -> float:
    """How long to wait for the offers, and then again for the copies.

    `patience_s` is what a trainer may take to reach a boundary. `snapshot_s` and `size` are the
    time of the slowest snapshot and the bytes of the largest.
    """
    return patience_s + OFFER_S + SLOWER * max(snapshot_s, size / SLOWEST_COPY)
