"""Which tensors DDP keeps in step, and whether the script still lets it."""

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainer_hooks.internals import PLAIN_TENSORS, collectives_begun, skips_averaging
from trainer_hooks.state.entries.optimizers import parameters_of
from trainer_hooks.state.interface import Notify

T = TypeVar("T")


def instances(kind: type[T]) -> list[T]:
    """Returns every live object of a class, by a search of the whole heap.

    The state may hold only what a wrapper wraps, or an object that holds it out of sight.
    """
    return [obj for obj in gc.get_objects() if issubclass(type(obj), kind)]


class Replicated(NamedTuple):
    group: str  # empty if it is all ranks
    is_buffer: bool
    is_synced: bool


DdpLookup = Callable[[torch.Tensor], Replicated | None]


class Replicas:
    """Knows the DDP wrappers in this process, and which of them still average their gradients."""

    def __init__(self, world_size: int, notify: Notify) -> None:
        self._world_size, self._notify = world_size, notify
        self._wrappers: list[weakref.ref[DistributedDataParallel]] = []
        self._unsynced = weakref.WeakSet[DistributedDataParallel]()
        self._collectives = weakref.WeakKeyDictionary[Optimizer, dict[int, int]]()
        self.version = 0  # rises when `by_address` would give another answer

    def resize(self, world_size: int) -> None:
        self._world_size = world_size
        self._collectives.clear()  # new communicators count from the start
        self.version += 1

    def find(self, may_grow: bool = False) -> None:
        if (may_grow or self._world_size > 1) and dist.is_available() and dist.is_initialized():
            found = (w for w in instances(DistributedDataParallel) if hasattr(w, "reducer"))
            self._wrappers = [weakref.ref(wrapper) for wrapper in found]
            self.version += 1

    def by_address(self) -> DdpLookup:
        """Returns a function that says how DDP replicates a tensor, or None if it does not.

        It goes by address, since a `state_dict()` gives other tensors over the same memory.
        """
        table: dict[int, Replicated] = {}
        for wrapper in self._live() if self._world_size > 1 else ():
            ranks = dist.get_process_group_ranks(wrapper.process_group)
            group = "" if len(ranks) == self._world_size else f"with rank {min(ranks)}"
            for is_buffer, named in [
                (False, wrapper.module.named_parameters()),
                (True, wrapper.module.named_buffers() if wrapper.broadcast_buffers else ()),
            ]:
                held = (t for name, t in named if name not in wrapper.parameters_to_ignore)
                replicated = Replicated(group, is_buffer, wrapper not in self._unsynced)
                table |= dict.fromkeys(_addresses(held) if len(ranks) > 1 else (), replicated)
        return lambda tensor: table.get(next(iter(_addresses([tensor])), 0))

    def stepped(self, optimizer: Optimizer) -> None:
        """Notices a step on gradients that were not averaged over all, as in local SGD."""
        if not self._wrappers or self._world_size == 1:
            return
        if (counts := self._collectives.get(optimizer)) is None:
            trained = set(map(id, parameters_of(optimizer)))
            own = (w for w in self._live() if not trained.isdisjoint(map(id, w.parameters())))
            counts = self._collectives[optimizer] = dict.fromkeys(map(id, own), -1)
        for wrapper in self._live():
            if id(wrapper) in counts and wrapper not in self._unsynced:
                before, now = counts[id(wrapper)], collectives_begun(wrapper.process_group) or 0
                counts[id(wrapper)] = now
                if 0 < before == now or skips_averaging(wrapper):
                    self._unsynced.add(wrapper)
                    self.version += 1
                    self._notify(
                        "deferred",
                        "an optimizer steps on gradients that DDP has not averaged, as in local "
                        "SGD, so each rank's copy is saved and none is checked for corruption",
                    )

    def _live(self) -> list[DistributedDataParallel]:
        return [wrapper for reference in self._wrappers if (wrapper := reference()) is not None]


def _addresses(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [t.data_ptr() for t in tensors if type(t) in PLAIN_TENSORS and t.numel()]
