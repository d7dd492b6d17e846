"""A boundary that a rescue may go back to, and the test of whether it still can."""

import time
from functools import partial

import torch

from trainer_hooks.state.inventory import Inventory, Moment
from trainer_hooks.state.keepers import Keep, ModuleKeeper, OptimizerKeeper, Unkeepable, keep_object
from trainer_hooks.state.rng import NumpyStateCache, PythonStateCache, RandomState
from trainer_hooks.state.watch import Watch, addresses

_BOUNDARIES_PER_CHECK = 16
# Rescue is given up once this many boundaries in a row have each cost more than both of these.
_COSTLY_BOUNDARIES, _COSTLY_S, _COSTLY_SHARE = 3, 0.005, 0.1
# The bound is on copying. A tensor that is only watched takes under 1 µs, which is allowed for.
_ALLOWED_PER_WATCHED_S = 4e-6


class Marker:
    def __init__(self, inventory: Inventory, device: int | None) -> None:
        self.device, self.inventory = device, inventory
        modules, cuda = list(map(ModuleKeeper, inventory.modules)), device is not None
        self.modules = [recorder.add_to for recorder in modules]
        self.optimizers = [OptimizerKeeper(e, modules, cuda).add_to for e in inventory.optimizers]
        self.objects = [partial(keep_object, entry) for entry in inventory.objects]
        self.python, self.numpy = PythonStateCache(), NumpyStateCache()
        self._last_watch: Watch | None = None
        self._boundaries = self._costly = 0
        self._marked_at = time.perf_counter()

    def mark(self, step: int) -> "Mark":
        # In CPU time, so that a crowded machine does not turn rescue off. That takes a system
        # call, so it is read only once a boundary has seemed costly.
        clock = time.thread_time if self._costly else time.perf_counter
        step_s, began = time.perf_counter() - self._marked_at, clock()
        mark = Mark(step, self)
        cost_s, self._marked_at = clock() - began, time.perf_counter()
        allowed_s = max(_COSTLY_S, _COSTLY_SHARE * step_s) + _ALLOWED_PER_WATCHED_S * mark.watched
        self._costly = self._costly + 1 if cost_s > allowed_s else 0
        if self._costly > _COSTLY_BOUNDARIES:
            raise Unkeepable(
                f"keeping {self._costliest()} at each boundary adds {cost_s * 1000:.0f} ms to a "
                f"step of {step_s * 1000:.0f} ms; hold many small values in one tensor instead"
            )
        return mark

    def _costliest(self) -> str:
        inventory, costs = self.inventory, {}
        recorders = (*self.modules, *self.optimizers, *self.objects)
        entries = (*inventory.modules, *inventory.optimizers, *inventory.objects)
        for entry, add_to in zip(entries, recorders, strict=True):
            began = time.thread_time()
            add_to(Keep())
            costs[entry.name] = time.thread_time() - began
        return max(costs, key=costs.__getitem__)

    def begin(self) -> Keep:
        self._boundaries += 1
        # Most changes of structure come with the first step.
        return Keep(thorough=self._boundaries <= 2 or self._boundaries % _BOUNDARIES_PER_CHECK == 0)

    def watch(self, record: Keep) -> Watch:
        self._last_watch = Watch(record.probed, record.guarded, self._last_watch)
        return self._last_watch


class Mark:
    def __init__(self, step: int, marker: Marker) -> None:
        self.step, self._device = step, marker.device
        record = marker.begin()
        self._modules = [add_to(record) for add_to in marker.modules]
        self._optimizers = [add_to(record) for add_to in marker.optimizers]
        self._objects = [add_to(record) for add_to in marker.objects]
        self._position, self._opening = marker.inventory.position, marker.inventory.opening
        self._random = RandomState.current(marker.python.current(), marker.numpy.current())
        self._checks = record.checks
        self._watch = marker.watch(record)
        self.watched = len(record.probed) + len(record.guarded)
        self._reached = self._record()
        self._addresses = [] if self._device is None else addresses(self._watch.tensors)
        self._spoiled = False
        self._optimizer_began: torch.cuda.Event | None = None

    def moment(self) -> Moment:
        return Moment(
            [view() for view in self._modules],
            [view() for view in self._optimizers],
            [value() for value in self._objects],
            self._random,
            self._position,
            self._opening,
        )

    def optimizer_begins(self) -> None:
        """On CUDA the step is only being queued, and spoils the mark when the device gets there."""
        if self._device is None or not self._watch.same_versions():
            self._spoiled = True
        else:
            self._optimizer_began = self._record()

    def is_reached(self) -> bool:
        return self._reached is None or self._reached.query()

    def is_intact(self) -> bool:
        """Once false for a mark that has been reached, it stays false."""
        if self._spoiled or not self.is_reached():
            return False
        if not self._looks_untouched():
            self._spoiled = True
        return not self._spoiled

    def _looks_untouched(self) -> bool:
        if not (all(check() for check in self._checks) and self._watch.same_samples()):
            return False
        if self._device is not None and self._addresses != addresses(self._watch.tensors):
            return False
        if (began := self._optimizer_began) is None:
            return self._watch.same_versions()
        # All later changes are queued behind the event, provided that they are on its device.
        on_device = all(t.get_device() == self._device for t in self._watch.tensors)
        return on_device and not began.query()

    def _record(self) -> torch.cuda.Event | None:
        if self._device is None:
            return None
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self._device))
        return event
