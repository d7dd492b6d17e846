"""Saves the last finished step out of a trainer that cannot go on."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch

from ftd.protocol.snapshots import Contents
from trainer_hooks.state.buffer import Buffer
from trainer_hooks.state.capture import lay_out
from trainer_hooks.state.copier import copy_now
from trainer_hooks.state.interface import StateError
from trainer_hooks.state.inventory import Encoded, Inventory, Moment
from trainer_hooks.state.keepers import Unkeepable
from trainer_hooks.state.marks import Mark, Marker
from trainer_hooks.state.plan import Plan
from trainer_hooks.state.threads import outlast_current_operation

_CUDA_MARKS = 4  # how many steps the CPU may be ahead of the device
_EVENT_POLL_S = 0.005
_OPERATION_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class Rescued:
    step: int
    plan: Plan
    encoded: Encoded
    on_own_stream: Callable[[], AbstractContextManager[object]]
    is_intact: Callable[[], bool]  # whether the state is still that of the boundary

    def nbytes(self, share: int) -> int:
        return self.plan.share(share).nbytes

    def write(self, share: int, buffer: Buffer) -> Contents | None:
        """Writes a local rank's shared parts, and this rank's file if the share is its own.

        None means that the state changed before the copy ended.
        """
        with self.on_own_stream():
            try:
                # A kernel might wait for ever behind a stuck collective.
                copies, contents = lay_out(self.plan, self.encoded, share, buffer, use_device=False)
                copy_now(copies)
            except RuntimeError:  # such as from a tensor that was resized meanwhile
                if self.is_intact():
                    raise
                return None
            return contents() if self.is_intact() else None


class Rescuer:
    """Marks boundaries, and holds training still once frozen."""

    def __init__(
        self,
        inventory: Inventory,
        plan: Callable[[Moment], tuple[Plan, Encoded]],
        device: int | None,
        objection: str,
    ) -> None:
        self.objection = objection  # why there is no rescue, if there is none
        self._plan = plan
        self._changed = threading.Condition()
        self._marks: deque[Mark] = deque(maxlen=1 if device is None else _CUDA_MARKS)
        self._optimizing = False  # an optimizer step has begun since the last boundary
        self._frozen = False
        self._trainer = threading.current_thread()
        self._stream = None if objection or device is None else torch.cuda.Stream(device)
        self._marker: Marker | None = None
        if not objection:
            try:
                self._marker = Marker(inventory, device)
            except Unkeepable as error:
                self.objection = str(error)

    def boundary(self, step: int, rescuable: bool) -> None:
        """Where it is not `rescuable`, the last boundary that was may still serve."""
        mark = self._mark(step) if rescuable else None
        with self._changed:
            if mark is not None:
                self._marks.append(mark)
            elif rescuable:
                self._marks.clear()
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
            return self._marker.mark(step)
        except Exception as error:
            # A rescue is optional. If the state cannot be saved, the next snapshot says so.
            reason = str(error) if isinstance(error, StateError) else repr(error)
            self._marker, self.objection = None, reason.partition("\n")[0][:200]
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
            while self._marker and (self._optimizing or not self._is_newest_reached()):
                if (waited := time.monotonic() - began) >= timeout or is_stuck(waited):
                    break
                self._changed.wait(_EVENT_POLL_S)
            marks = list(self._marks)
        with self._on_own_stream():
            mark = next((mark for mark in reversed(marks) if mark.is_intact()), None)
            if mark is None:
                return None
            try:
                plan, encoded = self._plan(mark.moment())
            except (StateError, RuntimeError):  # The trainer may be changing what this reads.
                return None
        confirm = partial(self._confirm, mark, max(timeout, _OPERATION_TIMEOUT_S))
        return Rescued(mark.step, plan, encoded, self._on_own_stream, confirm)

    def _is_newest_reached(self) -> bool:
        return not self._marks or self._marks[-1].is_reached()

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
