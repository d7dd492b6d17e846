"""The launcher's end of one trainer's socket."""

import os
from contextlib import suppress

import trio

from ftd.core.detection.signal_blame import is_hosts_signal
from ftd.launcher.context import LauncherContext
from ftd.launcher.snapshots.buffers import HeldFile, Slot
from ftd.launcher.snapshots.shared_memory import OutOfMemory
from ftd.launcher.trainers.failures import FailureReporter
from ftd.launcher.trainers.replication import Replicator
from ftd.launcher.trainers.restore import RestoreFailed, Restorer
from ftd.linux import memfd_create
from ftd.protocol import trainer as wire
from ftd.protocol.channel import Channel
from ftd.protocol.framing import Disconnected
from ftd.protocol.job.progress import STAGES, Stage
from ftd.protocol.snapshots import FileInfo
from ftd.store.digests import digest
from ftd.tasks import Notifier


class TrainerLink:
    """Serves one trainer that uses the hooks: its restore, its snapshots and its rescue."""

    def __init__(
        self,
        channel: Channel,
        local_rank: int,
        context: LauncherContext,
        restorer: Restorer,
        replicator: Replicator,
        failures: FailureReporter,
        changed: Notifier,
        heartbeat: bool,
        set_up_in: int,
    ) -> None:
        """With `heartbeat`, the script restores and saves by itself."""
        self.local_rank = local_rank
        self.cancel_scope = trio.CancelScope()  # around `serve`
        self.connected = True
        self.ended = trio.Event()
        self.restored = self.can_rescue = self.sealing = self.has_exited = False
        self.told_at: int | None = None  # the step at which `heartbeat()` returned True
        self.went_on = False  # training, after that
        self._heartbeat, self._set_up_in = heartbeat, set_up_in
        self.slowest_snapshot_s = 0.0
        self.offer: wire.Offer | None = None
        self.rescuing: Slot | None = None
        self.channel, self._context, self._buffers = channel, context, context.buffers
        self._restorer, self._replicator = restorer, replicator
        self._failures, self._changed = failures, changed
        self._lease: Slot | None = None
        self._leasing = trio.CancelScope()
        self._stage: Stage = "save"  # it begins with its restore
        self._stage_file: int | None = None  # while the trainer is connected

    @property
    def stage(self) -> Stage:
        """What the trainer is doing. It writes that to a shared byte, which needs no message."""
        if self._stage_file is not None and (told := os.pread(self._stage_file, 1, 0)):
            return STAGES[told[0] % len(STAGES)]
        return self._stage

    async def send(self, message: object, descriptor: int | None = None) -> None:
        with suppress(Disconnected):  # `serve` hears of it too
            await self.channel.send(message, descriptor)

    async def serve(self) -> None:
        """Sends the restore point, then handles messages until the connection ends."""
        stage_file = self._stage_file = memfd_create("ftd-stage")
        try:
            async with trio.open_nursery() as nursery:
                try:
                    nothing = wire.RestorePoint(0, None)
                    point = nothing if self._heartbeat else await self._restorer.point()
                    await self.send(point, stage_file)
                except RestoreFailed as error:
                    await self.send(wire.Denied(error.kind, str(error)))
                while True:
                    await self._handle(await self.channel.receive(wire.FromTrainer), nursery)
                    self._changed.fire()
        finally:
            self.connected, self._stage, self._stage_file = False, self.stage, None
            os.close(stage_file)
            self.ended.set()
            self._changed.fire()

    async def _handle(self, message: wire.FromTrainer, nursery: trio.Nursery) -> None:
        match message:
            case wire.Read(name, ranges):
                try:
                    file = await self._restorer.read(name, ranges)
                except RestoreFailed as error:
                    await self.send(wire.Denied(error.kind, str(error)))
                else:
                    await self.send(wire.Readable(file.offset, file.info.size), file.region.fd)
            case wire.Restored(can_rescue):
                self.restored, self.can_rescue = True, can_rescue
            case wire.Notice(cause):
                self._context.notices.add(cause)
            case wire.Protected(protection) if self.local_rank == 0:
                self._context.update_facts(protection=protection)
            case wire.Lease():
                self.release_slots()
                self._leasing = trio.CancelScope()
                nursery.start_soon(self._grant, message, self._leasing)
            case wire.Sealed():
                await self._seal(message)
            case wire.Offer():
                if not message.writing:
                    self.release_slots()
                self.offer = message
            case wire.Vetoed():
                self.release_slots()
            case wire.ToldToSave(step):
                self.told_at = step
                await self.send(message)
            case wire.WentOn():
                self.went_on = True
            case wire.Recorded(data):
                self._context.peers.recordings.add(self._set_up_in, self.local_rank, data)
            case wire.Raised(kind):
                if not is_hosts_signal(kind, bool(self._context.facts.value.exiting)):
                    self._failures.add_raised(self.local_rank, message)

    def release_slots(self) -> None:
        """Takes back the trainer's slots. It must have said that it is not writing, or be dead."""
        self._leasing.cancel()
        for slot in (self._lease, self.rescuing):
            if slot is not None:
                self._buffers.release(slot)
        self._lease = self.rescuing = None

    async def _grant(self, lease: wire.Lease, scope: trio.CancelScope) -> None:
        has_peers = self._replicator.has_target
        self._buffers.forecast.expect(self.local_rank, lease.pinned, lease.replicated, has_peers)
        try:
            with scope:
                slot = await self._buffers.lease(
                    self.local_rank, lease.size, numa_node=lease.numa_node
                )
                if scope.cancel_called:
                    self._buffers.release(slot)
                    return
                self._lease = slot
        except OutOfMemory as error:
            await self.send(wire.Denied("host", str(error)))
        else:
            if not scope.cancelled_caught:
                await self.send(self._leased(slot), slot.region.fd)

    def _leased(self, slot: Slot) -> wire.Leased:
        return wire.Leased(slot.id, slot.region.size, self._buffers.slot_ids(self.local_rank))

    async def rescue(self, share: int) -> None:
        """Has the frozen trainer copy one local rank's share of the state it offered."""
        assert self.offer is not None
        size = self.offer.sizes[share]
        slot = self.rescuing = await self._buffers.lease(share, size, urgent=True)
        await self.send(wire.Rescue(share, self._leased(slot)), slot.region.fd)
        await self._changed.until(lambda: self.rescuing is None or not self.connected)

    async def _seal(self, sealed: wire.Sealed) -> None:
        """Hashes the files that the trainer has written, and adds them to their snapshot."""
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
            self._context.key_digests.add(sealed.snapshot, sealed.contents.key_digests)
            self._buffers.add(sealed.snapshot, sealed.contents.layout, slot, files)
            self._replicator.add(self.local_rank, sealed)
        finally:
            self.sealing = False
