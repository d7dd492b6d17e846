"""Finds the script's objects by their class, wherever it keeps them."""

import gc
from itertools import compress
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from trainer_hooks.in_place import internals

_WANTED = (
    *((module, name) for module, name, _ in internals.RANK_KEEPERS),
    *(internals.FSDP_STATE, internals.LOADER_ITERATOR, ("torch.distributed.tensor", "DTensor")),
)


class CannotFollow(RuntimeError):
    """Something in the script cannot follow this change of ranks, so the job has to restart."""


class Heap:
    """The live objects of the classes that matter to a change of ranks, from one search."""

    def __init__(self) -> None:
        kinds = [DistributedDataParallel, DeviceMesh, DistributedSampler, dist.ProcessGroup]
        kinds += filter(None, (internals.loaded_class(*name) for name in _WANTED))
        for kind in kinds:
            kinds += type.__subclasses__(kind)
        self._found = _search(frozenset(kinds))
        # The default group is as old as anything wanted. If it is hidden, the script has called
        # gc.freeze() since. The launcher's own call came earlier, and hides only what it preloaded.
        world = dist.group.WORLD
        if gc.is_tracked(world) and not any(found is world for found in self._found):
            gc.unfreeze()
            try:
                self._found = _search(frozenset(kinds))
            finally:
                gc.freeze()

    def of(self, kind: type | None) -> list[Any]:
        return [found for found in self._found if kind and issubclass(type(found), kind)]


def _search(kinds: frozenset[type]) -> list[Any]:
    objects = gc.get_objects()
    # No Python code runs for an object, as there can be millions and the job is waiting.
    found = list(compress(objects, map(kinds.__contains__, map(type, objects))))
    objects.clear()
    return found
