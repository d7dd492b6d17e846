"""Where a collective is called from, which only the thread's frames tell."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from trainer_hooks import internals

# Where a collective is called from

_PASS_FILES = ("/torch/distributed/fsdp/", "/torch/nn/parallel/distributed.py")
_PASS_FUNCTIONS = ("_call_impl", "_engine_run_backward")
_OBJECT_RECEIVERS = ("broadcast_object_list", "scatter_object_list", "recv_object_list")


def in_pass() -> bool:
    """Whether this thread is within a module's forward pass, or any backward pass."""
    return internals.in_backward() or any(
        (function in _PASS_FUNCTIONS and "/torch/" in file) or any(p in file for p in _PASS_FILES)
        for file, _, function in internals.call_stack(internals.get_frame())
    )


def receives_objects() -> bool:
    """Whether torch is going to unpickle what this thread's collective receives."""
    stack = internals.call_stack(internals.get_frame())
    return any(name in _OBJECT_RECEIVERS and file == c10d.__file__ for file, _, name in stack)


# Who called a collective of the set-up. A process group is told neither why it is called, nor for
# which module, so that is read from the callers' frames.

_C10D = "torch.distributed.distributed_c10d"
_NOT_THE_SCRIPT = {"torch", "trainer_hooks", "ftd", *sys.stdlib_module_names}
# The functions in which torch moves weights, and the variable that says whose they are.
WEIGHT_MOVERS = {
    ("torch.distributed.utils", "_sync_module_states"): "module",
    ("torch.nn.parallel.distributed", "_sync_buffers"): "self",
    ("torch.distributed.checkpoint.state_dict", "_load_model_state_dict"): "model",
    ("torch.distributed.checkpoint.state_dict", "_load_optim_state_dict"): "optimizers",
    ("torch.distributed.tensor.parallel.api", "parallelize_module"): "module",
    ("torch.distributed.tensor._api", "distribute_module"): "module",
}
_SHAPE_CHECK = ("torch.distributed.utils", "_verify_param_shape_across_processes")
_MAX_SCRIPT_FRAMES = 8


@dataclass
class Caller:
    """What the stack says about the collective that is being called."""

    lines: list[str] = field(default_factory=list)  # the script's, innermost first
    function: str = ""  # of torch's, that the script called
    root: int | None = None  # within the group, of a broadcast or a reduce
    is_sum: bool = True  # unless it is known to be another reduction
    is_pickle: bool = False  # its result is about to be unpickled, or is the size of one
    is_shape_check: bool = False  # DDP's
    owners: Sequence[Any] = ()  # the modules or optimizers whose weights torch is moving
    whole: torch.Tensor | None = None  # this rank's argument of `distribute_tensor`
    chunks: Sequence[torch.Tensor] = ()  # of that, which this rank would scatter as the source


def collective_caller() -> Caller:
    caller = Caller()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(caller.lines) < _MAX_SCRIPT_FRAMES:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        package = module.partition(".")[0]
        if package not in _NOT_THE_SCRIPT:
            caller.lines.append(f"{os.path.basename(code.co_filename)}:{frame.f_lineno}")
        elif package == "torch" and not caller.lines:
            _read_frame(caller, (module, code.co_name), frame)
        # What started the script may differ between a member and a standby.
        if (module, code.co_name) == ("__main__", "<module>") or package == "multiprocessing":
            break
        frame = frame.f_back
    return caller


def _read_frame(caller: Caller, function: tuple[str, str], frame: FrameType) -> None:
    module, name = function
    if name == "__init__":
        caller.function = frame.f_code.co_qualname.partition(".")[0]
    elif "<locals>" not in frame.f_code.co_qualname and not name.startswith("_"):
        caller.function = name
    if function in WEIGHT_MOVERS and not caller.owners:
        owner = frame.f_locals.get(WEIGHT_MOVERS[function], ())
        caller.owners = owner if isinstance(owner, tuple) else (owner,)
    elif function == _SHAPE_CHECK:
        caller.is_shape_check = True
    elif function == ("torch.distributed.tensor._api", "distribute_tensor"):
        caller.whole = frame.f_locals.get("tensor")
    elif function == ("torch.distributed.tensor._collective_utils", "mesh_scatter"):
        caller.chunks = frame.f_locals.get("scatter_list") or ()
    elif module == _C10D and name in ("broadcast", "reduce"):
        caller.root = frame.f_locals.get("group_src" if name == "broadcast" else "group_dst")
    elif module == _C10D and name == "all_reduce":
        caller.is_sum = frame.f_locals.get("op") == dist.ReduceOp.SUM
    elif module == _C10D and "_object" in name:
        caller.is_pickle = True
