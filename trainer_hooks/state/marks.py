"""A boundary that a rescue may go back to, and the test of whether it still can."""

import torch

from trainer_hooks.state.inventory import Inventory, Moment
from trainer_hooks.state.keepers import Keep, ModuleKeeper, OptimizerKeeper, keep_object
from trainer_hooks.state.rng import NumpyStateCache, RandomState
from trainer_hooks.state.watch import Watch, addresses

_BOUNDARIES_PER_CHECK = 16


class Marker:
    def __init__(self, inventory: Inventory, device: int | None) -> None:
        self.device = device
        self.objects = inventory.objects
        self.modules = [ModuleKeeper(entry) for entry in inventory.modules]
        self.optimizers = [
            OptimizerKeeper(entry, self.modules, cuda=device is not None)
            for entry in inventory.optimizers
        ]
        self.numpy = NumpyStateCache()
        self._last_watch: Watch | None = None
        self._boundaries = 0

    def begin(self) -> Keep:
        self._boundaries += 1
        # Most changes of structure come with the first step.
        return Keep(thorough=self._boundaries <= 2 or self._boundaries % _BOUNDARIES_PER_CHECK == 0)

    def watch(self, keep: Keep) -> Watch:
        self._last_watch = Watch(keep.probed, keep.guarded, self._last_watch)
        return self._last_watch


class Mark:
    def __init__(self, step: int, marker: Marker) -> None:
        self.step, self._device = step, marker.device
        keep = marker.begin()
        self._modules = [keeper.keep(keep) for keeper in marker.modules]
        self._optimizers = [keeper.keep(keep) for keeper in marker.optimizers]
        self._objects = [keep_object(entry, keep) for entry in marker.objects]
        self._random = RandomState.current(marker.numpy.current())
        self._checks = keep.checks
        self._watch = marker.watch(keep)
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
