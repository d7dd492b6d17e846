"""Writes one rank's files into a buffer."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ftd.protocol.snapshots import Contents, Extent
from trainer_hooks.internals import local_data
from trainer_hooks.state.encoding.files import STRUCTURE_KEY, stored_data
from trainer_hooks.state.entries.inventory import SHARED_STRUCTURE, Encoded
from trainer_hooks.state.interface import StateError
from trainer_hooks.state.snapshot.buffer import Buffer
from trainer_hooks.state.snapshot.copier import Copier, Copy
from trainer_hooks.state.snapshot.digests import start_digests
from trainer_hooks.state.snapshot.plan import Plan


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keeps Python's cycle collector off during a snapshot or a restore.

    Thousands of short-lived lists would soon set off a full collection, which takes 0.1 s with
    torch loaded.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def lay_out(
    plan: Plan, encoded: Encoded, local_rank: int, buffer: Buffer, *, use_device: bool = True
) -> tuple[list[Copy], Callable[[], Contents]]:
    """Writes the headers and structures of a share.

    Returns the copies that complete it, and a function for when they are done.
    """
    share, memory = plan.share(local_rank), buffer.memory
    if buffer.size < share.nbytes:
        raise StateError(f"the snapshot needs {share.nbytes} bytes; the buffer has {buffer.size}")
    buffer.wait_for_copies()
    structures = {None: b"", STRUCTURE_KEY: SHARED_STRUCTURE}
    extents = []
    for file, offset in share.files:
        structure = structures.get(file.structure_key, encoded.structure)
        extents.append(Extent(file.name, offset, file.write_frame(memory[offset:], structure)))
    views = buffer.views(share, lambda: [chunk.view(memory, at) for chunk, at in share.chunks])
    copies = []
    for (chunk, _), view in zip(share.chunks, views, strict=True):
        leaf = encoded.leaves[plan.leaf_index[chunk.key]]
        copies.append(Copy(view, stored_data(local_data(leaf.tensor)), leaf))
    if local_rank != plan.place.local_rank:  # digests go with a rank's own file
        return copies, lambda: Contents(plan.layout, tuple(extents))
    digests = start_digests(plan, encoded, share, memory, use_device=use_device)
    return copies, lambda: Contents(plan.layout, tuple(extents), *digests())


class Capture:
    """The state at a boundary, to be written before training goes on."""

    def __init__(
        self, plan: Plan, encoded: Encoded, copier: Copier, is_stale: Callable[[], bool]
    ) -> None:
        self._plan, self._encoded, self._local_rank = plan, encoded, plan.place.local_rank
        self._copier, self._is_stale = copier, is_stale
        self.nbytes = plan.share(self._local_rank).nbytes

    @property
    def state_bytes(self) -> int:
        tensors = sum(local_data(leaf.tensor).nbytes for leaf in self._encoded.leaves)
        return tensors + len(self._encoded.structure)

    @collector_paused()
    def write(self, buffer: Buffer) -> Callable[[], Contents]:
        """Starts the copies into `buffer`, and returns a function that waits for them.

        That function may be called from any thread, and may raise TornCapture.
        """
        if self._is_stale():
            raise StateError("an optimizer has stepped since this snapshot was prepared")
        copies, contents = lay_out(self._plan, self._encoded, self._local_rank, buffer)
        wait = self._copier.start(copies, buffer)

        def finish() -> Contents:
            wait()
            return contents()

        return finish
