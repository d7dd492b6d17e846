"""Moves tensors into a buffer: at once on the CPU, and in the background on CUDA."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from trainer_hooks.internals import copy_all, version
from trainer_hooks.state.encoding.values import Leaf, Role
from trainer_hooks.state.interface import TornCapture
from trainer_hooks.state.snapshot.buffer import Buffer


class Copy(NamedTuple):
    target: torch.Tensor
    source: torch.Tensor
    leaf: Leaf


def copy_now(copies: Sequence[Copy]) -> None:
    copy_all([copy.target for copy in copies], [copy.source for copy in copies])


class _BackgroundCopies:
    """Copies on the side stream. Their sources must not change until a fence."""

    def __init__(self, copies: Sequence[Copy], done: torch.cuda.Event) -> None:
        self.done = done
        self._lock = threading.Lock()
        self._copies = copies  # also keeps the allocator from reusing their memory
        self._versions = [version(copy.leaf.tensor) for copy in copies]
        self._changed: str | None = None

    def changed_key(self) -> str | None:
        """Returns the key of a source that changed while it was being copied, if any.

        Only the first call looks. It comes at the first fence, or once the copies are done.
        """
        with self._lock:
            for copy, before in zip(self._copies, self._versions, strict=False):
                if version(copy.leaf.tensor) != before:
                    self._changed = copy.leaf.key
                    break
            self._versions = []
            return self._changed


class Copier:
    """Copies each snapshot's tensors.

    On CUDA, tensors that only an optimizer step changes are copied on a side stream, beside the
    next forward and backward pass. If one is seen to change all the same, that overlap ends for
    good.
    """

    def __init__(self, device: int | None) -> None:
        self._device = device
        self._side = None if device is None else torch.cuda.Stream(device)
        self._background: list[_BackgroundCopies] = []
        self._overlap = True

    def start(self, copies: Sequence[Copy], buffer: Buffer) -> Callable[[], None]:
        """Starts the copies, and returns a function that waits for them from any thread."""
        if self._side is None:
            copy_now(copies)
            return lambda: None
        ordered, deferred, others = [], [], []
        for copy in copies:
            if not copy.source.is_cuda or copy.source.get_device() != self._device:
                others.append(copy)
            elif self._overlap and copy.leaf.role is Role.TRAINED:
                deferred.append(copy)
            else:
                ordered.append(copy)
        # These go first, or training would wait behind the others for the copy engine.
        _enqueue(ordered)
        self._side.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._side):
            _enqueue(deferred)
        done = torch.cuda.Event(blocking=True)  # so that the waiting thread does not spin
        done.record(self._side)
        background = _BackgroundCopies(deferred, done)
        self._background.append(background)
        buffer.copies_in_flight.append(done)
        copy_now(others)

        def wait() -> None:
            done.synchronize()
            if (key := background.changed_key()) is not None:
                raise TornCapture(f"{key} changed outside optimizer.step() while it was copied")

        return wait

    def fence(self) -> None:
        """Orders what the current stream does next after the copies. The CPU does not wait."""
        for background in self._background:
            if background.changed_key() is not None:
                self._overlap = False
            torch.cuda.current_stream(self._device).wait_event(background.done)

    def boundary(self) -> None:
        self.fence()
        self._background = []

    def close(self) -> None:
        for background in self._background:
            background.changed_key()
        self._background = []
        if self._side is not None:
            self._side.synchronize()


def _enqueue(copies: Sequence[Copy]) -> None:
    with torch.no_grad():
        for copy in copies:
            copy.target.copy_(copy.source, non_blocking=True)
