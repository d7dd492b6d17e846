"""NCCL's settings that bear on what a snapshot or a rescue can be trusted with."""

import os
import warnings

import torch.distributed as dist

from trainer_hooks.internals import process_groups

# torch also reads each under its older name, without "TORCH_".
_ABORTING = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": ("1", "2"),
    "TORCH_NCCL_BLOCKING_WAIT": ("1", "y", "yes", "t", "true"),
}


def nccl_aborts(in_place: bool = False) -> bool:
    """Whether NCCL is set to abort a failed collective, which makes a rescue unsafe. Warns."""
    groups = process_groups() if dist.is_available() and dist.is_initialized() else []
    # `get_backend` says "undefined" if the script has left the choice to torch.
    if not any("nccl" in dist.get_backend_config(group) for group, _ in groups):
        return False
    if in_place:  # it is ftd that aborts, and it knows what that has spoilt
        return True
    for name, values in _ABORTING.items():
        name = name if name in os.environ else name.removeprefix("TORCH_")
        if (value := os.environ.get(name, "").lower()) in values:
            warnings.warn(
                f"with {name}={value}, a failed collective can let wrong values into a snapshot; "
                "unset it. Rescue is off.",
                stacklevel=4,
            )
            return True
    return False
