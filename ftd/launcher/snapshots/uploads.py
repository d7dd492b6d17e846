"""Writes this host's part of a checkpoint, straight from the buffers."""

from collections.abc import Callable

import trio
from msgspec.structs import replace

from ftd.cell import Cell
from ftd.launcher.snapshots.buffers import Buffers
from ftd.protocol.job.facts import UploadOrder, UploadProgress
from ftd.protocol.job.launcher import Orders
from ftd.protocol.snapshots import StoredFile
from ftd.store.base import Conflict, Corrupt, Store, StoreError
from ftd.store.checkpoints import upload_file

FILES_AT_ONCE = 4
RETRY_S = 1


async def follow_uploads(
    store: Store,
    buffers: Buffers,
    orders: Cell[Orders],
    report: Callable[[UploadProgress | None], None],
) -> None:
    while True:
        order = (await orders.until(lambda orders: orders.upload)).upload
        assert order is not None
        await _Upload(store, buffers, replace(order, files=()), report).run(orders)
        report(None)


class _Upload:
    """For one folder. Files are added to the order as other hosts are lost."""

    def __init__(
        self,
        store: Store,
        buffers: Buffers,
        order: UploadOrder,
        report: Callable[[UploadProgress], None],
    ) -> None:
        self._store, self._buffers, self._order, self._report = store, buffers, order, report
        self._stored: list[StoredFile] = []
        self._errors: dict[str, str] = {}
        self._permanent = False
        self._room = trio.Semaphore(FILES_AT_ONCE)

    async def run(self, orders: Cell[Orders]) -> None:
        async with trio.open_nursery() as nursery:
            while (order := orders.value.upload) and order.folder == self._order.folder:
                added = [name for name in order.files if name not in self._order.files]
                self._order = replace(order, files=(*self._order.files, *added))
                for name in added:
                    nursery.start_soon(self._write, name)
                self._publish()
                await orders.until(lambda orders: orders.upload != order)
            nursery.cancel_scope.cancel()

    async def _write(self, name: str) -> None:
        snapshot = self._order.snapshot
        async with self._room:
            while not self._permanent:
                try:
                    if (file := self._buffers.file(snapshot, name)) is None:
                        raise Corrupt(f"{name} is no longer in memory")
                    with self._buffers.reading(snapshot):
                        stored = await upload_file(
                            self._store, self._order.folder, file.info, file.view
                        )
                        self._stored.append(stored)
                        self._errors.pop(name, None)
                        self._publish()
                        return
                except StoreError as error:
                    if isinstance(error, Corrupt):
                        self._buffers.discard_file(snapshot, name)
                    self._errors[name] = str(error)
                    self._permanent |= isinstance(error, Corrupt | Conflict)
                    self._publish()
                    await trio.sleep(RETRY_S)

    def _publish(self) -> None:
        error = next(iter(self._errors.values()), "")
        self._report(UploadProgress(self._order, tuple(self._stored), error, self._permanent))
