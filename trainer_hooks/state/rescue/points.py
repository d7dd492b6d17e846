"""Rescue points: boundaries that a rescue may go back to, and the test of whether it still can."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trainer_hooks.internals import keep_versions_through_broadcasts
from trainer_hooks.rng_caches import NumpyStateCache, PythonStateCache
from trainer_hooks.state.encoding.rng import RandomState
from trainer_hooks.state.entries.entry import Entry
from trainer_hooks.state.entries.inventory import Inventory, StateView
from trainer_hooks.state.rescue.put_back import Reversal
from trainer_hooks.state.rescue.recorders import (
    BoundaryRecord,
    ModuleRecorder,
    OptimizerRecorder,
    Unrecordable,
    record_object,
)
from trainer_hooks.state.tensors.changes import ChangeDetector, addresses

_BOUNDARIES_PER_CHECK = 16
# Rescue is given up once this many boundaries in a row have each cost more than both of these.
_COSTLY_BOUNDARIES, _COSTLY_S, _COSTLY_SHARE = 3, 0.005, 0.1
# The bound is on copying. A tensor that is only watched takes under 1 µs, which is allowed for.
_ALLOWED_PER_WATCHED_S = 4e-6


class RescuePointFactory:
    """Makes a rescue point at each boundary, and holds what is reused from one to the next."""

    def __init__(
        self,
        inventory: Inventory,
        device: int | None,
        *,
        is_reversible: bool = False,
        is_sharded: bool = False,
    ) -> None:
        """`device` is that of a rescue. `is_sharded` admits DTensors, which only undoing takes."""
        self.device, self.inventory = device, inventory
        self._is_reversible, self._is_sharded = is_reversible, is_sharded
        keep_versions_through_broadcasts()
        modules = {entry: ModuleRecorder(entry, is_sharded) for entry in inventory.modules}
        # Modules come first, as an optimizer's recorder reads their indexes.
        self.recorders: dict[Entry, Callable[[BoundaryRecord], Callable[[], Any]]] = {
            entry: recorder.add_to for entry, recorder in modules.items()
        }
        for optimizer in inventory.optimizers:
            recorder = OptimizerRecorder(optimizer, list(modules.values()), device is not None)
            self.recorders[optimizer] = recorder.add_to
        self.recorders |= {entry: partial(record_object, entry) for entry in inventory.objects}
        self.python, self.numpy = PythonStateCache(), NumpyStateCache()
        self._last_detector: ChangeDetector | None = None
        self._boundaries = self._costly = 0
        self._made_at = time.perf_counter()

    def make(self, step: int) -> "RescuePoint":
        """Returns a point for this boundary. Raises Unrecordable if that keeps costing too much."""
        # In CPU time, so that a crowded machine does not turn rescue off. That takes a system
        # call, so it is read only once a boundary has seemed costly.
        clock = time.thread_time if self._costly else time.perf_counter
        step_s, began = time.perf_counter() - self._made_at, clock()
        point = RescuePoint(step, self)
        cost_s, self._made_at = clock() - began, time.perf_counter()
        allowed_s = max(_COSTLY_S, _COSTLY_SHARE * step_s) + _ALLOWED_PER_WATCHED_S * point.watched
        self._costly = self._costly + 1 if cost_s > allowed_s else 0
        if self._costly > _COSTLY_BOUNDARIES:
            raise Unrecordable(
                f"keeping {self._costliest()} at each boundary adds {cost_s * 1000:.0f} ms to a "
                f"step of {step_s * 1000:.0f} ms; hold many small values in one tensor instead"
            )
        return point

    def _costliest(self) -> str:
        """Returns the name of the entry that takes longest to record."""
        costs = {}
        for entry, add_to in self.recorders.items():
            began = time.thread_time()
            add_to(BoundaryRecord(reversal=self._new_reversal()))
            costs[entry.name] = time.thread_time() - began
        return max(costs, key=costs.__getitem__)

    def expect_changes(self) -> None:
        """Has the next boundaries look for changes of structure, as the first ones do."""
        self._boundaries = 0

    def new_record(self) -> BoundaryRecord:
        self._boundaries += 1
        # Most changes of structure come with the first step.
        is_due = self._boundaries <= 2 or self._boundaries % _BOUNDARIES_PER_CHECK == 0
        return BoundaryRecord(thorough=is_due, reversal=self._new_reversal())

    def _new_reversal(self) -> Reversal | None:
        return Reversal(self._is_sharded) if self._is_reversible else None

    def detector(self, record: BoundaryRecord) -> ChangeDetector:
        self._last_detector = ChangeDetector(record.probed, record.guarded, self._last_detector)
        return self._last_detector


class RescuePoint:
    """The state at one boundary. It is valid until a tensor that it did not copy changes."""

    def __init__(self, step: int, factory: RescuePointFactory) -> None:
        self.step, self._device = step, factory.device
        record = factory.new_record()
        self.reversal, self.is_thorough = record.reversal, record.thorough
        self._builders: dict[Entry, Callable[[], Any]] = {}
        for entry, add_to in factory.recorders.items():
            if self.reversal:
                self.reversal.begin(entry.name)
            self._builders[entry] = add_to(record)
        self._position, self._preamble = factory.inventory.position, factory.inventory.preamble
        self.random = RandomState.current(factory.python.current(), factory.numpy.current())
        self._checks = record.checks
        self._detector = factory.detector(record)
        self.watched = len(record.probed) + len(record.guarded)
        self._reached = self._new_event()
        self._addresses = [] if self._device is None else addresses(self._detector.tensors)
        self._spoiled = False
        self._optimizer_began: torch.cuda.Event | None = None

    def view(self) -> StateView:
        views = {entry: build() for entry, build in self._builders.items()}
        return StateView(views, self.random, self._position, self._preamble)

    def value_of(self, entry: Entry) -> Any:
        return self._builders[entry]()

    def changed_tensors(self) -> list[torch.Tensor]:
        """Returns those that it did not copy, and that show a change. Awaits the device."""
        return self._detector.changed(awaits_device=True)

    def has_same_structure(self) -> bool:
        return all(check() for check in self._checks)

    def optimizer_begins(self) -> None:
        """Spoils the point. On CUDA, that happens only when the queued step starts to run."""
        if self._device is None or not self._detector.same_versions():
            self._spoiled = True
        else:
            self._optimizer_began = self._new_event()

    def is_reached(self) -> bool:
        """Whether the device has finished the work that was queued before the boundary."""
        return self._reached is None or self._reached.query()

    def is_intact(self) -> bool:
        """Whether the state is still the boundary's. Once reached and false, it stays false."""
        if self._spoiled or not self.is_reached():
            return False
        if not self._looks_untouched():
            self._spoiled = True
        return not self._spoiled

    def _looks_untouched(self) -> bool:
        if not (self.has_same_structure() and self._detector.same_samples()):
            return False
        if self._device is not None and self._addresses != addresses(self._detector.tensors):
            return False
        if (began := self._optimizer_began) is None:
            return self._detector.same_versions()
        # All later changes are queued behind the event, provided that they are on its device.
        on_device = all(t.get_device() == self._device for t in self._detector.tensors)
        return on_device and not began.query()

    def _new_event(self) -> torch.cuda.Event | None:
        if self._device is None:
            return None
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self._device))
        return event
