"""A launcher's snapshots: its own slots, its neighbour's replicas, and their upload."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ftd.core.snapshots import must_keep
from ftd.protocol.job import Holding, UploadOrder, UploadProgress
from ftd.protocol.snapshots import FileInfo, SnapshotId, StoredFile, rank_file

if TYPE_CHECKING:
    from ftd.sim.host import Host

SLOTS = 3
REPLICA_S = 0.01
UPLOAD_RETRY_S = 1.0


def digest(snapshot: SnapshotId, name: str) -> bytes:
    """Stands for a file's contents."""
    return f"{snapshot.generation}/{snapshot.step}/{snapshot.final:d}/{name[:-12]}".encode()


class Buffers:
    def __init__(self, host: "Host") -> None:
        self._host = host
        self.slots: dict[SnapshotId, Holding] = {}
        self.replicas: dict[SnapshotId, Holding] = {}

    def _spare(self, snapshots: Iterable[SnapshotId]) -> list[SnapshotId]:
        orders = self._host.orders
        return sorted(s for s in snapshots if not must_keep(s, orders.keep, orders.generation))

    def seal(self, own: Holding, neighbour: "Host") -> bool:
        if own.snapshot not in self.slots and len(self.slots) == SLOTS:
            if not (spare := self._spare(self.slots)):
                return False
            del self.slots[spare[0]]
        self.slots[own.snapshot] = own
        self._tell()
        host = self._host
        if neighbour is not host and host.cluster.carries_data(host, neighbour):
            neighbour.later(REPLICA_S, neighbour.buffers.hold_replica, replace(own, shared=False))
        return True

    def hold_replica(self, replica: Holding) -> None:
        for snapshot in self._spare(self.replicas):
            del self.replicas[snapshot]
        if len(self.replicas) < SLOTS:
            self.replicas[replica.snapshot] = replica
        self._tell()

    def _tell(self) -> None:
        holdings = dict(self.replicas)
        for snapshot, own in self.slots.items():
            replicated = holdings[snapshot].ranks if snapshot in holdings else ()
            holdings[snapshot] = replace(own, ranks=own.ranks + replicated)
        self._host.tell(holdings=tuple(holdings.values()))

    def holding(self, snapshot: SnapshotId) -> Holding | None:
        return next((h for h in self._host.facts.holdings if h.snapshot == snapshot), None)

    def _holds(self, order: UploadOrder) -> bool:
        holding = self.holding(order.snapshot)
        ranks = set(map(rank_file, holding.ranks)) if holding else set()
        shared = holding is not None and holding.shared
        return all(shared if name.startswith("shared") else name in ranks for name in order.files)

    def upload(self, order: UploadOrder) -> None:
        host, cluster = self._host, self._host.cluster
        if order != host.orders.upload:
            return
        if not self._holds(order):
            host.tell(upload=UploadProgress(order, (), "no longer in memory", hopeless=True))
        elif not host.store.works or cluster.store_full:
            host.later(UPLOAD_RETRY_S, self.upload, order)
            host.tell(upload=UploadProgress(order, (), "no space left"))
        else:
            files = {name: digest(order.snapshot, name) for name in order.files}
            cluster.upload(order.folder, files)
            poisoned = order.snapshot.step >= cluster.script.nonfinite_from
            nonfinite = ("model.0.weight",) * poisoned
            stored = (StoredFile(FileInfo(name, 1, files[name]), nonfinite) for name in files)
            host.tell(upload=UploadProgress(order, tuple(stored)))
