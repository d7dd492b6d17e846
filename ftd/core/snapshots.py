"""The coordinator's account of which memory snapshots are complete, and which never will be."""

from collections.abc import Iterable
from itertools import groupby

from ftd.core.inventory import Stock
from ftd.protocol.job import Keep
from ftd.protocol.records import Generation
from ftd.protocol.snapshots import SnapshotId

# An incomplete snapshot is given up once nothing has been added to it for this long.
VOID_AFTER_S = 2.0
SLOWEST_TRANSFER = 50e6  # bytes a second


def newest(*snapshots: SnapshotId | None) -> SnapshotId | None:
    return max((snapshot for snapshot in snapshots if snapshot is not None), default=None)


class Completion:
    """For one generation."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self.complete = generation.restore.snapshot if generation.restore else None
        self.void_through: SnapshotId | None = None
        self._grew: dict[SnapshotId, tuple[int, float]] = {}

    def adopt(self, keeps: Iterable[Keep]) -> None:
        """Hosts have acted on what an earlier coordinator told them."""
        for keep, _ in groupby(keeps):  # nearly all are equal
            self.complete = newest(self.complete, keep.complete)
            self.void_through = newest(self.void_through, keep.void_through)

    def update(
        self, stocks: dict[SnapshotId, Stock], reached: int, now: float, may_void: bool, hurry: bool
    ) -> None:
        """`hurry` is for when ranks are waiting for a slot for their last snapshot."""
        settled = newest(self.complete, self.void_through)
        grew = {}
        for snapshot in sorted(stocks):
            if snapshot.generation != self._generation.number or (settled and snapshot <= settled):
                continue
            stock = stocks[snapshot]
            if stock.survives_any_host(len(self._generation.members)):
                self.complete = snapshot
                continue
            files = stock.shared_copies + sum(len(holding.ranks) for _, holding in stock.holders)
            had, since = self._grew.get(snapshot, (files, now))
            grew[snapshot] = (files, since if files == had else now)
            size = 0 if hurry else max(holding.size for _, holding in stock.holders)
            overdue = now - grew[snapshot][1] > VOID_AFTER_S + size / SLOWEST_TRANSFER
            # Ranks train on past a final snapshot only if its flush was called off.
            if overdue and may_void and (not snapshot.final or snapshot.step < reached):
                self.void_through = snapshot
        self._grew = grew


def must_keep(snapshot: SnapshotId, keep: Keep, generation: int) -> bool:
    """A launcher's side of the rule. A replica may be of a generation that it has yet to see."""
    if snapshot in (keep.complete, keep.saving):
        return True
    settled = newest(keep.complete, keep.void_through)
    return snapshot.generation >= generation and (settled is None or snapshot > settled)
