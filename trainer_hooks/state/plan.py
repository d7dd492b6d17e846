"""Which file each tensor goes to. All ranks reach the same answer without talking."""

import hashlib
import heapq
import json
import mmap
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from ftd.protocol.snapshots import (
    NONFINITE_ALLOWED_KEY,
    SHARDING_KEY,
    TENSORS_KEY,
    Layout,
    rank_file,
    rank_key,
    shared_file,
)
from trainer_hooks.state.files import (
    DTYPE_NAMES,
    STRUCTURE_KEY,
    Chunk,
    FileLayout,
    round_up,
    stored_form,
)
from trainer_hooks.state.interface import Place, StateError
from trainer_hooks.state.inventory import Encoded
from trainer_hooks.state.shards import Box, is_dtensor, is_sharded, local_box, saves_shard
from trainer_hooks.state.values import SMALL_BYTES, Leaf, Role

MIN_PART_BYTES = 4 << 20
MAX_PARTS = 128
_MIN_STRUCTURE_ROOM = 256 << 10
_BUFFERS = (Role.BUFFER, Role.BROADCAST_BUFFER)
_DRIFTING = (*_BUFFERS, Role.RENORMED)  # may differ between ranks


class Share:
    """The files that one buffer holds, and where."""

    def __init__(self, files: Sequence[FileLayout], structure_room: Sequence[int]) -> None:
        self.files: list[tuple[FileLayout, int]] = []
        end = 0
        for file, room in zip(files, structure_room, strict=True):
            self.files.append((file, end))
            end = round_up(end + file.fixed_bytes + room, mmap.PAGESIZE)
        self.nbytes = max(end, mmap.PAGESIZE)
        self.chunks = [(c, at + start) for file, at in self.files for c, start in file.chunks]


class Plan:
    """Holds no tensors, so it stays right for as long as keys, shapes and dtypes do."""

    def __init__(self, encoded: Encoded, place: Place, allow_nonfinite: Sequence[str]) -> None:
        self._place, self._allow_nonfinite = place, allow_nonfinite
        self._signature = _signature(encoded)
        self._rooms = _room(encoded.common_structure), _room(encoded.own_structure)
        self._shares: dict[int, Share] = {}
        self.leaf_index: dict[str, int] = {}  # by stored key, into common then own leaves
        self._allowed: dict[str, str] = {}
        self._tensors: dict[str, Any] = {}
        self._own: list[Chunk] = []
        drifting, replicated, sharded = [], [], False
        for index, leaf in enumerate(encoded.common_leaves):
            whole = self._chunk(index, leaf, leaf.key, Box.whole(leaf.tensor.shape))
            self._tensors[leaf.key] = {"dtype": DTYPE_NAMES[whole.dtype], "shape": whole.box.sizes}
            box = local_box(leaf.key, leaf.tensor)
            if is_sharded(leaf.tensor):
                sharded = True
                if box.volume and saves_shard(leaf.key, leaf.tensor):
                    self._own.append(Chunk(leaf.key, *stored_form(leaf.tensor.dtype, box)))
            elif leaf.role in _DRIFTING:
                drifting.append(whole)
                if self._needs_own_copy(leaf.role, whole.nbytes):
                    self._add_own(index, leaf)
            else:
                replicated.append(whole)
        for index, leaf in enumerate(encoded.own_leaves, len(encoded.common_leaves)):
            if is_dtensor(leaf.tensor):
                raise StateError(f"{leaf.key}: a DTensor spans ranks, so it cannot be PerRank")
            self._add_own(index, leaf)
        self._parts = pack(drifting, replicated, place.world_size)
        described = json.dumps(self._tensors, sort_keys=True).encode()
        fingerprint = hashlib.blake2b(described, digest_size=16).hexdigest()
        self.layout = Layout(
            place.world_size, len(self._parts), fingerprint, sharded, encoded.per_rank
        )

    def fits(self, encoded: Encoded) -> bool:
        return (
            len(encoded.common_structure) <= self._rooms[0]
            and len(encoded.own_structure) <= self._rooms[1]
            and _signature(encoded) == self._signature
        )

    def share(self, local_rank: int) -> Share:
        if not 0 <= local_rank < self._place.local_world_size:
            raise ValueError(f"this host has no local rank {local_rank}")
        if local_rank not in self._shares:
            parts = range(local_rank, len(self._parts), self._place.local_world_size)
            files = [self._shared_file(part) for part in parts]
            rooms = [self._rooms[0] if part == 0 else 0 for part in parts]
            if local_rank == self._place.local_rank:
                files.append(self._rank_file())
                rooms.append(self._rooms[1])
            self._shares[local_rank] = Share(files, rooms)
        return self._shares[local_rank]

    def _chunk(self, index: int, leaf: Leaf, key: str, box: Box) -> Chunk:
        if key in self.leaf_index:
            raise StateError(f"{leaf.key} names two tensors; rename one entry of the state")
        self.leaf_index[key] = index
        if any(fnmatchcase(leaf.key, pattern) for pattern in self._allow_nonfinite):
            self._allowed[key] = "any"
        elif leaf.role in _BUFFERS:
            self._allowed[key] = "inf"
        return Chunk(key, *stored_form(leaf.tensor.dtype, box))

    def _add_own(self, index: int, leaf: Leaf) -> None:
        key = rank_key(self._place.rank, leaf.key)
        self._own.append(self._chunk(index, leaf, key, Box.whole(leaf.tensor.shape)))

    def _needs_own_copy(self, role: Role, nbytes: int) -> bool:
        place = self._place
        if role is Role.BROADCAST_BUFFER and nbytes > SMALL_BYTES:
            # Only rank 0's matters, and the first part may come from another host.
            return place.rank == 0 and place.world_size > place.local_world_size
        return place.world_size > 1

    def _metadata(self, chunks: Sequence[Chunk]) -> dict[str, Any]:
        allowed = {c.key: self._allowed[c.key] for c in chunks if c.key in self._allowed}
        return {NONFINITE_ALLOWED_KEY: allowed}

    def _shared_file(self, part: int) -> FileLayout:
        chunks = self._parts[part]
        if part > 0:
            return FileLayout(shared_file(part), chunks, self._metadata(chunks), None)
        metadata = {**self._metadata(chunks), TENSORS_KEY: self._tensors}
        return FileLayout(shared_file(part), chunks, metadata, STRUCTURE_KEY)

    def _rank_file(self) -> FileLayout:
        structure_key = rank_key(self._place.rank, STRUCTURE_KEY)
        offsets = {chunk.key: chunk.box.offsets for chunk in self._own} | {structure_key: (0,)}
        metadata = self._metadata(self._own)
        metadata[SHARDING_KEY] = {key: {"saved_offsets": at} for key, at in offsets.items()}
        return FileLayout(rank_file(self._place.rank), self._own, metadata, structure_key)


def pack(first: list[Chunk], others: list[Chunk], world_size: int) -> list[list[Chunk]]:
    """Spreads `others` evenly, largest first, over parts of which the first starts with `first`.

    One part a rank lets a host's ranks split the copy while the hosts split the upload.
    """
    first_bytes = sum(chunk.nbytes for chunk in first)
    total = first_bytes + sum(chunk.nbytes for chunk in others)
    count = max(1, min(world_size, MAX_PARTS, total // MIN_PART_BYTES))
    parts: list[list[Chunk]] = [list(first), *([] for _ in range(count - 1))]
    loads = sorted([(first_bytes, 0), *((0, part) for part in range(1, count))])
    for chunk in sorted(others, key=lambda chunk: (-chunk.nbytes, chunk.key)):
        load, part = loads[0]
        parts[part].append(chunk)
        heapq.heapreplace(loads, (load + chunk.nbytes, part))
    return [parts[0], *(part for part in parts[1:] if part)]


def _room(structure: bytes) -> int:
    return max(_MIN_STRUCTURE_ROOM, 1 << (2 * len(structure)).bit_length())


def _signature(encoded: Encoded) -> list[tuple[Any, ...]]:
    return [
        (key, role, tensor.dtype, tensor.shape, _sharding(tensor))
        for key, tensor, role in encoded.common_leaves + encoded.own_leaves
    ]


def _sharding(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    if not is_dtensor(tensor):
        return None
    return tensor.device_mesh, tensor.placements, tensor._local_tensor.shape
