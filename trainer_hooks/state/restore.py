"""Brings a script's state back from a snapshot taken at any world size."""

from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from ftd.protocol.snapshots import rank_file, rank_key, shared_file
from trainer_hooks.state.entry import Entry, Load, Targets
from trainer_hooks.state.files import STRUCTURE_KEY
from trainer_hooks.state.interface import Place, Source, StateError, require_same_keys
from trainer_hooks.state.inventory import FORMAT_VERSION, Inventory
from trainer_hooks.state.reader import Reader, StoredFile
from trainer_hooks.state.rng import derive_random_state, restore_random_state
from trainer_hooks.state.shards import is_dtensor
from trainer_hooks.state.values import Node


class Restore:
    def __init__(self, inventory: Inventory, place: Place, source: Source) -> None:
        self._inventory, self._place, self._source = inventory, place, source
        self._module_views = [entry.view() for entry in inventory.modules]
        self._object_leaves = [entry.current_leaves() for entry in inventory.objects]
        present = [value for view in self._module_views for value in view.items.values()]
        present += [leaf.tensor for leaves in self._object_leaves for leaf in leaves.values()]
        self._script_sharded = any(map(is_dtensor, present))
        self._reader = Reader()
        self._files: dict[str, StoredFile] = {}

        ranks = sorted(source.ranks)
        same_size = source.layout.world_size == place.world_size
        self._exact = same_size and place.rank in ranks
        self._inherits = self._exact or (not same_size and place.rank < len(ranks))
        # The saved rank that this one continues, or else takes only a seed from.
        self._ancestor: int | None = place.rank
        if not self._exact:
            self._ancestor = ranks[place.rank % len(ranks)] if ranks else None

        self._common = _checked(self._shared_file(0).structure(STRUCTURE_KEY))
        self._own = None
        if (rank := self._ancestor) is not None:
            self._own = _checked(self._rank_file(rank).structure(rank_key(rank, STRUCTURE_KEY)))

    def run(self) -> None:
        self._require_same_entries()
        loads = list(self._stage())
        self._reader.fill(self._files_by_preference())
        for load in loads:
            load()
        # Last, as loading may draw random numbers.
        if not self._exact or self._own is None:
            saved = msgspec.msgpack.encode(self._own["random"] if self._own else self._common)
            derive_random_state(saved, self._source.step, self._place.rank)
        else:
            restore_random_state(self._own["random"])

    def _require_same_entries(self) -> None:
        kinds = self._common["kinds"]
        require_same_keys("", kinds, [entry.name for entry in self._inventory.entries])
        for entry in self._inventory.entries:
            if entry.kind != kinds[entry.name]:
                raise StateError(
                    f"{entry.name} is of kind {entry.kind} in the script but "
                    f"{kinds[entry.name]} in the checkpoint"
                )

    def _stage(self) -> Iterator[Load]:
        inventory = self._inventory
        for module, view in zip(inventory.modules, self._module_views, strict=True):
            if self._is_restored(module):
                yield module.stage(self._node(module), view, self._targets(module))
        for other, leaves in zip(inventory.objects, self._object_leaves, strict=True):
            if self._is_restored(other):
                yield other.stage(self._node(other), leaves, self._targets(other))
        # After the schedulers, some of which set lr as they load.
        owners = inventory.owners(self._module_views)
        for optimizer in inventory.optimizers:
            if self._is_restored(optimizer):
                yield optimizer.stage(self._node(optimizer), owners, self._targets(optimizer))

    def _is_restored(self, entry: Entry) -> bool:
        return self._inherits or not entry.per_rank

    def _node(self, entry: Entry) -> Node:
        structure = self._own if entry.per_rank else self._common
        assert structure is not None
        return structure["entries"][entry.name]

    def _targets(self, entry: Entry) -> Targets:
        def request(key: str, tensor: torch.Tensor) -> None:
            if (rank := self._ancestor) is not None:
                own_key = rank_key(rank, key)
                if entry.per_rank or (self._exact and own_key in self._rank_file(rank).chunks):
                    key = own_key
            self._reader.request(key, tensor)

        return Targets(request, self._source.layout.sharded, self._script_sharded)

    def _files_by_preference(self) -> Iterator[StoredFile]:
        layout = self._source.layout
        if self._ancestor is not None:
            yield self._rank_file(self._ancestor)
        yield from map(self._shared_file, range(layout.shared_parts))
        if layout.sharded:
            # Shards go in rank order, so those of this rank are likely near the same fraction.
            middle = (self._place.rank + 0.5) * layout.world_size / self._place.world_size
            others = set(self._source.ranks) - {self._ancestor}
            yield from map(self._rank_file, sorted(others, key=lambda r: abs(r + 0.5 - middle)))

    def _shared_file(self, part: int) -> StoredFile:
        return self._open(shared_file(part), whole=not self._script_sharded)

    def _rank_file(self, rank: int) -> StoredFile:
        return self._open(rank_file(rank), whole=self._exact and not self._source.layout.sharded)

    def _open(self, name: str, *, whole: bool) -> StoredFile:
        if name not in self._files:
            self._files[name] = StoredFile(self._source, name, whole=whole)
        return self._files[name]


def _checked(structure: Any) -> dict[str, Any]:
    version = structure.get("version") if isinstance(structure, dict) else None
    if version != FORMAT_VERSION:
        raise StateError(
            f"the checkpoint has format version {version}; this ftd reads version {FORMAT_VERSION}"
        )
    return dict(structure)
