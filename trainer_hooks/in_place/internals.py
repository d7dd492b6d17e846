"""The patches and private names of torch that a recovery in place needs.

tests/trainer_hooks/in_place checks each against the installed torch.
"""

import ctypes
import inspect
import os
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import wraps
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

# torch.distributed has these too, but not for a type checker.
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import TCPStore as TCPStore
from torch.distributed import distributed_c10d as c10d

from ftd.protocol.records import Address
from trainer_hooks import internals

Function = TypeVar("Function", bound=Callable[..., Any])

# Process groups. torch has no hook for their making, and keeps them in private tables.

# The methods of a ProcessGroup for each collective, in any supported release.
COLLECTIVE_METHODS = {
    "allreduce": ("allreduce",),
    "allreduce_coalesced": ("allreduce_coalesced",),
    "broadcast": ("broadcast",),
    "reduce": ("reduce",),
    "allgather": ("allgather",),
    "allgather_coalesced": ("allgather_coalesced",),
    "allgather_single": ("all_gather_single", "_allgather_base"),
    "allgather_single_coalesced": (
        "all_gather_single_coalesced",
        "allgather_into_tensor_coalesced",
    ),
    "gather": ("gather",),
    "gather_single": ("gather_single", "gather_into_tensor"),
    "scatter": ("scatter",),
    "reduce_scatter": ("reduce_scatter",),
    "reduce_scatter_single": ("reduce_scatter_single", "_reduce_scatter_base"),
    "reduce_scatter_single_coalesced": (
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced",
    ),
    "alltoall": ("alltoall",),
    "alltoall_single": ("all_to_all_single", "alltoall_base"),
    "send": ("send",),
    "recv": ("recv",),
    "recv_anysource": ("recv_anysource",),
    "barrier": ("barrier",),
}
_HELPER_PARAMETERS = {
    *("group_size", "group_rank", "global_ranks_in_group", "backend", "store", "group_name"),
    *("backend_options", "timeout", "pg_tag", "device_id", "group_desc"),
}
_TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag")


class GroupRequest(NamedTuple):
    """What `init_process_group` or `new_group` asks for. Ranks outside the group ask too."""

    name: str
    description: str
    ranks: tuple[int, ...]
    rank: int | None  # within the group
    is_default: bool
    backend: str  # as the script spelt it
    backends: dict[str, str]  # by type of device
    store: Store
    timeout: timedelta
    options: Any
    device: torch.device | None
    unknown: tuple[str, ...]  # other arguments that were given


def intercept_groups(make: Callable[[GroupRequest], Any]) -> str:
    """Has `make` return each new group, NON_GROUP_MEMBER, or None to leave it to torch.

    Returns why that cannot be done, or "".
    """
    stock: Any = getattr(c10d, "_new_process_group_helper", None)
    signature = inspect.signature(stock or (lambda: None))
    if not (
        set(signature.parameters) >= _HELPER_PARAMETERS
        and all(hasattr(c10d._world, table) for table in _TABLES)
        and _set_strategy
    ):
        return f"torch {torch.__version__} makes its process groups in a way that ftd does not know"

    @wraps(stock)
    def helper(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        ranks, tag = given["global_ranks_in_group"], given.get("pg_tag")
        if tag and c10d._find_pg_by_ranks_and_tag(tag, ranks):
            return stock(*arguments, **options)  # which returns that group
        c10d._check_valid_timeout(given.get("timeout"))
        config = c10d.BackendConfig(given["backend"])
        request = GroupRequest(
            given["group_name"],
            given.get("group_desc") or "undefined",
            tuple(ranks or range(given["group_size"])),
            given["group_rank"],
            not ranks,
            given["backend"],
            dict(config.get_device_backend_map()),
            given["store"],
            given["timeout"],
            given.get("backend_options"),
            given.get("device_id"),
            tuple(name for name in given if name not in _HELPER_PARAMETERS and given[name]),
        )
        group = make(request)
        if group is None:
            return stock(*arguments, **options)
        if not isinstance(group, dist.ProcessGroup):
            return group, None
        store = PrefixStore(f"{request.name}/", request.store)
        _register(group, request, store, str(config), tag)
        return group, store

    c10d._new_process_group_helper = helper
    return ""


def _register(group: Any, request: GroupRequest, store: Any, config: str, tag: str | None) -> None:
    tables: Any = c10d._world
    tables.pg_map[group] = (request.backend, store)
    tables.pg_names[group] = request.name
    tables.pg_backend_config[group] = config
    tables.pg_to_tag[group] = full_tag = f"user:{tag}" if tag else f"ptd:{request.name}"
    for each in (full_tag,) if tag else ("", full_tag):
        tables.tags_to_pg.setdefault(each, []).append(group)
    torch._C._distributed_c10d._register_process_group(request.name, group)  # type: ignore[arg-type]


def move_group(group: dist.ProcessGroup, ranks: Sequence[int], store: Store) -> None:
    """Gives a group other members and another store in torch's tables."""
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    c10d._world.pg_map[group] = (c10d._world.pg_map[group][0], store)


def group_around(backend: Any, store: Store, device: str) -> Any:
    """Returns an unlisted group over a gloo or NCCL backend, which itself lacks some methods."""
    kinds = dist.ProcessGroup.BackendType
    kind = kinds.GLOO if device == "cpu" else kinds.NCCL
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind)
    group._register_backend(torch.device(device), kind, backend)
    return group


class GroupBase(dist.ProcessGroup):
    """Answers the private calls that torch makes of a group, from public methods of a subclass."""

    request: GroupRequest
    begun: int

    def backend_for(self, device: torch.device) -> Any:
        raise NotImplementedError

    def begin_batch(self, device: torch.device) -> None:
        raise NotImplementedError

    def end_batch(self, device: torch.device) -> Any:
        raise NotImplementedError

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in self.request.backends]

    def _get_backend(self, device: torch.device) -> Any:
        return self.backend_for(torch.device(device))

    def _get_backend_name(self) -> str:
        return self.name()

    def _get_sequence_number_for_group(self) -> int:
        return self.begun

    def _start_coalescing(self, device: torch.device) -> None:
        self.begin_batch(device)

    def _end_coalescing(self, device: torch.device) -> Any:
        return self.end_batch(device)

    def get_group_store(self) -> Store:
        return c10d._world.pg_map[self][1]


class WorkBase(dist.Work):
    sender = -1  # of a receive from any rank

    def _source_rank(self) -> int:
        return self.sender


def sender_of(work: Any) -> int:
    return int(work._source_rank())


def raise_on_reading(future: Any, error: BaseException) -> None:
    """Makes Python's `wait()` and `value()` raise `error`. `set_exception` takes no other kind."""

    def unwrap(_: object) -> None:
        raise error

    future._set_unwrap_func(unwrap)


def untracked() -> AbstractContextManager[Any]:
    """Lets tensors be written as a backend does it: unseen by autograd, with no new version."""
    guard: AbstractContextManager[Any] = torch._C._AutoDispatchBelowADInplaceOrView()
    return guard


def never_free(value: object) -> None:
    """Keeps `value` even through the interpreter's exit, for a destructor that would block."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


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


# Dynamo

_eval_frame: Any = torch._C._dynamo.eval_frame
_set_strategy = getattr(_eval_frame, "set_code_exec_strategy", None)


def never_compiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, but adds no call and does not import Dynamo, which is slow."""
    if _set_strategy:
        skip = _eval_frame._FrameAction.SKIP
        _set_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def is_being_compiled() -> bool:
    """Whether Dynamo is tracing on this thread, so that what it reads may become a constant."""
    context = getattr(sys.modules.get("torch._guards"), "TracingContext", None)
    return context is not None and context.try_get() is not None


# What gloo and c10d's TCPStore send

STORE_GREETING = struct.pack("=BI", 0, 0x3C85F7CE)
STORE_SET, STORE_GET, STORE_WAIT = 1, 3, 6
STORE_KEY_PREFIX = "/"


def gloo_listener(published: bytes) -> Address:
    """Returns where a rank listens, given what gloo put into the store for it.

    That is its host name and then a sockaddr, each after its length.
    """
    start = 16 + struct.unpack_from("=Q", published)[0]
    (family,) = struct.unpack_from("=H", published, start)
    (port,) = struct.unpack_from("!H", published, start + 2)
    first, last = (4, 8) if family == socket.AF_INET else (8, 24)
    return socket.inet_ntop(family, published[start + first : start + last]), port


def gloo_greeting(rank: int) -> bytes:
    """Returns what the given peer says first when it connects to a new gloo device."""
    return struct.pack("=q", rank)


def unusual_transport() -> str:
    """Returns a setting with which groups do not connect as this package expects, or ""."""
    if os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") != "TCP":
        return "GLOO_DEVICE_TRANSPORT"
    if os.environ.get("TORCH_GLOO_LAZY_INIT", "").lower() in ("1", "y", "yes", "t", "true"):
        return "TORCH_GLOO_LAZY_INIT"
    if getattr(c10d, "_use_torchcomms_enabled", bool)():
        return "TorchComms"
    return ""


# NCCL


def nccl_backend(store: Store, rank: int, ranks: Sequence[int], request: GroupRequest) -> Any:
    """Returns a backend whose calls do not block within NCCL, where an abort could not end them."""
    kind: Any = getattr(dist, "ProcessGroupNCCL")  # noqa: B009 - only builds for CUDA have it
    options = kind.Options()
    if request.options is not None:
        options.is_high_priority_stream = request.options.is_high_priority_stream
        options.config = request.options.config
    options.config.blocking = 0
    options._timeout = request.timeout
    options.global_ranks_in_group = list(ranks)
    options.group_name = request.name
    return kind(store, rank, len(ranks), options)


def start_coalescing(group: Any, device: torch.device) -> None:
    group._start_coalescing(device)


def end_coalescing(group: Any, device: torch.device) -> Any:
    return group._end_coalescing(device)


def set_timeout(backend: Any, timeout: timedelta) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)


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


# Warming up compiled modules

# What `mark_dynamic` and its like leave on a tensor, which nothing public reads.
_MARKS = {
    "mark_dynamic": "_dynamo_dynamic_indices",
    "maybe_mark_dynamic": "_dynamo_weak_dynamic_indices",
    "mark_static": "_dynamo_static_indices",
}
_CALL = "_compiled_call_impl"


def graphs_compiled() -> int:
    """Returns how many graphs Dynamo has compiled. It has no public count."""
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["stats"]["unique_graphs"]) if utils else 0


def compile_wrapper_types() -> tuple[type[torch.nn.Module], ...]:
    """Returns the private class of what `torch.compile(module)` gives, if there can be any."""
    module = sys.modules.get("torch._dynamo.eval_frame")
    return (module.OptimizedModule,) if module else ()


def was_compile_called() -> bool:
    module = sys.modules.get("torch._dynamo.eval_frame")
    return module is not None and any(module.cached_backends.values())


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether it came from `torch.compile`, or has had its `compile()` called."""
    return isinstance(module, compile_wrapper_types()) or vars(module).get(_CALL) is not None


def intercept_calls(module: torch.nn.Module, around: Callable[..., Any]) -> Callable[[], None]:
    """Has `around(call, args, kwargs)` make each call of a module, until the result is called.

    Hooks will not do: after `module.compile()` they are traced, and stay in the graph.
    """
    attributes = vars(module)
    compiled = attributes.get(_CALL)
    call = compiled or module._call_impl

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        # Within a compiled function, in its graphs or between them, the call is left alone.
        if torch.compiler.is_compiling() or _eval_frame.get_eval_frame_callback() is not None:
            return call(*args, **kwargs)
        return around(call, args, kwargs)

    def undo() -> None:
        if attributes.get(_CALL) is intercepted:
            del attributes[_CALL]
            attributes.update({_CALL: compiled} if compiled else {})

    torch._dynamo.eval_frame.skip_code(intercepted.__code__)
    attributes[_CALL] = intercepted
    return undo


def dynamic_marks(tensor: torch.Tensor) -> dict[str, list[int]]:
    return {mark: sorted(d) for mark, name in _MARKS.items() if (d := getattr(tensor, name, None))}


def mark_dimensions(tensor: torch.Tensor, marks: dict[str, list[int]]) -> None:
    for mark in _MARKS.keys() & marks.keys():
        getattr(torch._dynamo, mark)(tensor, marks[mark])


def backward_retains_graph() -> bool:
    """Whether the running backward pass has `retain_graph`, which changes what is compiled."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def module_hooks(module: torch.nn.Module) -> list[dict[int, Any]]:
    """Returns a module's tables of hooks. Hooks can be registered but not listed."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [vars(module)[name] for name in names]


def gradient_hooks(parameter: torch.Tensor) -> list[dict[int, Any]]:
    tables = (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    return [table for table in tables if table]


def is_fully_sharded(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def end_fsdp_iteration(module: Any, has_failed: bool) -> None:
    """Leaves a module of FSDP2's sharded and idle, with none of the gradients that it hides."""
    state = module._get_fsdp_state()
    if has_failed and state._is_root:
        if hasattr(module, "reset_iter_state"):
            module.reset_iter_state()
        else:
            state._comm_ctx.all_gather_state = None
            state._root_post_backward_final_callback()
            state._state_ctx.iter_forward_root = None
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        group._partial_reduce_output = None
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = parameter.sharded_param.grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
    module.reshard()
