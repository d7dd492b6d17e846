"""Writes one rank's files into a buffer."""

import gc
import threading
from collections.abc import Callable, Iterator, Mapping, MutableSet
from contextlib import contextmanager

import torch

from ftd.protocol.snapshots import Contents, Extent, rank_of
from trainer_hooks.internals import local_data
from trainer_hooks.state.encoding.files import STRUCTURE_KEY, stored_data
from trainer_hooks.state.encoding.values import Role
from trainer_hooks.state.entries.inventory import SHARED_STRUCTURE, Encoded
from trainer_hooks.state.interface import StateError
from trainer_hooks.state.snapshot.buffer import Buffer
from trainer_hooks.state.snapshot.copier import Copier, Copy
from trainer_hooks.state.snapshot.digests import (
    TensorDigests,
    compared_leaves,
    summarise,
    tensor_digest,
)
from trainer_hooks.state.snapshot.plan import Plan
from trainer_hooks.state.snapshot.unchanged import UnchangedTensors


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
    plan: Plan, encoded: Encoded, local_rank: int, buffer: Buffer, unchanged: Mapping[str, int]
) -> tuple[tuple[Extent, ...], list[Copy]]:
    """Writes the headers and structures of a share. Returns its files, and the copies to do.

    Those leave out the tensors that the buffer holds already, with the digests in `unchanged`.
    """
    share, memory = plan.share(local_rank), buffer.memory
    if buffer.size < share.nbytes:
        raise StateError(f"the snapshot needs {share.nbytes} bytes; the buffer has {buffer.size}")
    structures = {None: b"", STRUCTURE_KEY: SHARED_STRUCTURE}
    extents = []
    for file, offset in share.files:
        structure = structures.get(file.structure_key, encoded.structure)
        extents.append(Extent(file.name, offset, file.write_frame(memory[offset:], structure)))

    def make_views() -> list[tuple[str, torch.Tensor]]:
        return [(plan.keys[plan.leaf_index[c.key]], c.view(memory, at)) for c, at in share.chunks]

    views = buffer.views(share, make_views)
    kept = buffer.holds = {k: held for k, held in buffer.holds.items() if unchanged.get(k) == held}
    copies = []
    for (chunk, _), view in zip(share.chunks, views, strict=True):
        leaf = encoded.leaves[plan.leaf_index[chunk.key]]
        if leaf.key not in kept:
            copies.append(Copy(view, stored_data(local_data(leaf.tensor)), leaf))
    return tuple(extents), copies


class Completion:
    """The rest of a snapshot's work. The first thread to call it does it, and others wait."""

    def __init__(self, finish: Callable[[], Contents]) -> None:
        self._finish: Callable[[], Contents] | None = finish
        self._lock = threading.Lock()
        self._outcome: Contents | Exception

    def __call__(self) -> Contents:
        self.settle()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def settle(self) -> None:
        """Returns once the snapshot reads nothing more of the state."""
        with self._lock:
            if self._finish is not None:
                try:
                    self._outcome = self._finish()
                except Exception as error:
                    self._outcome = error
                self._finish = None


class Capture:
    """The state at a boundary, to be written before training goes on."""

    def __init__(
        self,
        plan: Plan,
        encoded: Encoded,
        copier: Copier,
        unchanged: UnchangedTensors,
        is_stale: Callable[[], bool],
        under_way: MutableSet[Completion],
    ) -> None:
        self._under_way = under_way
        self._plan, self._encoded, self._local_rank = plan, encoded, plan.place.local_rank
        self._copier, self._unchanged, self._is_stale = copier, unchanged, is_stale
        share = plan.share(self._local_rank)
        self.nbytes = share.nbytes
        self.own_bytes = sum(f.fixed_bytes for f, _ in share.files if rank_of(f.name) is not None)

    @property
    def state_bytes(self) -> int:
        tensors = sum(local_data(leaf.tensor).nbytes for leaf in self._encoded.leaves)
        return tensors + len(self._encoded.structure)

    @collector_paused()
    def write(self, buffer: Buffer, final: bool = False) -> Callable[[], Contents]:
        """Starts the copies into `buffer`, and returns a function that waits for them.

        That function may be called from any thread, and must have ended before the next `write`. It
        raises TornCapture if the snapshot is void, which a `final` one never is.
        """
        if self._is_stale():
            raise StateError("an optimizer has stepped since this snapshot was prepared")
        self._copier.fence()
        with self._copier.charged():
            completion = Completion(self._write(buffer, final))
        self._under_way.add(completion)
        return completion

    def _write(self, buffer: Buffer, final: bool) -> Callable[[], Contents]:
        plan, encoded = self._plan, self._encoded
        review = self._unchanged.review(encoded.leaves, final)
        extents, laid_out = lay_out(plan, encoded, self._local_rank, buffer, review.expected)
        kept, copies, copied = buffer.holds, [], {}
        for target, source, leaf, _ in laid_out:
            assert leaf is not None
            # The digest of a watched tensor is of this moment, and so must its copy be.
            can_wait = leaf.role is Role.TRAINED and leaf.key not in review.watched
            copies.append(Copy(target, source, leaf, can_wait and not final))
            copied[leaf.key] = target
        live = {key: data for key, data in review.on_host.items() if key not in copied}
        wanted = {leaf.key: leaf for leaf in compared_leaves(plan, encoded)} | review.watched
        leaves = [leaf for key, leaf in wanted.items() if key not in live]
        digests = TensorDigests(leaves, copied, use_device=True)
        wait = self._copier.start(copies + digests.copies)

        def finish() -> Contents:
            wait()
            values = digests.finish()
            values |= {key: tensor_digest(data, data.is_cpu) for key, data in live.items()}
            self._unchanged.confirm(review, values)
            buffer.holds = kept | {key: values[key] for key in copied if key in review.watched}
            return Contents(plan.layout, extents, *summarise(plan, encoded, values))

        return finish
