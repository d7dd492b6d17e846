"""Which box of a global tensor this rank holds."""

import math
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch

from trainer_hooks.internals import (
    FORGETS_STRIDES,
    SHARD_PLACEMENTS,
    is_dtensor,
    local_shard,
    wrap_shard,
)
from trainer_hooks.state.interface import StateError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Box(NamedTuple):
    """A rectangular part of a global tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)


def is_sharded(tensor: torch.Tensor) -> TypeGuard["DTensor"]:
    return (
        is_dtensor(tensor)
        and tensor.numel() > 0
        and not all(placement.is_replicate() for placement in tensor.placements)
    )


def local_box(key: str, tensor: torch.Tensor) -> Box:
    """Returns the box that this rank holds, having checked the shard's shape against it."""
    if not is_dtensor(tensor) or tensor.numel() == 0:
        return Box.whole(tensor.shape)
    box = box_on(key, tensor.shape, tensor.device_mesh, tensor.placements)
    local = local_shard(tensor)
    if tuple(local.shape) != box.sizes and (local.numel() or box.volume):
        raise StateError(
            f"{key}: the local shard has shape {list(local.shape)}, but its placements "
            f"{tensor.placements} imply {list(box.sizes)}"
        )
    return box


def saves_shard(key: str, tensor: torch.Tensor) -> bool:
    """Whether this rank saves a shard that others hold too. The choice varies with the key."""
    assert is_dtensor(tensor)
    mesh, lot = tensor.device_mesh, zlib.crc32(key.encode())
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    for mesh_dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            lot, chosen = divmod(lot, mesh.size(mesh_dim))
            if coordinate[mesh_dim] != chosen:
                return False
    return True


def empty_beside(
    key: str, like: "DTensor", shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """A DTensor on the mesh of `like`, sharded as it is along the dimensions that they share."""
    from torch.distributed.tensor import Replicate

    def fits(placement: Any) -> bool:
        dim = getattr(placement, "dim", None)
        return dim is not None and len(shape) == like.ndim and shape[dim] == like.shape[dim]

    placements = [placement if fits(placement) else Replicate() for placement in like.placements]
    if tuple(shape) == like.shape:
        local, stride = torch.empty_like(local_shard(like), dtype=dtype), like.stride()
    else:
        sizes = box_on(key, shape, like.device_mesh, placements).sizes
        local = torch.empty(sizes, dtype=dtype, device=local_shard(like).device)
        stride = contiguous_strides(shape)
    return wrap_shard(local, like.device_mesh, placements, torch.Size(shape), stride)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def box_on(key: str, shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Box:
    """Returns the box that this rank would hold of a tensor of that shape."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:  # this rank holds none of it
        return Box((0,) * max(len(shape), 1), (0,) * max(len(shape), 1))
    offsets, sizes = [0] * len(shape), list(shape)
    for dim, mesh_dims in split_order(key, mesh.shape, placements).items():
        for mesh_dim in mesh_dims:
            chunk = -(-sizes[dim] // mesh.size(mesh_dim))
            start = min(chunk * coordinate[mesh_dim], sizes[dim])
            offsets[dim] += start
            sizes[dim] = min(chunk, sizes[dim] - start)
    return Box(tuple(offsets), tuple(sizes))


def split_order(
    key: str, mesh_shape: Sequence[int], placements: Sequence[Any]
) -> dict[int, list[int]]:
    """For each sharded dimension, the mesh dimensions that split it, outermost first.

    A strided shard splits what later mesh dimensions have already split, which is how FSDP2
    cuts a tensor-parallel weight. DTensor's own offsets disagree with that for some uneven sizes.
    """
    orders: dict[int, list[int]] = {}
    for mesh_dim, placement in reversed(list(enumerate(placements))):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in SHARD_PLACEMENTS:
            raise StateError(f"{key}: cannot save a DTensor placed as {placement}; redistribute it")
        order = orders.setdefault(placement.dim, [])
        pieces = [math.prod(mesh_shape[m] for m in order[:n]) for n in range(len(order) + 1)]
        factor = getattr(placement, "split_factor", 1)
        if factor not in pieces:
            raise StateError(f"{key}: placements {tuple(placements)} give a shard with gaps")
        if FORGETS_STRIDES and factor == 1 and min(pieces[-1], mesh_shape[mesh_dim]) > 1:
            raise StateError(
                f"{key}: placements {tuple(placements)} cannot be trusted, as torch before 2.10 "
                "gives them to anything computed from a tensor-parallel FSDP2 weight; make it "
                "with clone() and update it in place, or upgrade torch"
            )
        order.insert(pieces.index(factor), mesh_dim)
    return orders
