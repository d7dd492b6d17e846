"""What a framework's trainer, which runs the loop for its script, says under `--in-place`."""

from typing import NamedTuple


class LoopOwner(NamedTuple):
    """Reasons in the framework's terms, as its user has no `attempt()` or `run.rank` to change."""

    rank_0_stays: str  # why no other process may become rank 0
    outside_attempt: str  # why a fault outside `attempt()` restarts the job
    spoilt: str  # what it means to the script that a step runs again
