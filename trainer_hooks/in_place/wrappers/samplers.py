"""Makes a DistributedSampler, such as that of a validation loader, follow the ranks."""

import weakref
from typing import Any

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from trainer_hooks.in_place import internals
from trainer_hooks.in_place.wrappers.heap import Heap


class Samplers:
    """Follows the samplers that share a dataset out over the whole world."""

    def __init__(self) -> None:
        self._place = _place()  # as the samplers know it
        self._whole = weakref.WeakSet[Any]()  # each rank reads all of these, whatever its place

    def obstacle(self, heap: Heap) -> str:
        iterators = heap.of(internals.classes.loaded_class(*internals.classes.LOADER_ITERATOR))
        under_way = {id(internals.classes.unfinished_sampler(batches)) for batches in iterators}
        for sampler in self._sharing(heap):
            name = type(sampler).__name__
            is_stock = type(sampler) is DistributedSampler
            if not is_stock or (sampler.rank, sampler.num_replicas) != self._place:
                return f"a {name} shares its samples out in a way that ftd cannot change"
            if id(sampler) in under_way:
                return f"a DataLoader is within a pass over a {name}; use an ElasticLoader"
        return ""

    def follow(self, heap: Heap) -> None:
        sharing, self._place = self._sharing(heap), _place()
        rank, size = self._place
        for sampler in sharing:
            fresh = DistributedSampler[Any](
                sampler.dataset, size, rank, drop_last=sampler.drop_last
            )
            for name in ("rank", "num_replicas", "num_samples", "total_size"):
                setattr(sampler, name, getattr(fresh, name))

    def _sharing(self, heap: Heap) -> list[Any]:
        samplers = heap.of(DistributedSampler)
        if self._place[1] > 1:
            self._whole.update(s for s in samplers if getattr(s, "num_replicas", 1) == 1)
        return [sampler for sampler in samplers if sampler not in self._whole]


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
