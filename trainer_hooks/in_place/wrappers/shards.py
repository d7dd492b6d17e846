"""Makes device meshes, DTensors and FSDP2 follow the ranks of their process groups."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from trainer_hooks.in_place import internals
from trainer_hooks.in_place.wrappers.heap import CannotFollow, Heap
from trainer_hooks.internals import is_dtensor, local_shard
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.interface import StateError
from trainer_hooks.state.tensors.shards import box_on

_DTENSOR = ("torch.distributed.tensor", "DTensor")


class Shards:
    """The meshes of this process at one moment, and all that lies on them."""

    def __init__(self, heap: Heap, inventory: Inventory) -> None:
        self._inventory = inventory
        self._meshes = heap.of(DeviceMesh)
        tensors = heap.of(internals.classes.loaded_class(*_DTENSOR))
        self._tensors = [tensor for tensor in tensors if not internals.meshes.is_disabled(tensor)]
        self._states = heap.of(internals.classes.loaded_class(*internals.fsdp.FSDP_STATE))
        self._groups = [
            group for state in self._states for group in internals.fsdp.fsdp_groups(state)
        ]
        self._parameters = [parameter for group in self._groups for parameter in group.fsdp_params]

    @property
    def flags(self) -> list[tuple[object, str]]:
        return [flag for state in self._states for flag in internals.fsdp.fsdp_flags(state)]

    def fsdp_obstacle(self) -> str:
        oddity = min(filter(None, map(internals.fsdp.fsdp_oddity, self._groups)), default="")
        return oddity and f"fully_shard has {oddity}"

    def mesh_obstacle(self) -> str:
        """Tries `follow` on a copy of each mesh. With the same ranks, it must change nothing."""
        for mesh in self._meshes:
            try:
                fields = _fields(mesh)
                vars(trial := copy.copy(mesh)).update(fields)
                is_same = fields.keys() <= vars(mesh).keys() and trial == mesh
            except (AttributeError, TypeError, LookupError, ValueError, RuntimeError):
                is_same = False
            if not is_same:
                return f"ftd cannot work out {mesh} from this rank's process groups"
        return ""

    def groups(self) -> list[dist.ProcessGroup]:
        """Returns those that parameters, or any tensors of the state, are sharded over."""
        lasting: list[Any] = [
            t for t in self._tensors if isinstance(t, nn.Parameter) and internals.meshes.has_data(t)
        ]
        cuts = {
            (id(t.device_mesh), dim): t.device_mesh
            for t in (*lasting, *self._saved)
            for dim in _cut_dims(t)
        }
        groups = (internals.meshes.mesh_groups(mesh)[dim] for (_, dim), mesh in cuts.items())
        return list({id(group): group for group in groups}.values())

    def originals(self) -> dict[int, Tensor]:
        """Returns the sharded parameter for the id of each copy that FSDP2 may put in its place."""
        return {
            id(c): p.sharded_param for p in self._parameters for c in internals.fsdp.fsdp_copies(p)
        }

    def descriptions(self) -> Iterator[str]:
        for group in self._groups:
            held = [parameter.sharded_param for parameter in group.fsdp_params]
            shapes = [(list(p.shape), p.dtype, p.placements) for p in held]
            yield f"FSDP {group.mp_policy} {shapes}"

    def follow(self) -> None:
        for device in {group.device for group in self._groups if group.device.type != "cpu"}:
            torch.accelerator.synchronize(device)  # FSDP2's side streams may still use its memory
        for state in self._states:
            internals.fsdp.reset_fsdp(state)
        changes = [(mesh, _fields(mesh)) for mesh in self._meshes]
        moved = [tensor for tensor in self._moved if self._is_saved(tensor)]
        for tensor in self._unsaved():  # such as the state_dict that the set-up has loaded
            internals.meshes.disable(tensor, _refuse)
        for tensor in moved:
            _require_same_size(tensor)
            if tensor.is_leaf:
                tensor.grad = None
        stale = {mesh.device_type for mesh in self._meshes if _moved_dims(mesh)}
        for mesh, fields in changes:
            hash(mesh)  # it keeps its first hash, so that any dict still finds it
            vars(mesh).update(fields)
        for device_type in stale:
            internals.meshes.forget_sharding_decisions(device_type)
        self._reshape(moved)
        for group in self._groups:
            internals.fsdp.refresh_fsdp(group)
        if self._any_tensor_parallel(moved):
            # They have the old coordinate in them, unguarded.
            internals.meshes.forget_compiled_graphs()

    def move_obstacle(self) -> str:
        """Looks for a parameter that is now another rank's, and that no restore will replace."""
        parameters = (tensor for tensor in self._unsaved() if isinstance(tensor, nn.Parameter))
        return next((_not_in_state(f"of shape {list(p.shape)}") for p in parameters), "")

    def _unsaved(self) -> list[Any]:
        leaves = [tensor for tensor in self._moved if tensor.is_leaf]  # the rest are activations
        spent = {*self.originals(), *(id(tensor.grad) for tensor in leaves)} if leaves else ()
        return [t for t in leaves if id(t) not in spent and not self._is_saved(t)]

    @cached_property
    def _moved(self) -> list[Any]:
        """The DTensors of which this rank should now hold another part."""
        moves = {id(mesh): _moved_dims(mesh) for mesh in self._meshes}
        return [
            tensor
            for tensor in self._tensors
            if internals.meshes.has_data(tensor)
            and not moves.get(id(tensor.device_mesh), set()).isdisjoint(_cut_dims(tensor))
        ]

    @cached_property
    def _saved(self) -> list[Any]:
        """The DTensors that a snapshot has."""
        if not self._tensors:
            return []
        trees = self._inventory.trees(self._inventory.now().entries).values()
        tensors = (leaf.tensor for tree in trees for leaf in tree.leaves.values())
        return list(filter(is_dtensor, tensors))

    @cached_property
    def _saved_memory(self) -> set[int]:
        return {internals.meshes.storage_id(local_shard(tensor)) for tensor in self._saved}

    def _is_saved(self, tensor: Any) -> bool:
        return internals.meshes.storage_id(local_shard(tensor)) in self._saved_memory

    def _reshape(self, tensors: list[Any]) -> None:
        """Gives each tensor a local shard of the shape for its new place, with no values yet."""
        if not tensors:
            return
        padded = {
            internals.meshes.storage_id(memory): memory
            for memory in map(internals.fsdp.padded_shard, self._parameters)
        }
        for parameter in self._parameters:
            if gathered := internals.fsdp.gathered_dtensor(parameter):
                spec, before = gathered
                if _local_shape(spec.shape, spec.mesh, spec.placements) != before:
                    raise CannotFollow("fully_shard has an uneven tensor-parallel weight")
        # Tensors that shared their memory, as a parameter and its detached twin, must go on so.
        made: dict[object, Tensor] = {}
        changes = []
        for tensor in tensors:
            local = local_shard(tensor)
            shape = _local_shape(tensor.shape, tensor.device_mesh, tensor.placements)
            if shape == local.shape:
                continue
            if type(local) not in (Tensor, nn.Parameter):
                raise CannotFollow(f"ftd cannot resize a shard that is a {type(local).__name__}")
            storage = internals.meshes.storage_id(local)
            if (key := (storage, local.storage_offset(), shape)) not in made:
                if (memory := padded.get(storage)) is None:
                    made[key] = local.new_zeros(shape)
                else:
                    made[key] = memory.detach().zero_()[: shape.numel()].view(shape)
            changes.append((local, made[key]))
        for local, shard in changes:
            local.data = shard

    def _any_tensor_parallel(self, tensors: list[Any]) -> bool:
        """Whether any is a parameter that stays a DTensor in the forward pass."""
        plain = {id(p.sharded_param) for p in self._parameters if not p.is_dtensor}
        return any(isinstance(t, nn.Parameter) and id(t) not in plain for t in tensors)


def _refuse(*_: object, **__: object) -> NoReturn:
    raise CannotFollow(_not_in_state("that the script uses"))


def _not_in_state(which: str) -> str:
    return (
        f"a DTensor {which} is not in the state, so this process cannot get the shard of its new "
        "rank; add it, or its module, to the state"
    )


def _cut_dims(tensor: Any) -> list[int]:
    """Returns the mesh dimensions along which ranks hold different parts of a DTensor."""
    return [dim for dim, placement in enumerate(tensor.placements) if hasattr(placement, "dim")]


def _moved_dims(mesh: DeviceMesh) -> set[int]:
    """Returns the dimensions whose size, or this rank's coordinate in which, is out of date."""
    known = zip(
        mesh.get_coordinate() or (), mesh.shape, internals.meshes.mesh_groups(mesh), strict=False
    )
    return {
        dim
        for dim, (coordinate, size, group) in enumerate(known)
        if (coordinate, size) != (group.rank(), group.size())
    }


def _require_same_size(tensor: Any) -> None:
    groups = internals.meshes.mesh_groups(tensor.device_mesh)
    for dim in _cut_dims(tensor):
        if (before := tensor.device_mesh.size(dim)) != groups[dim].size():
            raise CannotFollow(
                f"state that is sharded over {before} ranks cannot be sharded over "
                f"{groups[dim].size()} in place"
            )


def _ranks(mesh: DeviceMesh) -> Tensor:
    """Returns the mesh's ranks, from the groups that cross at this one."""
    groups, rank = internals.meshes.mesh_groups(mesh), dist.get_rank()
    ranks = torch.tensor(rank, dtype=torch.int, device="cpu")
    for group in groups:
        ranks = ranks[..., None] + ranks.new_tensor(dist.get_process_group_ranks(group)) - rank
    is_within = ranks.min() >= 0 and ranks.max() < dist.get_world_size()
    if len(groups) != mesh.ndim or not is_within or len(ranks.unique()) < ranks.numel():
        raise CannotFollow(f"the process groups of {mesh} no longer form a mesh")
    return ranks


def _fields(mesh: DeviceMesh) -> dict[str, Any]:
    return internals.meshes.mesh_fields(
        mesh, _ranks(mesh), _ranks(internals.meshes.root_mesh(mesh))
    )


def _local_shape(shape: torch.Size, mesh: DeviceMesh, placements: Sequence[Any]) -> torch.Size:
    try:
        return torch.Size(box_on("a DTensor", shape, mesh, placements).sizes)
    except StateError as error:
        raise CannotFollow(str(error)) from None
