"""Finds the script's objects by their class, wherever it keeps them."""

import gc
import weakref
from itertools import compress
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from trainer_hooks.in_place import internals

_WANTED = (
    *((module, name) for module, name, _ in internals.classes.RANK_KEEPERS),
    *(internals.fsdp.FSDP_STATE, internals.classes.LOADER_ITERATOR),
)
_DTENSOR = "torch.distributed.tensor", "DTensor"


class CannotFollow(RuntimeError):
    """Something in the script cannot follow this change of ranks, so the job has to restart."""


class Heap:
    """The live objects of the classes that matter to a change of ranks."""

    def __init__(self) -> None:
        loaded = (internals.classes.loaded_class(*name) for name in _WANTED)
        kinds = _with_subclasses(DistributedDataParallel, DeviceMesh, DistributedSampler, *loaded)
        self._found = _census.alive()
        # DTensors are made too often to be counted, but there is none without a mesh.
        if kinds <= _census.kinds and not self.of(DeviceMesh):
            return
        self._found = _search_all(
            kinds | _with_subclasses(internals.classes.loaded_class(*_DTENSOR))
        )
        if not self.of(DeviceMesh):
            _census.count(kinds)

    def of(self, kind: type | None) -> list[Any]:
        return [found for found in self._found if kind and issubclass(type(found), kind)]


class _Census:
    """Knows every instance of some classes, so that the job need not wait for a search.

    A search takes tens of milliseconds once torch.compile has run, and grows with the heap.
    """

    def __init__(self) -> None:
        self.kinds: frozenset[type] = frozenset()
        self._instances = weakref.WeakValueDictionary[int, Any]()

    def count(self, kinds: frozenset[type]) -> None:
        for kind in sorted(kinds - self.kinds, key=lambda kind: len(kind.__mro__)):
            internals.classes.note_instances(kind, self.add)
        # Only now, or one that another thread makes meanwhile would be missed.
        for found in _search_all(kinds):
            self.add(found)
        self.kinds |= kinds

    def add(self, instance: object) -> None:
        self._instances[id(instance)] = instance

    def alive(self) -> list[Any]:
        return [found for known in self._instances.valuerefs() if (found := known()) is not None]


_census = _Census()


def _with_subclasses(*bases: type | None) -> frozenset[type]:
    kinds = list(filter(None, bases))
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return frozenset(kinds)


def _search_all(kinds: frozenset[type]) -> list[Any]:
    # The default group is as old as anything wanted. If it is hidden, the script has called
    # gc.freeze() since. The launcher's own call came earlier, and hides only what it preloaded.
    world = dist.group.WORLD
    found = _search(kinds | {type(world)} if gc.is_tracked(world) else kinds)
    if gc.is_tracked(world) and not any(each is world for each in found):
        gc.unfreeze()
        try:
            found = _search(kinds)
        finally:
            gc.freeze()
    return [each for each in found if type(each) in kinds]


def _search(kinds: frozenset[type]) -> list[Any]:
    objects = gc.get_objects()
    # No Python code runs for an object, as there can be millions and the job is waiting.
    found = list(compress(objects, map(kinds.__contains__, map(type, objects))))
    objects.clear()
    return found
