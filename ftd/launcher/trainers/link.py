"""The launcher's end of one trainer's socket."""

import os
from collections.abc import Callable
from contextlib import suppress

import trio

from ftd.cell import Notifier
from ftd.launcher.context import LauncherContext
from ftd.launcher.snapshots.buffers import HeldFile, Slot
from ftd.launcher.snapshots.hashing import digest
from ftd.launcher.snapshots.shared_memory import OutOfMemory
from ftd.launcher.trainers.restore import RestoreFailed, Restorer
from ftd.protocol.channel import Channel
from ftd.protocol.framing import Disconnected
from ftd.protocol.job.progress import STAGES, Stage
from ftd.protocol.snapshots import FileInfo
from ftd.protocol.trainer import (
    Denied,
    FromTrainer,
    Lease,
    Leased,
    Notice,
    Offer,
    Protected,
    Raised,
    Read,
    Readable,
    Rescue,
    Restored,
    Sealed,
    Vetoed,
)


class TrainerLink:
    def __init__(
        self,
        channel: Channel,
        local_rank: int,
        host: LauncherContext,
        restorer: Restorer,
        changed: Notifier,
        on_raised: Callable[[Raised], None],
        on_sealed: Callable[[Sealed], None],
    ) -> None:
        self.local_rank = local_rank
        self.connected = True
        self.restored = self.can_rescue = self.sealing = self.has_exited = False
        self.slowest_snapshot_s = 0.0
        self.offer: Offer | None = None
        self.rescuing: Slot | None = None
        self._channel, self._buffers, self._restorer = channel, host.buffers, restorer
        self._host = host
        self._changed, self._on_raised, self._on_sealed = changed, on_raised, on_sealed
        self._lease: Slot | None = None
        self._leasing = trio.CancelScope()
        self._stage: Stage = "save"  # it begins with its restore
        self._stage_file: int | None = None  # while the trainer is connected

    @property
    def stage(self) -> Stage:
        if self._stage_file is not None and (told := os.pread(self._stage_file, 1, 0)):
            return STAGES[told[0] % len(STAGES)]
        return self._stage

    async def send(self, message: object, descriptor: int | None = None) -> None:
        with suppress(Disconnected):  # `serve` hears of it too
            await self._channel.send(message, descriptor)

    async def serve(self) -> None:
        stage_file = self._stage_file = os.memfd_create("ftd-stage")
        try:
            async with trio.open_nursery() as nursery:
                try:
                    await self.send(await self._restorer.point(), stage_file)
                except RestoreFailed as error:
                    await self.send(Denied(error.kind, str(error)))
                while True:
                    await self._handle(await self._channel.receive(FromTrainer), nursery)
                    self._changed.fire()
        finally:
            self.connected, self._stage, self._stage_file = False, self.stage, None
            os.close(stage_file)
            self._changed.fire()

    async def _handle(self, message: FromTrainer, nursery: trio.Nursery) -> None:
        match message:
            case Read(name, ranges):
                try:
                    file = await self._restorer.read(name, ranges)
                except RestoreFailed as error:
                    await self.send(Denied(error.kind, str(error)))
                else:
                    await self.send(Readable(file.offset, file.info.size), file.region.fd)
            case Restored(can_rescue):
                self.restored, self.can_rescue = True, can_rescue
            case Notice(cause):
                self._host.notices.add(cause)
            case Protected(protection) if self.local_rank == 0:
                self._host.update_facts(protection=protection)
            case Lease(size):
                self.give_back()
                self._leasing = trio.CancelScope()
                nursery.start_soon(self._grant, size, self._leasing)
            case Sealed():
                await self._seal(message)
            case Offer():
                if not message.writing:
                    self.give_back()
                self.offer = message
            case Vetoed():
                self.give_back()
            case Raised():
                self._on_raised(message)

    def give_back(self) -> None:
        """Only once the trainer has said that it is not writing, or is dead."""
        self._leasing.cancel()
        for slot in (self._lease, self.rescuing):
            if slot is not None:
                self._buffers.release(slot)
        self._lease = self.rescuing = None

    async def _grant(self, size: int, scope: trio.CancelScope) -> None:
        try:
            with scope:
                slot = await self._buffers.lease(self.local_rank, size)
                if scope.cancel_called:
                    self._buffers.release(slot)
                    return
                self._lease = slot
        except OutOfMemory as error:
            await self.send(Denied("host", str(error)))
        else:
            if not scope.cancelled_caught:
                await self.send(self._describe(slot), slot.region.fd)

    def _describe(self, slot: Slot) -> Leased:
        return Leased(slot.id, slot.region.size, self._buffers.slot_ids(self.local_rank))

    async def rescue(self, share: int) -> None:
        """Has the frozen trainer copy one local rank's share of the state it offered."""
        assert self.offer is not None
        slot = self.rescuing = await self._buffers.lease(
            share, self.offer.sizes[share], urgent=True
        )
        await self.send(Rescue(share, self._describe(slot)), slot.region.fd)
        await self._changed.until(lambda: self.rescuing is None or not self.connected)

    async def _seal(self, sealed: Sealed) -> None:
        slot = self.rescuing or self._lease
        if slot is None or slot.id != sealed.slot:
            raise Disconnected("the trainer sealed a slot that it did not hold")
        self.sealing = True
        self.slowest_snapshot_s = max(self.slowest_snapshot_s, sealed.took_s)
        try:
            files = []
            for extent in sealed.contents.extents:
                view = slot.region.view[extent.offset : extent.offset + extent.size]
                info = FileInfo(extent.name, extent.size, await digest(view))
                files.append(HeldFile(info, slot.region, extent.offset, sealed.contents.digests))
            self._lease = self.rescuing = None
            self._host.audits.add(sealed.snapshot, sealed.contents.key_digests)
            self._buffers.add(sealed.snapshot, sealed.contents.layout, slot, files)
            self._on_sealed(sealed)
        finally:
            self.sealing = False
