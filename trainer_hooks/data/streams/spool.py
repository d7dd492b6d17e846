"""Carries large samples from the worker that reads them to the one that collates them.

Through pipes, by way of the trainer, they would cost its thread more than a step of a small model.
"""

import mmap
import os
import pickle
import weakref
from collections.abc import Iterable
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np

from ftd.linux import memfd_create
from trainer_hooks.data.streams.packing import pack_parts

_LARGE_BYTES = 32 << 10
_REGION_BITS = 52  # of the offsets that one worker writes at


class Spooled(NamedTuple):
    """Where a sample's pickle and its buffers lie, one after another."""

    offset: int
    sizes: list[int]


Packed = bytes | Spooled


class Spool:
    """A sparse file in memory that a rank's processes share. Each worker appends to its own part.

    Unlike a tensor in shared memory, a sample in it takes no descriptor and no room in /dev/shm.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self._file = memfd_create("ftd-samples") if descriptor is None else descriptor
        self._end = 0
        weakref.finalize(self, os.close, self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (reduction.DupFd(self._file),)

    def write_as(self, worker: int) -> None:
        self._end = worker << _REGION_BITS

    def pack(self, samples: Iterable[Any]) -> list[Packed]:
        """Returns each sample as bytes, or if it is large, where it has been put."""
        return [
            self._write([memoryview(head), *buffers])
            if buffers or len(head) > _LARGE_BYTES
            else head
            for head, buffers in pack_parts(samples, _LARGE_BYTES)
        ]

    def peek(self, samples: Iterable[Packed]) -> list[Any]:
        """Returns copies of the samples."""
        return [pickle.loads(s) if isinstance(s, bytes) else self._read(s) for s in samples]

    def take(self, samples: list[Packed]) -> list[Any]:
        """Returns the samples, and frees their memory."""
        taken = self.peek(samples)
        self.discard(samples)
        return taken

    def discard(self, samples: Iterable[Packed]) -> None:
        for sample in samples:
            if isinstance(sample, Spooled):
                with mmap.mmap(self._file, sum(sample.sizes), offset=sample.offset) as pages:
                    pages.madvise(mmap.MADV_REMOVE)

    def clear(self) -> None:
        """Frees all samples. No worker may be at a task."""
        os.ftruncate(self._file, 0)

    def _write(self, parts: list[memoryview]) -> Spooled:
        place = Spooled(self._end, list(map(len, parts)))
        for part in parts:
            while part:
                written = os.pwrite(self._file, part, self._end)
                part, self._end = part[written:], self._end + written
        self._end += -self._end % mmap.PAGESIZE
        return place

    def _read(self, place: Spooled) -> Any:
        offset, parts = place.offset, [np.empty(size, np.uint8).data for size in place.sizes]
        for part in parts:
            while part:
                got = os.preadv(self._file, [part], offset)
                part, offset = part[got:], offset + got
        return pickle.loads(parts[0], buffers=parts[1:])


def _inherit(duplicate: Any) -> Spool:
    return Spool(duplicate.detach())
