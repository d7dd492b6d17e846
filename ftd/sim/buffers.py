"""A launcher's snapshots: its own slots, its neighbour's replicas, and their upload."""

import zlib
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ftd.core.checkpoint import slots
from ftd.protocol.consistency import Digest, Digests, Section, merge_digests
from ftd.protocol.job.facts import Holding, UploadOrder, UploadProgress
from ftd.protocol.snapshots import FileInfo, SnapshotId, StoredFile, rank_file

if TYPE_CHECKING:
    from ftd.sim.host import Host

REPLICA_WAIT_S = 5.0  # for a slot
UPLOAD_RETRY_S = 1.0


def digest(snapshot: SnapshotId, name: str) -> bytes:
    """Stands for a file's contents."""
    return f"{snapshot.generation}/{snapshot.step}/{snapshot.final:d}/{name[:-12]}".encode()


def digests_of(
    sections: dict[Section, str], ranks: tuple[int, ...], differing: Collection[Section]
) -> Digests:
    """As the hooks give them, for tensors too large to save on every rank unasked."""
    digests = [Digest(s, zlib.crc32(words.encode()), ranks) for s, words in sections.items()]
    large = (d for d in digests if d.section.kind in ("synced", "weights"))
    assumed = tuple(d for d in large if d.section.whole not in differing)
    return Digests(assumed, tuple(d for d in digests if d not in assumed))


@dataclass(eq=False)
class Slot:
    size: int
    ready_at: float  # when it has been allocated
    leased: bool = True
    holding: Holding | None = None


class Buffers:
    """`ftd.core.checkpoint.slots` decides what is recycled, as it does for the launcher."""

    def __init__(self, host: "Host") -> None:
        self._host = host
        self._own: list[Slot] = []
        self._replicas: list[Slot] = []
        self._arrivals: deque[tuple[Holding, float]] = deque(maxlen=slots.SLOTS)
        self.lease: Slot | None = None  # the trainers'
        self._wanted: int | None = None

    def ask(self, size: int) -> None:
        if self._wanted is None:
            self.give_back()
            self._wanted = size
            self.serve()

    def give_back(self) -> None:
        if self.lease:
            self.lease.leased = False
        self.lease = self._wanted = None

    def serve(self) -> None:
        """Hands slots to those who wait, whenever one may have come free."""
        if self._wanted is not None and (slot := self._lease(self._own, self._wanted)):
            self.lease, self._wanted = slot, None
        while self._arrivals:
            replica, until = self._arrivals[0]
            if self._host.cluster.now <= until:
                if not (slot := self._lease(self._replicas, 0)):
                    return
                self._fill(self._replicas, slot, replica)
            self._arrivals.popleft()

    def _lease(self, lane: list[Slot], size: int, rescuing: bool = False) -> Slot | None:
        host = self._host
        if len(lane) == slots.SLOTS and all(slot.leased or slot.holding for slot in lane):
            held = {slot.holding.snapshot: slot.holding.shared for slot in lane if slot.holding}
            training = host.facts.trainers == "running"
            spent = slots.to_recycle(
                held, host.orders.retention, host.orders.generation, training, rescuing
            )
            if spent is None:
                return None
            for slot in self._own + self._replicas:
                if slot.holding and slot.holding.snapshot == spent:
                    slot.holding = None
            self._tell()
        for slot in [slot for slot in lane if not (slot.leased or slot.holding)]:
            if slot.size >= size:
                slot.leased = True
                return slot
            lane.remove(slot)
        lane.append(Slot(size, host.cluster.now + host.cluster.script.allocate_s))
        return lane[-1]

    def seal(self, own: Holding, neighbour: "Host") -> None:
        slot, self.lease, host = self.lease, None, self._host
        assert slot is not None
        self._fill(self._own, slot, own)
        if neighbour is not host and host.cluster.carries_data(host, neighbour):
            delay = host.cluster.script.replica_s
            neighbour.later(delay, neighbour.buffers.hold_replica, replace(own, shared=False))

    def rescue(self, own: Holding, neighbour: "Host") -> None:
        self.give_back()
        self.lease = self._lease(self._own, own.size, rescuing=True)
        if self.lease:
            self.seal(own, neighbour)

    def hold_replica(self, replica: Holding) -> None:
        self._arrivals.append((replica, self._host.cluster.now + REPLICA_WAIT_S))
        self.serve()

    def _fill(self, lane: list[Slot], slot: Slot, holding: Holding) -> None:
        slot.leased = False
        if not any(s.holding and s.holding.snapshot == holding.snapshot for s in lane):
            slot.holding = holding
            self._tell()

    def _held(self) -> dict[SnapshotId, Holding]:
        held = {slot.holding.snapshot: slot.holding for slot in self._replicas if slot.holding}
        for own in filter(None, (slot.holding for slot in self._own)):
            if replica := held.get(own.snapshot):
                digests = merge_digests([own.digests, replica.digests])
                own = replace(own, ranks=own.ranks + replica.ranks, digests=digests)
            held[own.snapshot] = own
        return held

    def _tell(self) -> None:
        retention, generation = self._host.orders.retention, self._host.orders.generation
        offered = (
            h
            for s, h in sorted(self._held().items())
            if not slots.is_void(s, retention, generation)
        )
        self._host.tell(holdings=tuple(offered))

    def holding(self, snapshot: SnapshotId) -> Holding | None:
        return self._held().get(snapshot)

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
            host.tell(upload=UploadProgress(order, (), "no longer in memory", permanent=True))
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
