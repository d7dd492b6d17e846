"""Which snapshots the job's hosts hold between them, and which one to restore."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from ftd.core.ledger import descends
from ftd.protocol.job import Holding, Report
from ftd.protocol.records import Checkpoint, Holder, JobState, Member, Restore, View
from ftd.protocol.snapshots import Layout, SnapshotId


@dataclass
class Stock:
    """One snapshot, across hosts."""

    snapshot: SnapshotId
    layout: Layout
    holders: list[tuple[Member, Holding]] = field(default_factory=list)
    shared_copies: int = 0
    dissenter: Member | None = None  # whose state is laid out differently

    @cached_property
    def copies(self) -> dict[int, int]:
        """Of each rank's file. Counted on demand, as most turns ask it of no snapshot."""
        return Counter(chain.from_iterable([holding.ranks for _, holding in self.holders]))

    @property
    def whole(self) -> bool:
        return self.usable(None, partial=False)

    def usable(self, world_size: int | None, partial: bool = True) -> bool:
        """Whether a job of this size (None: of any size) can go on from it."""
        if self.dissenter or not self.shared_copies:
            return False
        if len(self.copies) == self.layout.world_size:
            return True
        if not partial or self.layout.sharded:
            return False
        # A lost rank's random streams can be replaced. Its PerRank objects cannot, though they
        # are owed to nobody once the job changes size.
        return not self.layout.per_rank or world_size not in (None, self.layout.world_size)

    def survives_any_host(self, hosts: int) -> bool:
        return (
            self.shared_copies >= hosts
            and self.whole
            and min(self.copies.values()) >= min(hosts, 2)
        )


def take_stock(state: JobState, reports: Iterable[Report]) -> dict[SnapshotId, Stock]:
    stocks: dict[SnapshotId, Stock] = {}
    for report in reports:
        for holding in report.facts.holdings:
            stock = stocks.get(holding.snapshot)
            if stock is None:
                stock = stocks[holding.snapshot] = Stock(holding.snapshot, holding.layout)
            if holding.layout != stock.layout:
                stock.dissenter = report.member
                continue
            stock.holders.append((report.member, holding))
            stock.shared_copies += holding.shared
    return {snapshot: stock for snapshot, stock in stocks.items() if descends(state, snapshot)}


def choose_restore(
    view: View,
    stocks: dict[SnapshotId, Stock],
    checkpoints: Iterable[Checkpoint],
    world_size: int | None,
    before: SnapshotId | None = None,
) -> Restore | None:
    """The newest state that all ranks can get, from memory or the store."""
    current = view.generation.restore if view.generation else None
    stored = {c.snapshot: Restore(c.snapshot, c.folder) for c in checkpoints}
    if current and current.folder and not any(snapshot > current.snapshot for snapshot in stored):
        stored[current.snapshot] = Restore(current.snapshot, current.folder, current.origin)
    held = {snapshot for snapshot, stock in stocks.items() if stock.usable(world_size)}
    # The job has built on its restore point whatever that lacked then, but it must lack no more.
    if current and current.layout and (base_stock := stocks.get(current.snapshot)):
        had = {rank for holder in current.holders for rank in holder.ranks}
        if base_stock.usable(0) and had <= base_stock.copies.keys():
            held.add(current.snapshot)
    choices = [s for s in stored.keys() | held if before is None or s < before]
    if not choices:
        return None
    snapshot = max(choices)
    base, stock = stored.get(snapshot, Restore(snapshot)), stocks.get(snapshot)
    if stock is None:
        return base
    holders = tuple(Holder(m.nonce, m.address, h.shared, h.ranks) for m, h in stock.holders)
    layout = stock.layout if stock.whole or not base.folder else None
    return Restore(snapshot, base.folder, base.origin, holders, layout)
