"""DeviceMesh. It has no way to change, and DTensors and the script refer to the object itself."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.distributed import device_mesh


def root_mesh(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return device_mesh._mesh_resources.get_root_mesh(mesh)  # before torch 2.10


def mesh_groups(mesh: Any) -> list[dist.ProcessGroup]:
    """Returns a group for each dimension, or none if the mesh has none for this rank."""
    names = getattr(mesh, "_dim_group_names", ())
    return list(map(torch._C._distributed_c10d._resolve_process_group, names))


def _modes(offsets: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the sizes and strides, outermost first, that lead to these offsets from 0."""
    modes: list[tuple[int, int]] = []
    while len(offsets) > 1:
        stride = offsets[1]
        size = next((n for n, at in enumerate(offsets) if at != n * stride), len(offsets))
        modes.insert(0, (size, stride))
        offsets = offsets[::size]
    return modes


def _mesh_layout(old: Any, places: Tensor) -> Any:
    """Returns a layout of the class of `old`, for a mesh at these places of its root's ranks."""
    axes = []
    for dim in range(places.ndim):
        line = places.movedim(dim, -1).reshape(-1, places.size(dim))[0]
        modes = _modes((line - line[0]).tolist())
        axes.append((tuple(size for size, _ in modes), tuple(stride for _, stride in modes)))
    if hasattr(old, "axes"):  # from torch 2.13
        return type(old)([type(old.axes[0])(*axis) for axis in axes])
    is_bare = isinstance(old.stride, int)  # as a flattened mesh's is
    nested = [
        (sizes, strides) if len(sizes) > 1 else (sizes[0], strides[0]) if sizes else (1, before)
        for (sizes, strides), before in zip(
            axes, [old.stride] if is_bare else old.stride, strict=True
        )
    ]
    return type(old)(*(nested[0] if is_bare else zip(*nested, strict=True)))


def mesh_fields(mesh: Any, ranks: Tensor, roots_ranks: Tensor) -> dict[str, Any]:
    """Returns the attributes that give a mesh these ranks, in a root mesh that has those."""
    coordinate = (ranks == dist.get_rank()).nonzero()[0].tolist()
    fields = {"_coordinate_on_dim": type(mesh._coordinate_on_dim)(coordinate)}
    if not hasattr(mesh, "_layout"):  # before torch 2.10
        return fields | {"mesh": ranks, "_flatten_mesh_list": tuple(ranks.flatten().tolist())}
    rank_map = roots_ranks.flatten()
    places = torch.zeros(dist.get_world_size(), dtype=torch.long, device="cpu")
    places[rank_map.long()] = torch.arange(len(rank_map), device="cpu")
    fields |= {
        "_layout": _mesh_layout(mesh._layout, places[ranks.long()]),
        "_rank_map": rank_map,
        "_flatten_rank_map": tuple(rank_map.tolist()),
    }
    return fields | ({"_rank": dist.get_rank()} if hasattr(mesh, "_rank") else {})


def forget_sharding_decisions(device_type: str) -> None:
    """Empties DTensor's caches, whose keys are meshes and whose values hold sizes and offsets."""
    if (tensor := sys.modules.get("torch.distributed.tensor")) is None:
        return
    propagator = tensor.DTensor._op_dispatcher.sharding_propagator
    # Each thread has a cache of its own in this object, so it is replaced whole.
    per_thread = type(propagator.propagate_op_sharding)
    propagator.propagate_op_sharding = per_thread(propagator.propagate_op_sharding_non_cached)
    for owner in (type(propagator), tensor._redistribute, tensor._collective_utils.MeshTopoInfo):
        for name in vars(owner):
            if clear := getattr(getattr(owner, name, None), "cache_clear", None):
                clear()
    if clear_native := getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", None):
        clear_native()
        # That was this thread's, and a device's backward passes run on another.
        with torch.enable_grad():
            leaf = torch.zeros((), device=device_type, requires_grad=True)
            (result := leaf.clone()).register_hook(lambda _: clear_native())
            torch.autograd.grad(result, leaf)


def forget_compiled_graphs() -> None:
    if "torch._dynamo" in sys.modules:  # or else there are none, and the import is slow
        torch.compiler.reset()


def has_data(tensor: Any) -> bool:
    """Whether a DTensor is whole and real, unlike those that the compiler traces with."""
    local = getattr(tensor, "_local_tensor", None)
    return local is not None and not local.is_meta and not is_fake(local)


def disable(tensor: Any, refuse: Callable[..., NoReturn]) -> None:
    """Makes every use of a DTensor call `refuse`."""
    members = {"__slots__": (), "_local_tensor": property(refuse), "is_disabled": True}
    members |= dict.fromkeys(("__torch_function__", "__torch_dispatch__"), classmethod(refuse))
    tensor.__class__ = type(type(tensor).__name__, (type(tensor),), members)


def is_disabled(tensor: Any) -> bool:
    return hasattr(type(tensor), "is_disabled")


def storage_id(tensor: Tensor) -> int:
    """Identifies a tensor's memory, even if that is empty and so has no address."""
    return int(tensor.untyped_storage()._cdata)
