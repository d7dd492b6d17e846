"""Saves the last finished step out of a trainer that cannot go on."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch

from ftd.protocol.snapshots import Contents
from trainer_hooks.state.entries.inventory import Encoded, Inventory, StateView
from trainer_hooks.state.interface import StateError
from trainer_hooks.state.rescue.copying import copy_and_digest
from trainer_hooks.state.rescue.points import RescuePoint, RescuePointFactory
from trainer_hooks.state.rescue.recorders import Unrecordable
from trainer_hooks.state.rescue.threads import outlast_current_operation
from trainer_hooks.state.rescue.undoer import Undoer
from trainer_hooks.state.snapshot.buffer import Buffer
from trainer_hooks.state.snapshot.capture import lay_out
from trainer_hooks.state.snapshot.digests import TensorDigests, compared_leaves, summarise
from trainer_hooks.state.snapshot.plan import Plan
from trainer_hooks.state.tensors.devices import on_stream

_CUDA_POINTS = 4  # how many steps the CPU may be ahead of the device
_EVENT_POLL_S = 0.005
_OPERATION_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class Rescued:
    """A boundary's state in a frozen trainer, planned and ready to be written."""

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
        plan, encoded = self.plan, self.encoded
        is_own = share == plan.place.local_rank  # digests go with a rank's own file
        with self.on_own_stream():
            try:
                extents, copies = lay_out(plan, encoded, share, buffer, unchanged={})
                compared = compared_leaves(plan, encoded) if is_own else []
                known = copy_and_digest(copies, {leaf.key for leaf in compared})
                compared = [leaf for leaf in compared if leaf.key not in known]
                copied = {copy.leaf.key: copy.target for copy in copies if copy.leaf}
                # A kernel might wait for ever behind a stuck collective.
                digests = TensorDigests(compared, copied, use_device=False)
            except RuntimeError:  # such as from a tensor that was resized meanwhile
                if self.is_intact():
                    raise
                return None
            if not self.is_intact():
                return None
        if not is_own:
            return Contents(plan.layout, extents)
        return Contents(plan.layout, extents, *summarise(plan, encoded, known | digests.finish()))


class Rescuer:
    """Keeps the latest rescue points and, once frozen, stops training before it spoils them."""

    def __init__(
        self,
        inventory: Inventory,
        plan: Callable[[StateView], tuple[Plan, Encoded]],
        device: int | None,
        no_rescue: str,
        undoer: Undoer,
        is_sharded: bool,
    ) -> None:
        self._undoer = undoer  # it shares the points, which are made for it even with rescue off
        self.no_rescue = no_rescue  # why there is no rescue, if there is none
        self._plan = plan
        self._changed = threading.Condition()
        self._points: deque[RescuePoint] = deque(maxlen=1 if device is None else _CUDA_POINTS)
        self._optimizing = False  # an optimizer step has begun since the last boundary
        self._frozen = False
        self._trainer = threading.current_thread()
        self._stream = None if no_rescue or device is None else torch.cuda.Stream(device)
        self._factory: RescuePointFactory | None = None
        if not (no_rescue and undoer.no_undo):
            try:
                self._factory = RescuePointFactory(
                    inventory,
                    None if no_rescue else device,
                    is_reversible=not undoer.no_undo,
                    is_sharded=is_sharded,
                )
            except Unrecordable as error:
                self._give_up(str(error))

    def _give_up(self, reason: str) -> None:
        self._factory, self.no_rescue = None, self.no_rescue or reason
        self._undoer.give_up(reason)

    def boundary(self, step: int, rescuable: bool) -> None:
        """Adds a rescue point, or blocks for ever if frozen.

        Where the boundary is not `rescuable`, the last one that was may still serve.
        """
        is_wanted = rescuable and not self.no_rescue
        point = self._make_point(step) if is_wanted or not self._undoer.no_undo else None
        self._undoer.boundary(point)
        with self._changed:
            if point is not None and is_wanted:
                self._points.append(point)
            elif rescuable:
                self._points.clear()
            self._trainer = threading.current_thread()
            self._optimizing = False
            if not self._frozen:
                return
            self._changed.notify_all()
        _park()

    def _make_point(self, step: int) -> RescuePoint | None:
        if self._factory is None:
            return None
        try:
            return self._factory.make(step)
        except Exception as error:
            # A rescue is optional. If the state cannot be saved, the next snapshot says so.
            reason = str(error) if isinstance(error, StateError) else repr(error)
            self._give_up(reason.partition("\n")[0][:200])
            return None

    def optimizer_begins(self) -> None:
        """Spoils the newest rescue point or, if frozen, blocks for ever to preserve it."""
        with self._changed:
            # Once one optimizer has stepped, only the next boundary is of use: let the rest run.
            if self._optimizing:
                return
            if not self._frozen:
                self._optimizing = True
                if self._points:
                    self._points[-1].optimizer_begins()
                return
        _park()

    def forget(self) -> None:
        if self._factory is not None:
            self._factory.expect_changes()
        with self._changed:
            self._points.clear()

    def thaw(self) -> None:
        """Lets training go on after a `freeze` that it did not run into."""
        with self._changed:
            self._frozen = False

    def freeze(self, timeout: float, is_stuck: Callable[[float], bool]) -> Rescued | None:
        began = time.monotonic()
        with self._changed:
            self._frozen = True
            while not self.no_rescue and (self._optimizing or not self._is_newest_reached()):
                if (waited := time.monotonic() - began) >= timeout or is_stuck(waited):
                    break
                self._changed.wait(_EVENT_POLL_S)
            points = list(self._points)
        with self._on_own_stream():
            point = next((point for point in reversed(points) if point.is_intact()), None)
            if point is None:
                return None
            try:
                plan, encoded = self._plan(point.view())
            except (StateError, RuntimeError):  # The trainer may be changing what this reads.
                return None
        confirm = partial(self._confirm, point, max(timeout, _OPERATION_TIMEOUT_S))
        return Rescued(point.step, plan, encoded, self._on_own_stream, confirm)

    def _is_newest_reached(self) -> bool:
        return not self._points or self._points[-1].is_reached()

    def _confirm(self, point: RescuePoint, timeout: float) -> bool:
        """Whether a point is still intact after its copy, with no operation half done."""
        # CUDA operations bump versions as they are queued, and waiting for the device spins.
        if self._stream is None and not outlast_current_operation(self._trainer, timeout):
            return False
        return point.is_intact()

    def _on_own_stream(self) -> AbstractContextManager[None]:
        """Runs the block on the rescue's stream, as the training one may be behind a collective."""
        return nullcontext() if self._stream is None else on_stream(self._stream)


def _park() -> NoReturn:
    """Blocks the calling thread for ever."""
    while True:
        threading.Event().wait()
