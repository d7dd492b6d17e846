"""Saves the last finished step out of a trainer that cannot go on."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NoReturn

import torch

from ftd.protocol.snapshots import Contents
from trainer_hooks.state.buffer import Buffer
from trainer_hooks.state.capture import lay_out
from trainer_hooks.state.copier import copy_now
from trainer_hooks.state.interface import Place, StateError
from trainer_hooks.state.inventory import Encoded, Inventory
from trainer_hooks.state.keepers import Unkeepable
from trainer_hooks.state.marks import Mark, Marker
from trainer_hooks.state.plan import Plan
from trainer_hooks.state.threads import outlast_current_operation

_CUDA_MARKS = 4  # how many steps the CPU may be ahead of the device
_EVENT_POLL_S = 0.005
_OPERATION_TIMEOUT_S = 2.0

StreamContext = Callable[[], AbstractContextManager[object]]


class Rescued:
    def __init__(
        self,
        step: int,
        plan: Plan,
        encoded: Encoded,
        on_own_stream: StreamContext,
        confirm: Callable[[], bool],
    ) -> None:
        self.step = step
        self._plan, self._encoded = plan, encoded
        self._on_own_stream, self._confirm = on_own_stream, confirm

    def nbytes(self, share: int) -> int:
        return self._plan.share(share).nbytes

    def write(self, share: int, buffer: Buffer) -> Contents | None:
        """Writes a local rank's shared parts, and this rank's file if the share is its own.

        None means that the state changed before the copy ended.
        """
        with self._on_own_stream():
            try:
                contents, copies = lay_out(self._plan, self._encoded, share, buffer)
                copy_now(copies)
            except RuntimeError:  # such as from a tensor that was resized meanwhile
                if self._confirm():
                    raise
                return None
            return contents if self._confirm() else None


class Rescuer:
    """Marks boundaries, and holds training still once frozen."""

    def __init__(
        self,
        inventory: Inventory,
        place: Place,
        allow_nonfinite: Sequence[str],
        device: int | None,
        enabled: bool,
    ) -> None:
        self._inventory, self._place, self._allow_nonfinite = inventory, place, allow_nonfinite
        self._changed = threading.Condition()
        self._marks: deque[Mark] = deque(maxlen=1 if device is None else _CUDA_MARKS)
        self._optimizing = False  # an optimizer step has begun since the last boundary
        self._frozen = False
        self._trainer = threading.current_thread()
        self._stream = torch.cuda.Stream(device) if enabled and device is not None else None
        self._marker: Marker | None = None
        self.enabled = enabled and all(entry.is_stock for entry in inventory.optimizers)
        if self.enabled:
            try:
                self._marker = Marker(inventory, device)
            except Unkeepable:
                self.enabled = False

    def boundary(self, step: int) -> None:
        mark = self._mark(step)
        with self._changed:
            if mark is None:
                self._marks.clear()
            else:
                self._marks.append(mark)
            self._trainer = threading.current_thread()
            self._optimizing = False
            if not self._frozen:
                return
            self._changed.notify_all()
        _park()

    def _mark(self, step: int) -> Mark | None:
        if self._marker is None:
            return None
        try:
            return Mark(step, self._marker)
        except Unkeepable:
            self._marker, self.enabled = None, False
        except Exception:
            # A rescue is optional. If the state cannot be saved, the next snapshot says why.
            pass
        return None

    def optimizer_begins(self) -> None:
        with self._changed:
            # Once one optimizer has stepped, only the next boundary is of use: let the rest run.
            if self._optimizing:
                return
            if not self._frozen:
                self._optimizing = True
                if self._marks:
                    self._marks[-1].optimizer_begins()
                return
        _park()

    def forget(self) -> None:
        with self._changed:
            self._marks.clear()

    def freeze(self, timeout: float, is_stuck: Callable[[float], bool]) -> Rescued | None:
        began = time.monotonic()
        with self._changed:
            self._frozen = True
            while self._marks and (self._optimizing or not self._marks[-1].is_reached()):
                if (waited := time.monotonic() - began) >= timeout or is_stuck(waited):
                    break
                self._changed.wait(_EVENT_POLL_S)
            marks = list(self._marks)
        with self._on_own_stream():
            mark = next((mark for mark in reversed(marks) if mark.is_intact()), None)
            if mark is None:
                return None
            try:
                encoded = self._inventory.encode(mark.moment())
                plan = Plan(encoded, self._place, self._allow_nonfinite)
            except (StateError, RuntimeError):  # The trainer may be changing what this reads.
                return None
        confirm = partial(self._confirm, mark, max(timeout, _OPERATION_TIMEOUT_S))
        return Rescued(mark.step, plan, encoded, self._on_own_stream, confirm)

    def _confirm(self, mark: Mark, timeout: float) -> bool:
        # CUDA operations bump versions as they are queued, and waiting for the device spins.
        if self._stream is None and not outlast_current_operation(self._trainer, timeout):
            return False
        return mark.is_intact()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The training stream may be stuck behind a collective."""
        if self._stream is None:
            yield
            return
        # A new thread starts on device 0, and leaving the stream would make a context there.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield


def _park() -> NoReturn:
    while True:
        threading.Event().wait()
