"""How often to snapshot, given what a step and a snapshot cost."""

import math

# However cheap the copy, each snapshot also costs the launchers a round of messages.
MIN_INTERVAL_S = 0.5


def snapshot_period(
    current: int | None, step_s: float, snapshot_s: float, budget: float
) -> int | None:
    """Steps between snapshots, so that they block training for at most `budget` of its time."""
    if step_s <= 0 or snapshot_s <= 0:
        return current
    needed = math.ceil(max(snapshot_s / budget, MIN_INTERVAL_S) / step_s)
    # Ranks hear of a change at different moments, which can void a snapshot: so change rarely.
    if current is not None and needed <= current <= 1.5 * needed:
        return current
    return int(1.2 * needed)
