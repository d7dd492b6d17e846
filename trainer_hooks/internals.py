"""Every private name of torch or CPython that the hooks use, and why no public API will do.

Look here first when a new release of either breaks something. tests/trainer_hooks/test_internals.py
checks each name against the installed versions, and fails if another module uses a private one.

Private names are looked up when they are used, so that a missing one breaks only its own feature.
Accessors are `attrgetter`s where they can be, since those add no Python call to a step boundary.
"""

import _random
import _thread
import ctypes
import dis
import gc
import inspect
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from operator import attrgetter, call
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# Tensors

PLAIN_TENSORS = frozenset({Tensor, nn.Parameter})
# The classes of placement that can be saved. FSDP2 over tensor parallelism makes the private one.
SHARD_PLACEMENTS = ("Shard", "_StridedShard")
# Whether an operation such as `2 * parameter` labels its result Shard where the elements still lie
# as in a _StridedShard.
FORGETS_STRIDES = torch.__version__ < "2.10"
# `to_local()` goes through autograd, and may return a new tensor and not the shard itself.
local_shard: Callable[["DTensor"], Tensor] = attrgetter("_local_tensor")
_version_counter = attrgetter("_version")


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    if type(value) in PLAIN_TENSORS:
        return False
    # The import is slow, and a script that has not made it has no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def local_data(tensor: Tensor) -> Tensor:
    """Returns the plain tensor that holds this rank's elements."""
    if not is_dtensor(tensor):
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return tensor._local_tensor


def version(tensor: Tensor) -> int:
    """Returns a count that rises with each in-place change, to a DTensor or to its shard.

    No public API shows a change without reading the data.
    """
    return tensor._version + local_data(tensor)._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Returns the version counters of plain tensors, with no Python call for each."""
    return list(map(_version_counter, tensors))


def wrap_shard(local: Tensor, mesh: Any, placements: Any, shape: torch.Size, stride: Any) -> Tensor:
    """Returns a DTensor around `local` itself.

    `from_local` alone would move the shard to the mesh's device, undoing a CPU offload.
    """
    from torch.distributed.tensor import DTensor

    spec = DTensor.from_local(local, mesh, placements, shape=shape, stride=stride)._spec
    return DTensor(local, spec, requires_grad=False)


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor uses the same memory. A tensor has no public list of its aliases."""
    storage = tensor.untyped_storage()
    # One count is the tensor's, and one is that of `storage`.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Calls `copy_` on each pair in one dispatch. The public call costs one for each tensor."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)


def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    """Calls `clone` on each tensor in one dispatch, for the same reason."""
    with torch.no_grad():
        if tensors and hasattr(torch, "_foreach_clone"):  # older releases lack it
            return list(torch._foreach_clone(tensors))
        return list(map(Tensor.clone, tensors))


def memory_at(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    """Returns a live view of raw memory, whose owner the caller must keep alive.

    After a step has emptied the caches, reading it is ten times cheaper than any tensor operation.
    """
    return (ctypes.c_char * size).from_address(address)


# Modules and optimizers

# A module's own tables. The public iterators leave out None and repeats, and build their results
# anew, which is too slow for a check at every step.
parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")

# Names that show in keys, for which torch exports no constant: that of `get_extra_state()` in a
# state_dict, and that of the child of an activation checkpointing wrapper.
EXTRA_STATE = "_extra_state"
CHECKPOINT_WRAPPED = "_checkpoint_wrapped_module"

_STATE_DICT_HOOKS = [
    f"_optimizer_{method}_{when}_hooks"
    for method in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def has_state_dict_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook may change what it saves or loads. Hooks can be registered but not listed."""
    return any(getattr(optimizer, table, None) for table in _STATE_DICT_HOOKS)


def names_in(function: Any) -> list[str]:
    """Returns the globals, attributes and keys that a function names."""
    code = function.__code__
    return [*code.co_names, *(value for value in code.co_consts if isinstance(value, str))]


# One more than a scheduler's steps, and under Accelerate also the steps that only accumulated.
scheduler_step_count: Callable[[Any], int] = attrgetter("_step_count")


def clone_cuda_scaler(obj: object) -> Any:
    """Returns a copy of a GradScaler whose scale is on CUDA, or None for any other object.

    Both its `state_dict()` and `copy.copy` would wait for the device.
    """
    scale = getattr(obj, "_scale", None) if isinstance(obj, torch.amp.GradScaler) else None
    if scale is None or not scale.is_cuda:
        return None
    clone: Any = object.__new__(type(obj))
    vars(clone).update(vars(obj))
    clone._scale, clone._growth_tracker = clone_all([clone._scale, clone._growth_tracker])
    return clone


def abandon_scaler_step(scaler: torch.amp.GradScaler) -> None:
    """Makes it forget an `unscale_()`. The public way is `update()`, which changes the scale."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def stop_workers(batches: Iterator[Any] | None) -> None:
    """Stops the workers of a DataLoader's iterator, if it has any.

    The public way is to drop the iterator, but a traceback may still refer to it.
    """
    if shut_down := getattr(batches, "_shutdown_workers", None):
        shut_down()


@contextmanager
def outside_worker() -> Iterator[None]:
    """Makes `get_worker_info()` return None meanwhile. It has no setter."""
    module: Any = sys.modules[torch.utils.data.get_worker_info.__module__]
    info, module._worker_info = module._worker_info, None
    try:
        yield
    finally:
        module._worker_info = info


# Fabric. What `setup` returns is of private classes, in either of two packages.

FABRIC_WRAPPED = "_original_module"  # the child whose state_dict is the wrapper's


def is_fabric_module(module: nn.Module) -> bool:
    return type(module).__name__ == "_FabricModule"


def fabric_loader_types() -> list[type]:
    modules = map(sys.modules.get, ("lightning.fabric.wrappers", "lightning_fabric.wrappers"))
    return [kind for module in modules if (kind := getattr(module, "_FabricDataLoader", None))]


def fabric_scaler(optimizer: object) -> object:
    """Returns the GradScaler that a wrapped optimizer steps through, or None."""
    strategy = getattr(optimizer, "__dict__", {}).get("_strategy")
    return getattr(getattr(strategy, "precision", None), "scaler", None)


# torch.compile


def uncompiled(hook: Callable[..., Any], recursive: bool = True) -> Callable[..., Any]:
    """Returns `hook` in a form that compiled code calls and does not trace."""
    # `disable` would import Dynamo, which is slow. Making any optimizer has imported it already.
    if "torch._dynamo" not in sys.modules:
        return hook
    disabled: Callable[..., Any] = torch.compiler.disable(hook, recursive=recursive)
    return disabled


def compiled_child(module: nn.Module) -> str | None:
    """Returns the name of the child in a `torch.compile` wrapper, whose class is private."""
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return "_orig_mod" if isinstance(module, wrapper) else None


# Autograd. Nothing public says where in a backward pass a hook is running.


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def in_autograd_node() -> bool:
    """Whether this thread is inside a node of the graph, as a nested backward pass is."""
    return torch._C._current_autograd_node() is not None


def queue_after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` once the current pass has all its gradients, as DDP does with its wait."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Collectives

# torch has no hook for a wait, so these functions are wrapped. Each row is a module, a class in
# it, and its methods. On CUDA, a wait is one stream waiting for another, or a collective on the
# training stream.
_FSDP = "torch.distributed.fsdp._fully_shard"
STREAM_WAITS = (
    (f"{_FSDP}._fsdp_param_group", "FSDPParamGroup", ("wait_for_unshard", "post_backward")),
    (f"{_FSDP}._fsdp_state", "FSDPState", ("_root_post_backward_final_callback",)),
    (
        "torch.distributed",
        "ProcessGroup",
        (
            *("allreduce", "broadcast", "reduce", "barrier", "allgather", "all_gather_single"),
            *("reduce_scatter", "reduce_scatter_single", "alltoall", "all_to_all_single"),
        ),
    ),
)
# What older releases call some of those methods.
FORMER_NAMES = {
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "alltoall_base",
}
BUFFER_BROADCAST = "_broadcast_coalesced"  # in torch.distributed; DDP waits in it for its buffers


def current_name(owner: object, name: str) -> str:
    """Returns what the installed torch calls a method in `STREAM_WAITS`."""
    return name if hasattr(owner, name) else FORMER_NAMES.get(name, name)


def process_groups() -> list[tuple[dist.ProcessGroup, str]]:
    """Returns every process group of this rank with its name. Nothing public lists them.

    A group whose members have changed in place has a label, as they know it by different names.
    """
    names = list(dist.distributed_c10d._world.pg_names.items())
    return [(group, getattr(group, "label", name)) for group, name in names]


def collectives_begun(group: Any) -> int | None:
    """Returns how many collectives a group has begun, or None if its backend does not count.

    No public API gives the count.
    """
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


@cache
def keep_versions_through_broadcasts() -> None:
    """Stops DDP's broadcast of buffers from raising their versions, as torch 2.13 does itself.

    Otherwise each forward pass looks like a change to them on every rank but the first.
    """
    if torch.__version__ >= "2.13":
        return
    kind: Any = nn.parallel.DistributedDataParallel
    broadcast = kind._sync_module_buffers

    def keeping_versions(ddp: Any, *arguments: Any, **options: Any) -> None:
        counted = tuple(buffer for buffer in ddp.modules_buffers if not buffer.is_inference())
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(counted):
            broadcast(ddp, *arguments, **options)

    kind._sync_module_buffers = uncompiled(keeping_versions)


def skips_averaging(ddp: Any) -> bool:
    """Whether DDP's last forward pass was under `no_sync()`, or it has local SGD's hook.

    Neither can be asked for in public.
    """
    hooks = (getattr(hook, "__name__", "") for hook, _ in ddp._comm_hooks)
    return not ddp.require_forward_param_sync or "post_localSGD_hook" in hooks


# Frames. Only a thread's frames say what it is doing without its help.

# `get_frame(1)` is the caller's frame. `inspect.stack` would read the source of every frame.
get_frame = sys._getframe

# Instructions that can drop an iterator. The first kind cannot raise, and the second can.
_DROPPING = (
    *("POP_TOP", "POP_ITER", "END_FOR", "RETURN_"),
    *("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"),
)
_DROPPING_OR_RAISING = ("FOR_ITER", "STORE_ATTR", "STORE_SUBSCR", "DELETE_")
# Where a generator is while it is being closed.
_CLOSING = ("YIELD_VALUE", "RESUME", "CLEANUP_THROW")
# By package and function. ipdb, remote-pdb and torch.distributed.breakpoint are built on pdb.
_PROMPTS = {
    ("pdb", "interaction"),
    ("pudb", "interaction"),
    ("code", "interact"),
    ("IPython", "interact"),
}
_PROMPT_FUNCTIONS = {function for _, function in _PROMPTS}


def current_frames() -> dict[int, FrameType]:
    """Returns each thread's innermost frame, by thread id, with the cycle collector held off.

    Python 3.11 may collect inside `sys._current_frames()` while it holds the lock on its list of
    threads. Freeing a `threading.local` takes the same lock, which deadlocks the whole process.
    """
    calls: list[Callable[[], Any]] = [gc.disable, sys._current_frames]
    put_back = map((gc.disable, gc.enable).__getitem__, map(call, [gc.isenabled]))
    try:
        # These iterators run no bytecode, so no other thread finds the collector off, and none
        # that turns it on or off is overruled.
        _, _, frames, _ = chain(map(calls.append, put_back), map(call, calls))
    except Exception:  # an audit hook's
        calls[-1]()
        raise
    return cast(dict[int, FrameType], frames)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def call_stack(frame: FrameType | None) -> Iterator[tuple[str, int, str]]:
    """Yields the file, line and function of `frame` and of each of its callers."""
    return ((f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in _outwards(frame))


def frame_variables(frame: FrameType | None) -> dict[str, Any]:
    """Returns a copy of a frame's local variables."""
    return {k: v for k, v in frame.f_locals.items() if isinstance(k, str)} if frame else {}


def is_at_prompt(innermost: FrameType | None) -> bool:
    """Whether a thread is waiting for a person at the prompt of a debugger or a console."""
    for frame in _outwards(innermost):
        if (function := frame.f_code.co_name) in _PROMPT_FUNCTIONS:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if (package, function) in _PROMPTS:
                return True
    return False


def current_instruction(thread_id: int) -> tuple[int, int] | None:
    """Identifies the bytecode instruction that a thread is at.

    Returns None if the thread has ended, or is in autograd's own work, which writes only gradients.
    A hook that autograd calls has a frame of its own.
    """
    frame = current_frames().get(thread_id)
    if frame is None or frame.f_code.co_name == "_engine_run_backward":
        return None
    return id(frame.f_code), frame.f_lasti


def is_unwinding() -> bool:
    """Called by a generator that is being closed: whether an exception left its loop, not `break`.

    Python closes the generator in the same way for both, before any handler runs. Only the
    instruction that the loop's own frame has reached gives the difference away. One that is not
    known to be harmless counts as having raised.
    """
    is_in_doubt = False
    for frame in _outwards(sys._getframe(1).f_back):
        instruction = _instruction_name(frame)
        # Skips a wrapper that is being closed too, such as a progress bar.
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            if instruction in _CLOSING:
                continue
            if instruction == "RERAISE":  # of its own GeneratorExit, or of an error
                is_in_doubt = True
                continue
        if instruction.startswith(_DROPPING_OR_RAISING):
            return is_in_doubt or _has_raised(frame)
        return not instruction.startswith(_DROPPING)
    return False


def _instruction_name(frame: FrameType) -> str:
    code, offset = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[offset]] == "CACHE":
        offset -= 2
    return dis.opname[code[offset]]


def _has_raised(frame: FrameType) -> bool:
    """Whether a traceback points at the frame's instruction. This searches the whole heap.

    Python adds the frame to an exception's traceback before it drops the frame's iterators.
    """
    referrers = gc.get_referrers(frame)
    return any(type(r) is TracebackType and r.tb_lasti == frame.f_lasti for r in referrers)


# The interpreter

# For a signal handler: `threading` takes locks that the interrupted code may hold.
start_raw_thread = _thread.start_new_thread

_sleep_holding_gil = partial(ctypes.PyDLL(None).usleep, 1000)


def cpu_time_without_gil(clock: int) -> float:
    """Holds the GIL for a millisecond, and returns how far a thread's CPU clock moved meanwhile.

    `time.sleep` would release the GIL. Raises OSError if the thread has ended.
    """
    read = partial(time.clock_gettime, clock)
    # No bytecode runs between the calls, so the GIL cannot change hands. The sleep frees this
    # core, which the other thread may share.
    before, _, after = map(call, (read, _sleep_holding_gil, read))
    return float(after - before)


def python_rng_reader() -> Callable[[], object]:
    """Returns a cheap function whose result changes whenever `random.getstate()` would.

    `getstate()` itself makes 625 integers.
    """
    generator: Any = random._inst
    # The C type's fields, which follow the object's header, are the words and the position.
    header = object.__basicsize__
    memory = memory_at(id(generator) + header, _random.Random.__basicsize__ - header)
    return lambda: (memory.raw, generator.gauss_next)
