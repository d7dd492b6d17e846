"""Which file each tensor goes to. All ranks reach the same answer without talking."""

import hashlib
import heapq
import mmap
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from xxhash import xxh3_64_intdigest

from ftd.protocol.consistency import Section
from ftd.protocol.snapshots import (
    NONFINITE_ALLOWED_KEY,
    SHARDING_KEY,
    TENSORS_KEY,
    Layout,
    rank_file,
    rank_key,
    shared_file,
)
from trainer_hooks.internals import is_dtensor, local_shard
from trainer_hooks.state.encoding.files import (
    DTYPE_NAMES,
    STRUCTURE_KEY,
    Chunk,
    FileLayout,
    round_up,
    stored_form,
)
from trainer_hooks.state.encoding.values import Leaf, Role
from trainer_hooks.state.entries.inventory import SHARED_STRUCTURE, Encoded, Inventory
from trainer_hooks.state.entries.modules import ModuleEntry
from trainer_hooks.state.interface import Notify, Place, StateError
from trainer_hooks.state.snapshot.replicas import Replicas
from trainer_hooks.state.snapshot.sections import SavedIn, SortedLeaf, sort_leaves
from trainer_hooks.state.tensors.shards import Box, is_sharded, local_box, saves_shard

MIN_PART_BYTES = 4 << 20
MAX_PARTS = 128
_MIN_STRUCTURE_ROOM = 256 << 10
_BUFFERS = (Role.BUFFER, Role.BROADCAST_BUFFER)


class ShareLayout:
    """The files that one local rank's buffer holds, and where."""

    def __init__(self, files: Sequence[FileLayout], rooms: Sequence[int]) -> None:
        """`rooms` are for the files' structures."""
        self.files: list[tuple[FileLayout, int]] = []
        end = 0
        for file, room in zip(files, rooms, strict=True):
            self.files.append((file, end))
            end = round_up(end + file.fixed_bytes + room, mmap.PAGESIZE)
        self.nbytes = max(end, mmap.PAGESIZE)
        self.chunks = [(c, at + start) for file, at in self.files for c, start in file.chunks]


class Planner:
    """Makes plans, and reuses the last one while the state keeps its shape."""

    def __init__(self, place: Place, allow_nonfinite: Sequence[str], notify: Notify) -> None:
        self.replicas = Replicas(place.world_size, notify)
        self.differing: frozenset[Section] = frozenset()  # each rank is to save its own
        self._place, self._allow_nonfinite = place, allow_nonfinite
        self._last: tuple[object, Plan] | None = None
        self._frozen = WeakIdKeyDictionary()

    def move(self, place: Place) -> None:
        self._place = place
        self.replicas.resize(place.world_size)

    def note_frozen(self, inventory: Inventory) -> None:
        """Notes which parameters need no gradient, before any one rank has changed that alone."""
        held = (parameter for entry in inventory.modules for parameter in entry.obj.parameters())
        self._frozen, self._last = WeakIdKeyDictionary(), None
        for parameter in held:
            if not parameter.requires_grad:
                self._frozen[parameter] = True

    def plan(self, encoded: Encoded) -> "Plan":
        """Returns the last plan if it still fits, or else a new one."""
        differing, last = self.differing, self._last
        signature = differing, self.replicas.version, _signature(encoded)
        if last is None or last[0] != signature or len(encoded.structure) > last[1].room:
            leaves = sort_leaves(encoded.trees, self._place, self.replicas.by_address(), differing)
            apart = self._frozen_keys(encoded)
            plan = Plan(encoded, leaves, self._place, self._allow_nonfinite, apart)
            last = self._last = signature, plan
        return last[1]

    def _frozen_keys(self, encoded: Encoded) -> dict[str, str]:
        """Returns the entry of each untrained parameter, where an entry has a file's worth."""
        found: dict[str, str] = {}
        for entry, tree in encoded.trees.items():
            frozen = [
                leaf
                for leaf in tree.leaves.values()
                if isinstance(entry, ModuleEntry) and isinstance(leaf.tensor, nn.Parameter)
                if leaf.role is Role.OTHER or leaf.tensor in self._frozen
            ]
            if sum(leaf.tensor.numel() * leaf.tensor.itemsize for leaf in frozen) >= MIN_PART_BYTES:
                found |= {leaf.key: entry.name for leaf in frozen}
        return found


class Plan:
    """The layout of one rank's snapshot, and the sections that its digests cover.

    It holds no tensors, so it stays right for as long as keys, shapes and dtypes do. `frozen` has
    the entry of each key that is unlikely to change. Those get files of their own, entry by entry,
    which then need not be uploaded again.
    """

    def __init__(
        self,
        encoded: Encoded,
        leaves: Iterable[SortedLeaf],
        place: Place,
        allow_nonfinite: Sequence[str],
        frozen: Mapping[str, str],
    ) -> None:
        self.place, self._allow_nonfinite = place, allow_nonfinite
        self.room = max(_MIN_STRUCTURE_ROOM, 1 << (2 * len(encoded.structure)).bit_length())
        self.keys = [leaf.key for leaf in encoded.leaves]
        self.leaf_index: dict[str, int] = {}  # by stored key
        self.assumed: dict[Section, list[int]] = {}
        self.kept: dict[Section, list[int]] = {}
        self.compared: dict[int, int] = {}  # the leaves in those, with digests of their forms
        self._shares: dict[int, ShareLayout] = {}
        self._allowed: dict[str, str] = {}
        self._tensors: dict[str, Any] = {}
        self._own: list[Chunk] = []
        self._first: list[Chunk] = []
        self._shared: list[Chunk] = []
        self._frozen = frozen
        self._frozen_shards: dict[str, list[Chunk]] = {}  # by entry
        used = set()
        for index, (leaf, saved_in, assumed, kept) in enumerate(leaves):
            used.add(saved_in)
            self._place_leaf(index, leaf, saved_in)
            for sections, section in ((self.assumed, assumed), (self.kept, kept)):
                if section is not None:
                    sections.setdefault(section, []).append(index)
                    form = f"{leaf.tensor.dtype} {leaf.tensor.shape}"
                    self.compared[index] = xxh3_64_intdigest(form.encode())
        by_entry: dict[str, list[Chunk]] = {"": []}
        for chunk in self._shared:
            by_entry.setdefault(frozen.get(chunk.key, ""), []).append(chunk)
        self._parts = [
            p for _, some in sorted(by_entry.items()) for p in pack(some, place.world_size)
        ]
        self._parts[0] += self._first
        described = repr(sorted((c.key, str(c.dtype), c.box.sizes) for c in self._shared))
        described += "".join(sorted(f" {c.key}" for c in self._shared if c.key in frozen))
        self.layout = Layout(
            place.world_size,
            len(self._parts),
            hashlib.blake2b(described.encode(), digest_size=16).hexdigest(),
            sharded=not used.isdisjoint((SavedIn.SHARD, SavedIn.OWN_SHARD)),
            per_rank=any(entry.per_rank for entry in encoded.trees),
            rank_parts=1 + len(self._frozen_shards),
        )

    def share(self, local_rank: int) -> ShareLayout:
        """Returns a local rank's shared files, and its own files if it is this rank."""
        if not 0 <= local_rank < self.place.local_world_size:
            raise ValueError(f"this host has no local rank {local_rank}")
        if local_rank not in self._shares:
            parts = range(local_rank, len(self._parts), self.place.local_world_size)
            files = [self._shared_file(part) for part in parts]
            rooms = [len(SHARED_STRUCTURE)] * len(files)
            if local_rank == self.place.local_rank:
                frozen = [chunks for _, chunks in sorted(self._frozen_shards.items())]
                files += [self._rank_file(*part) for part in enumerate([self._own, *frozen])]
                rooms += [self.room, *[0] * len(frozen)]
            self._shares[local_rank] = ShareLayout(files, rooms)
        return self._shares[local_rank]

    def _place_leaf(self, index: int, leaf: Leaf, saved_in: SavedIn) -> None:
        """Adds a tensor's chunks to the files that it is saved in."""
        rank, box = self.place.rank, local_box(leaf.key, leaf.tensor)
        has_plain_key = saved_in is not SavedIn.PER_RANK and (
            saved_in is not SavedIn.OWN or rank == 0
        )
        if saved_in in (SavedIn.PER_RANK, SavedIn.BOTH) or not has_plain_key:
            self._own.append(self._chunk(index, leaf, rank_key(rank, leaf.key), box))
        if not has_plain_key:
            return
        whole = self._chunk(index, leaf, leaf.key, Box.whole(leaf.tensor.shape))
        self._tensors[leaf.key] = {"dtype": DTYPE_NAMES[whole.dtype], "shape": whole.box.sizes}
        if saved_in is SavedIn.SHARED:
            self._shared.append(whole)
        elif saved_in in (SavedIn.FIRST_PART, SavedIn.BOTH):
            self._first.append(whole)
        elif saved_in is SavedIn.OWN:
            self._own.append(whole)
        else:
            # Every rank must come to as many files, and only a mesh of them all makes sure of that.
            is_apart = leaf.key in self._frozen and _is_sharded_over(leaf, self.place.world_size)
            file = (
                self._frozen_shards.setdefault(self._frozen[leaf.key], [])
                if is_apart
                else self._own
            )
            if box.volume and (saved_in is SavedIn.OWN_SHARD or saves_shard(leaf.key, leaf.tensor)):
                file.append(Chunk(leaf.key, *stored_form(leaf.tensor.dtype, box)))

    def _chunk(self, index: int, leaf: Leaf, key: str, box: Box) -> Chunk:
        if key in self.leaf_index:
            raise StateError(f"{leaf.key} names two tensors; rename one entry of the state")
        self.leaf_index[key] = index
        if any(fnmatchcase(leaf.key, pattern) for pattern in self._allow_nonfinite):
            self._allowed[key] = "any"
        elif leaf.role in _BUFFERS:
            self._allowed[key] = "inf"
        return Chunk(key, *stored_form(leaf.tensor.dtype, box))

    def _metadata(self, chunks: Sequence[Chunk]) -> dict[str, Any]:
        allowed = {c.key: self._allowed[c.key] for c in chunks if c.key in self._allowed}
        return {NONFINITE_ALLOWED_KEY: allowed}

    def _shared_file(self, part: int) -> FileLayout:
        chunks = self._parts[part]
        if part > 0:
            return FileLayout(shared_file(part), chunks, self._metadata(chunks), None)
        metadata = {**self._metadata(chunks), TENSORS_KEY: self._tensors}
        return FileLayout(shared_file(part), chunks, metadata, STRUCTURE_KEY)

    def _rank_file(self, part: int, chunks: Sequence[Chunk]) -> FileLayout:
        offsets = {chunk.key: chunk.box.offsets for chunk in chunks}
        structure_key = None if part else rank_key(self.place.rank, STRUCTURE_KEY)
        if structure_key:
            offsets[structure_key] = (0,)
        metadata = self._metadata(chunks)
        metadata[SHARDING_KEY] = {key: {"saved_offsets": at} for key, at in offsets.items()}
        return FileLayout(rank_file(self.place.rank, part), chunks, metadata, structure_key)


def _is_sharded_over(leaf: Leaf, ranks: int) -> bool:
    return is_sharded(leaf.tensor) and leaf.tensor.device_mesh.size() == ranks


def pack(chunks: list[Chunk], world_size: int) -> list[list[Chunk]]:
    """Spreads the chunks evenly, largest first.

    One part a rank lets a host's ranks split the copy while the hosts split the upload.
    """
    total = sum(chunk.nbytes for chunk in chunks)
    count = max(1, min(world_size, MAX_PARTS, total // MIN_PART_BYTES))
    parts: list[list[Chunk]] = [[] for _ in range(count)]
    loads = [(0, part) for part in range(count)]
    for chunk in sorted(chunks, key=lambda chunk: (-chunk.nbytes, chunk.key)):
        load, part = loads[0]
        parts[part].append(chunk)
        heapq.heapreplace(loads, (load + chunk.nbytes, part))
    return [parts[0], *(part for part in parts[1:] if part)]


def _signature(encoded: Encoded) -> list[tuple[Any, ...]]:
    return [
        (key, role, tensor.dtype, tensor.shape, _sharding(tensor))
        for key, tensor, role, _ in encoded.leaves
    ]


def _sharding(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    if not is_dtensor(tensor):
        return None
    return tensor.device_mesh, tensor.placements, local_shard(tensor).shape
