"""FSDP2. All of its state is private."""

from typing import Any

import torch
from torch import Tensor

FSDP_STATE = ("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState")
_FSDP_FLAGS = ("reduce_grads", "all_reduce_grads", "reshard_after_backward", "is_last_backward")
_FSDP_STEP_FIELDS = (
    *("_all_gather_result", "_post_reduce_event", "_reshard_after_forward_event"),
    *("_partial_reduce_output", "_all_reduce_state"),
)


def fsdp_groups(state: Any) -> list[Any]:
    """Returns the groups of parameters that one call of `fully_shard` made."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def fsdp_oddity(group: Any) -> str:
    """Returns what a group of FSDP2's has that cannot follow a change of ranks, if anything."""
    if not all(hasattr(group, name) for name in _FSDP_STEP_FIELDS):
        return f"a state that ftd cannot reset on torch {torch.__version__}"
    comms = [getattr(group, name, None) for name in ("_all_gather_comm", "_reduce_scatter_comm")]
    if getattr(group, "allocate_memory_from_process_group", False) or any(
        comm and not type(comm).__name__.startswith("Default") for comm in comms
    ):
        return "collectives or memory of its own, which belong to one communicator"
    has_replicas = group.mesh_info.replicate_mesh_dim is not None
    if has_replicas and group.gradient_divide_factor not in (None, 1):
        return "a fixed gradient divide factor, which would not follow the number of replicas"
    return ""


def fsdp_flags(state: Any) -> list[tuple[object, str]]:
    """Returns the owners and names of the flags that a script lowers for some micro-batches."""
    owners = (state._state_ctx, *fsdp_groups(state))
    return [(owner, name) for owner in owners for name in _FSDP_FLAGS if hasattr(owner, name)]


def fsdp_copies(parameter: Any) -> list[Tensor]:
    """Returns what FSDP2 puts in a sharded parameter's place, and gathers anew in each step."""
    copies = (
        getattr(parameter, n, None) for n in ("_unsharded_param", "_sharded_post_forward_param")
    )
    return [copy for copy in copies if copy is not None]


def reset_fsdp(state: Any) -> None:
    """Makes FSDP2 forget the step under way, with its partial gradients, and shards everything.

    The device must be idle. torch's own reset is newer than 2.9, and keeps the gradients.
    """
    idle = type(state._training_state).IDLE
    state._training_state = idle
    state._modules_to_run_forward.clear()
    shared = state._state_ctx
    shared.iter_forward_root = shared.post_optim_event = None
    shared.post_backward_final_callback_queued = False
    pending = vars(state._comm_ctx)  # empty until the first forward pass
    for name in pending.keys() & {"all_gather_state", "reduce_scatter_state"}:
        pending[name] = None
    for name in ("post_forward_order", "reduce_scatter_states", "_last_post_reduce_events"):
        pending.get(name, []).clear()
    for group in fsdp_groups(state):
        vars(group).update(dict.fromkeys(_FSDP_STEP_FIELDS), _training_state=idle)
        group._post_forward_indices.clear()
        group._to_sharded()
        for parameter in group.fsdp_params:
            for copy in fsdp_copies(parameter):
                copy.grad = None
            parameter.unsharded_accumulated_grad = parameter.grad_offload_event = None
            parameter._sharded_post_forward_param = None
            parameter._sharded_post_forward_param_data = None


def padded_shard(parameter: Any) -> Tensor:
    """Returns the memory that FSDP2 gathers from, which is as large on every rank."""
    padded: Tensor = parameter._sharded_param_data
    return padded


def gathered_dtensor(parameter: Any) -> tuple[Any, torch.Size] | None:
    """For a tensor-parallel parameter, returns its spec and its local shape once it is gathered."""
    spec = getattr(parameter, "_unsharded_dtensor_spec", getattr(parameter, "_tp_spec", None))
    return spec and (spec, parameter._orig_size)


def refresh_fsdp(group: Any) -> None:
    """Has a group take its ranks from its process groups, and its sizes from its shards."""
    for info in (group.mesh_info, group.post_forward_mesh_info):
        for role in ("shard", "replicate"):
            if (ranks := getattr(info, f"{role}_process_group", None)) is not None:
                setattr(info, f"{role}_mesh_rank", ranks.rank())
                setattr(info, f"{role}_mesh_size", ranks.size())
    for parameter in group.fsdp_params:
        shape = parameter.sharded_param._local_tensor.shape
        if shape != parameter.sharded_size:
            parameter.sharded_size = shape
            parameter.contiguous_sharded_stride = torch.empty(shape, device="meta").stride()
        if group._use_post_forward_mesh:
            whole = torch.empty(parameter._orig_size, device="meta")
            parameter._init_sharded_post_forward_param_metadata(whole)
