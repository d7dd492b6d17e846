"""A launcher's memfd, mapped into the trainer."""

import ctypes
import mmap
import os
from collections.abc import Callable

import torch

from ftd.huge_pages import map_aligned
from trainer_hooks.state.interface import StateError
from trainer_hooks.state.tensors.memory import madvise

_MADV_POPULATE_WRITE = 23  # Linux 5.14


class Buffer:
    """Shared memory that snapshots are copied into. It owns `fd`, and does not clear it."""

    def __init__(self, fd: int, size: int) -> None:
        self.size = size
        try:
            # A write past the end of the file would be a SIGBUS.
            if not 0 < size <= (actual := os.fstat(fd).st_size):
                raise StateError(f"cannot map {size} bytes of a buffer of {actual}")
            mapping = map_aligned(fd, size)
        except BaseException:
            os.close(fd)
            raise
        self._fd = fd
        self._memory: memoryview | None = mapping
        self._views: tuple[object, list[torch.Tensor]] | None = None
        self._places: dict[str, list[tuple[int, int]]] = {}  # of the views, by key
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self.holds: dict[str, int] = {}  # digests of the unchanging tensors in its views, by key
        self._prefault()

    @property
    def memory(self) -> memoryview:
        if self._memory is None:
            raise StateError("the buffer is closed")
        return self._memory

    def views(
        self, owner: object, make: Callable[[], list[tuple[str, torch.Tensor]]]
    ) -> list[torch.Tensor]:
        """Returns the tensors that `make` lays over the buffer, cached for the same `owner`.

        `make` gives each with its key. What a new owner puts in the same place is still held.
        """
        if self._views is None or self._views[0] is not owner:
            made, before, self._places = make(), self._places, {}
            for key, view in made:
                self._places.setdefault(key, []).append((view.data_ptr(), view.nbytes))
            self.holds = {k: v for k, v in self.holds.items() if self._places.get(k) == before[k]}
            self._views = owner, [view for _, view in made]
        return self._views[1]

    def close(self) -> None:
        if self._memory is not None:
            # The mapping goes with its last view: mmap.close() would leave tensors dangling.
            self._memory = self._views = None
            os.close(self._fd)

    def _prefault(self) -> None:
        """Faults every page in now, which can take seconds, so that no snapshot has to."""
        if not madvise(self._address, self.size, _MADV_POPULATE_WRITE):
            torch.frombuffer(self.memory, dtype=torch.uint8).numpy()[:: mmap.PAGESIZE].max()
