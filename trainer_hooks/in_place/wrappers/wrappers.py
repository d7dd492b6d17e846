"""Makes the script's DDP, meshes, FSDP2 and samplers follow a change of ranks."""

import gc
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer_hooks.in_place import internals
from trainer_hooks.in_place.wrappers.ddp import FollowedDdp, ddp_obstacle
from trainer_hooks.in_place.wrappers.heap import CannotFollow, Heap
from trainer_hooks.in_place.wrappers.samplers import Samplers
from trainer_hooks.in_place.wrappers.shards import Shards
from trainer_hooks.state.entries.inventory import Inventory

__all__ = ["CannotFollow", "Survey", "Wrappers"]


class Survey(NamedTuple):
    obstacle: str  # why they cannot follow
    sharded: list[dist.ProcessGroup]  # the groups that some state is sharded over
    fingerprint: int  # equal on a member and on a standby, if their set-ups built the same


class Wrappers:
    """Everything of torch's in this process that keeps a rank or a size, in the state or not."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._ddps = weakref.WeakKeyDictionary[DistributedDataParallel, FollowedDdp]()
        self._samplers = Samplers()
        # The flags that suspend gradient sync, and were up at a boundary.
        self._flags = weakref.WeakKeyDictionary[object, set[str]]()

    def survey(self) -> Survey:
        """Looks at what the script has built. Call it at a boundary; it searches the heap."""
        heap, shards, obstacle = self._search(Shards.mesh_obstacle)
        if obstacle:
            return Survey(obstacle, [], 0)
        ddps = heap.of(DistributedDataParallel)
        for ddp in ddps:
            if ddp not in self._ddps:
                self._ddps[ddp] = FollowedDdp(ddp)
        for owner, name in [*((ddp, "require_backward_grad_sync") for ddp in ddps), *shards.flags]:
            raised = self._flags.setdefault(owner, set())
            (raised.add if getattr(owner, name) else raised.discard)(name)
        built = [followed.description for followed in self._ddps.values()]
        built += [*shards.descriptions(), *self._parameters(shards.originals())]
        fingerprint = zlib.crc32("\n".join(sorted(built)).encode())
        return Survey("", shards.groups(), fingerprint)

    def follow(self, renew: bool) -> None:
        """Brings all of them to the ranks that the groups now have, and out of any step under way.

        It runs no collective. `renew` must be the same on all ranks, and true if any is new or
        reloads. A rank that has another place in a shard group must be restored afterwards.
        Raises `CannotFollow`, after which the process is only fit to end.
        """
        heap, shards, obstacle = self._search(Shards.move_obstacle)
        if obstacle:
            raise CannotFollow(obstacle)
        shards.follow()
        self._samplers.follow(heap)
        for ddp in heap.of(DistributedDataParallel):
            (self._ddps.get(ddp) or FollowedDdp(ddp)).follow(renew)
        for owner, names in self._flags.items():
            for name in names:
                setattr(owner, name, True)

    def token(self) -> int:
        """Returns a digest of the order of DDP's buckets, which all ranks must agree on."""
        return sum(followed.token() for followed in self._ddps.values()) % 2**31

    def step_ends(self) -> None:
        """Notes that the step of the last `token()` has finished, so that all ranks agreed on it.

        Until that shows a wrapper's buckets to be final, `follow` renews its reducer in any case.
        """
        for followed in self._ddps.values():
            followed.step_ends()

    def _search(self, check: Callable[[Shards], str]) -> tuple[Heap, Shards, str]:
        """Finds what there is, and the first obstacle, of which `check` may add one."""

        def search() -> tuple[Heap, Shards, str]:
            heap = Heap()
            shards = Shards(heap, self._inventory)
            return heap, shards, self._obstacle(heap, shards) or check(shards)

        heap, shards, obstacle = search()
        ddps = heap.of(DistributedDataParallel)
        if not obstacle and (len(ddps) < 2 or all(ddp in self._ddps for ddp in ddps)):
            return heap, shards, ""
        # What the script has dropped must not count, and not all ranks have collected it.
        del heap, shards, ddps
        gc.collect()
        return search()

    def _obstacle(self, heap: Heap, shards: Shards) -> str:
        for module, name, why in internals.classes.RANK_KEEPERS:
            for found in heap.of(internals.classes.loaded_class(module, name)):
                return f"the script has a {type(found).__name__}, which {why}"
        obstacles = [
            *map(ddp_obstacle, heap.of(DistributedDataParallel)),
            shards.fsdp_obstacle(),
            self._samplers.obstacle(heap),
        ]
        return min(filter(None, obstacles), default="")

    def _parameters(self, originals: dict[int, Any]) -> Iterator[str]:
        """Describes the parameters that every rank should have, as they are between steps."""
        for entry in self._inventory.modules:
            for name, found in () if entry.per_rank else entry.obj.named_parameters():
                parameter = originals.get(id(found), found)
                if not nn.parameter.is_lazy(parameter):
                    yield f"{entry.name}.{name} {list(parameter.shape)} {parameter.dtype}"
