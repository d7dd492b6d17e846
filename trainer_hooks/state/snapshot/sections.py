"""Sorts tensors by what should keep them equal across ranks, and so by where they are saved."""

import enum
from collections.abc import Iterator, Mapping, Set
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from ftd.protocol.consistency import Section, SectionKind
from trainer_hooks.internals import is_dtensor
from trainer_hooks.state.encoding.values import SMALL_BYTES, Leaf, Role
from trainer_hooks.state.entries.entry import Entry, Tree
from trainer_hooks.state.interface import Place, StateError
from trainer_hooks.state.snapshot.replicas import DdpLookup, Replicated
from trainer_hooks.state.tensors.shards import is_sharded

# A section up to this size is saved by every rank, which costs less than finding out if it must.
OWN_COPY_BYTES = 1 << 20


class SavedIn(enum.Enum):
    """Which files a tensor is saved in."""

    SHARED = enum.auto()  # once a host, taken to be equal on all ranks
    FIRST_PART = enum.auto()  # once a host, though it may differ
    BOTH = enum.auto()  # that, and in each rank's file
    OWN = enum.auto()  # in each rank's file; rank 0's has the plain key
    PER_RANK = enum.auto()  # in each rank's file, under a key of that rank
    SHARD = enum.auto()  # by one of the ranks that hold it
    OWN_SHARD = enum.auto()  # by each


class SortedLeaf(NamedTuple):
    leaf: Leaf
    saved_in: SavedIn
    assumed: Section | None = None  # the digest that has to agree
    kept: Section | None = None  # the digest that may differ, as each rank saves its own


def sort_leaves(
    trees: Mapping[Entry, Tree], place: Place, lookup: DdpLookup, differing: Set[Section]
) -> Iterator[SortedLeaf]:
    """Yields each tensor with where it is saved, and the sections whose digests cover it."""
    meshes = cache(_on_mesh)
    for entry, tree in trees.items():
        sorter = _Sorter(entry, tree, place, lookup, differing)
        for leaf in tree.leaves.values():
            if entry.per_rank and is_dtensor(leaf.tensor):
                raise StateError(f"{leaf.key}: a DTensor spans ranks, so it cannot be PerRank")
            if entry.per_rank:
                yield SortedLeaf(leaf, SavedIn.PER_RANK)
            elif is_dtensor(tensor := leaf.tensor) and tensor.numel():
                mesh = meshes(tensor.device_mesh, tensor.placements, place)
                yield sorter.distributed(leaf, mesh)
            else:
                yield sorter.plain(leaf)


def small_kind(entry: Entry) -> SectionKind:
    return "scripted" if entry.is_scripted else "values"


class _Mesh(NamedTuple):
    replicas: str | None  # names the ranks that hold this rank's shard, if others do
    seat: str | None  # this rank's, if the mesh is only part of the job


def _on_mesh(mesh: Any, placements: tuple[Any, ...], place: Place) -> _Mesh:
    if (coordinate := mesh.get_coordinate()) is None:
        return _Mesh(None, "outside")
    index = (
        slice(None) if p.is_replicate() else c for p, c in zip(placements, coordinate, strict=True)
    )
    peers, ranks = mesh.mesh[tuple(index)].flatten().tolist(), mesh.mesh.flatten().tolist()
    replicas = "" if len(peers) == place.world_size else f"with rank {min(peers)}"
    seat = f"{ranks.index(place.rank)} of {len(ranks)}" if len(ranks) < place.world_size else None
    return _Mesh(replicas if len(peers) > 1 else None, seat)


class _Sorter:
    """Sorts the tensors of one entry."""

    def __init__(
        self, entry: Entry, tree: Tree, place: Place, lookup: DdpLookup, differing: Set[Section]
    ) -> None:
        self._name, self._place, self._differing = entry.name, place, differing
        self._lookup, self._small = lookup, small_kind(entry)
        plain = [leaf for leaf in tree.leaves.values() if not is_dtensor(leaf.tensor)]
        loose = [leaf for leaf in plain if not self._in_ddp(leaf) and not leaf.role.drifts]
        sizes = [leaf.tensor.nbytes for leaf in loose if not _is_weight(leaf)]
        self._has_many = sum(sizes) > OWN_COPY_BYTES
        weights = (leaf for leaf in loose if self._has_many or _is_weight(leaf))
        self._is_light = sum(leaf.tensor.nbytes for leaf in weights) <= OWN_COPY_BYTES

    def _in_ddp(self, leaf: Leaf) -> Replicated | None:
        return self._lookup(leaf.tensor if leaf.parameter is None else leaf.parameter)

    def _section(self, kind: SectionKind, group: str = "") -> Section:
        return Section(self._name, kind, group)

    def plain(self, leaf: Leaf) -> SortedLeaf:
        place, ddp = self._place, self._in_ddp(leaf)
        if place.world_size == 1:
            return SortedLeaf(leaf, SavedIn.SHARED)
        if (ddp.is_buffer and not ddp.group) if ddp else leaf.role is Role.BROADCAST_BUFFER:
            # Only rank 0's matters, and the first part may come from another host.
            is_needed = place.rank == 0 and place.world_size > place.local_world_size
            is_everywhere = is_needed or leaf.tensor.nbytes <= SMALL_BYTES
            saved_in = SavedIn.BOTH if is_everywhere else SavedIn.FIRST_PART
            return SortedLeaf(leaf, saved_in, kept=self._section("buffers"))
        if leaf.role.drifts or (ddp and ddp.is_buffer):
            return SortedLeaf(leaf, SavedIn.BOTH, kept=self._section(self._small))
        weights = self._section("weights")
        if ddp:
            synced = self._section("synced", ddp.group)
            is_checked = ddp.is_synced and synced.whole not in self._differing
            if ddp.group:  # other groups may hold other stages
                return SortedLeaf(leaf, SavedIn.OWN, synced if is_checked else None, weights)
            if is_checked:
                return SortedLeaf(leaf, SavedIn.SHARED, synced)
            return SortedLeaf(leaf, SavedIn.OWN, kept=synced)
        if not (self._has_many or _is_weight(leaf)):
            return SortedLeaf(leaf, SavedIn.BOTH, kept=self._section(self._small))
        if self._is_light or weights in self._differing:
            return SortedLeaf(leaf, SavedIn.BOTH if self._is_light else SavedIn.OWN, kept=weights)
        return SortedLeaf(leaf, SavedIn.SHARED, weights)

    def distributed(self, leaf: Leaf, mesh: _Mesh) -> SortedLeaf:
        synced = None if mesh.replicas is None else self._section("synced", mesh.replicas)
        has_drifted = synced is not None and synced.whole in self._differing
        if mesh.seat is not None:  # other meshes may hold other stages
            stage = self._section("weights", mesh.seat)
            return SortedLeaf(leaf, SavedIn.OWN_SHARD, None if has_drifted else synced, stage)
        if has_drifted:
            return SortedLeaf(leaf, SavedIn.OWN_SHARD, kept=synced)
        return SortedLeaf(
            leaf, SavedIn.SHARD if is_sharded(leaf.tensor) else SavedIn.SHARED, synced
        )


def _is_weight(leaf: Leaf) -> bool:
    """Whether it is a weight, and not a small value that may go to another rank in a resize."""
    tensor = leaf.tensor
    if tensor.nbytes > SMALL_BYTES or isinstance(tensor, nn.Parameter):
        return True
    return leaf.role is Role.TRAINED and not is_dtensor(leaf.parameter)
