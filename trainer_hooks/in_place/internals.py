"""The patches and private names of torch that a recovery in place needs.

tests/trainer_hooks/in_place checks each against the installed torch.
"""

import ctypes
import importlib
import inspect
import os
import socket
import struct
import sys
import weakref
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, wraps
from itertools import chain
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

# torch.distributed has these too, but not for a type checker.
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import TCPStore as TCPStore
from torch._subclasses.fake_tensor import is_fake
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import TorchDispatchMode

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
    _reach_gathers_into_tensors()
    _let_dynamo_know_subclasses()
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


@cache  # which keeps the registration alive
def _reach_gathers_into_tensors() -> object:
    """Gives a Python kernel to the one functional collective whose C++ cannot call a subclass."""
    bindings: Any = torch._C._distributed_c10d

    @never_compiled
    def gather(part: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> torch.Tensor:
        group = bindings._resolve_process_group(group) if isinstance(group, str) else group
        bindings._register_work(out, group._allgather_base(out, part.contiguous()))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", gather, device)
    return library


def replace_function(name: str, replacement: Callable[..., Any]) -> None:
    """Replaces a function of torch.distributed. `replacement` gets the original first."""
    stock = getattr(c10d, name)

    @wraps(stock)
    def function(*arguments: Any, **options: Any) -> Any:
        return replacement(stock, *arguments, **options)

    for module in (c10d, dist):
        setattr(module, name, function)


def move_group(group: dist.ProcessGroup, ranks: Sequence[int], store: Store) -> None:
    """Gives a group other members and another store in torch's tables."""
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    c10d._world.pg_map[group] = (c10d._world.pg_map[group][0], store)


def group_around(backend: Any, store: Store, device: str, bound: torch.device | None = None) -> Any:
    """Returns an unlisted group over a gloo or NCCL backend, which itself lacks some methods."""
    kinds = dist.ProcessGroup.BackendType
    kind = kinds.GLOO if device == "cpu" else kinds.NCCL
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(kind)
    if bound is not None:
        group.bound_device_id = bound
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
        try:
            return self.backend_for(torch.device(device))
        except RuntimeError:
            # Inductor asks at each hit in its cache, only to lengthen NCCL's timeout.
            if sys._getframe(1).f_code.co_name == "_add_ephemeral_timeout_for_all_pgs":
                return None
            raise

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

_PASSING_ON = ("/distributed_c10d.py", "/device_mesh.py")
_TRACING = ("/_dynamo/variables/", "/distributed/tensor/", "/_functional_collectives")
_eval_frame: Any = torch._C._dynamo.eval_frame
_set_strategy = getattr(_eval_frame, "set_code_exec_strategy", None)


def never_compiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, but adds no call and does not import Dynamo, which is slow."""
    if _set_strategy:
        skip = _eval_frame._FrameAction.SKIP
        _set_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def _let_dynamo_know_subclasses() -> None:
    """Older releases go by a group's exact class, and break the graph at a handle's `size()`."""
    if torch.__version__ >= "2.13":
        return
    # The import is slow, but making any optimizer needs it too.
    module = importlib.import_module("torch._dynamo.variables.distributed")
    kind: Any = getattr(module, "ProcessGroupVariable", None)
    if stock := getattr(kind, "is_process_group", None):
        kind.is_process_group = staticmethod(lambda it: isinstance(it, GroupBase) or stock(it))


def is_being_compiled() -> bool:
    """Whether what the caller returns may become a constant of compiled code.

    The compiler also asks for the rank on its own account, as for its logs.
    """
    context = getattr(sys.modules.get("torch._guards"), "TracingContext", None)
    if context is None or context.try_get() is None:
        return False
    files = (file for file, _, _ in internals.call_stack(internals.get_frame(2)))
    caller = next((file for file in files if not file.endswith(_PASSING_ON)), "")
    return any(place in caller for place in _TRACING)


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


# Wrappers that keep ranks where nothing can mend them. Each row is a module, a class, and why.

_PARALLEL = "torch.distributed"
RANK_KEEPERS = (
    (f"{_PARALLEL}.fsdp", "FullyShardedDataParallel", "cuts its parameters by rank (FSDP1)"),
    (f"{_PARALLEL}.optim", "ZeroRedundancyOptimizer", "deals its parameters out by rank"),
    (f"{_PARALLEL}.pipelining.stage", "_PipelineStageBase", "is bound to its neighbours' ranks"),
    (f"{_PARALLEL}._shard.sharded_tensor", "ShardedTensor", "lists its shards by rank"),
    (
        f"{_PARALLEL}.algorithms.model_averaging.averagers",
        "ModelAverager",
        "lets the ranks' weights differ, as in local SGD",
    ),
    ("deepspeed", "DeepSpeedEngine", "keeps ranks and shards of its own"),
)


def loaded_class(module: str, name: str) -> Any:
    """Returns a class, or None if its module has not been imported, so that it has no instances."""
    return getattr(sys.modules.get(module), name, None)


def note_instances(kind: Any, note: Callable[[Any], None]) -> None:
    """Shows `note` each new instance of a class, also a copy, unless a base class does that."""
    if getattr(kind.__new__, "notes_instances", False):
        return
    own = kind.__new__ if "__new__" in vars(kind) else None

    @wraps(own or kind.__init__, updated=())  # for whoever reads the class's signature
    @never_compiled
    def new(cls: Any, /, *arguments: Any, **options: Any) -> Any:
        make = own or super(kind, cls).__new__
        note(made := make(cls) if make is object.__new__ else make(cls, *arguments, **options))
        return made

    new.notes_instances = True  # type: ignore[attr-defined]
    kind.__new__ = staticmethod(new)


def unfinished_sampler(batches: Any) -> object:
    """Returns the sampler of a DataLoader's iterator that is within its pass, or None."""
    source: Any = getattr(batches, "_index_sampler", None)
    sampler = getattr(source, "sampler", source)
    is_within = isinstance(sampler, Sized) and getattr(batches, "_num_yielded", 0) < len(source)
    return sampler if is_within and not getattr(batches, "_shutdown", False) else None


LOADER_ITERATOR = ("torch.utils.data.dataloader", "_BaseDataLoaderIter")

# DistributedDataParallel. It has no public way to a new reducer, nor to the state of its own.

_native: Any = torch._C._distributed_c10d
_INIT_PARAMETERS = [
    "self",
    "parameters",
    "expect_sparse_gradient",
    "param_to_name_mapping",
    "static_graph",
]
_REDUCER_METHODS = (
    *("_get_zeros_like_grad_buckets", "_remove_autograd_hooks", "_check_reducer_finalized"),
    *("_reset_state", "_push_all_rebuilt_params", "_update_process_group", "_rebuild_buckets"),
)
_reducer_arguments = weakref.WeakKeyDictionary[Any, tuple[list[Tensor], list[bool], Any]]()
# For each reducer, the times of its last backward pass when it was last told to expect another.
_times_before_backward = weakref.WeakKeyDictionary[Any, list[int]]()


def ddp_oddity(ddp: Any) -> str:
    """Returns what a DDP wrapper has that cannot follow a change of ranks, if anything."""
    mesh = getattr(ddp, "device_mesh", None)
    oddities = {
        "delay_all_reduce_named_params, whose all-reduce nothing waits for": (
            ddp._delay_all_reduce_params
        ),
        "the Python reducer, which compiles the world size in": ddp._use_python_reducer,
        "mixed_precision=, which swaps the weights out during a step (use torch.autocast)": (
            ddp.mixed_precision
        ),
        "join(), which lets ranks take different numbers of steps": ddp._join_config.enable,
        "a communication hook for its buffers": hasattr(ddp, "buffer_hook"),
        "an optimizer that steps in the backward pass": any(
            hasattr(parameter, "_in_backward_optimizers") for parameter in ddp._module_parameters
        ),
        "tensor parallelism inside it (use fully_shard)": mesh and root_mesh(mesh) is not mesh,
        f"a reducer that ftd cannot replace on torch {torch.__version__}": (
            ddp not in _reducer_arguments
        ),
    }
    return next((what for what, is_there in oddities.items() if is_there), "")


comm_hooks: Callable[[Any], list[tuple[Any, object]]] = attrgetter("_comm_hooks")  # with states
has_rebuilt_buckets: Callable[[Any], bool] = attrgetter("_has_rebuilt_buckets")


def watch_ddp() -> None:
    """Patches DDP, before the script wraps anything, to note what a reducer does not tell."""
    wrapper: Any = torch.nn.parallel.DistributedDataParallel
    if not _can_mend_ddp():
        return
    make, prepare = wrapper._ddp_init_helper, _native.Reducer.prepare_for_backward

    def make_reducer(ddp: Any, parameters: Any, are_sparse: Any, names: Any, static: bool) -> None:
        make(ddp, parameters, are_sparse, names, static)
        ddp._has_rebuilt_buckets = False
        _reducer_arguments[ddp] = parameters, are_sparse, names

    @never_compiled
    def prepare_for_backward(reducer: Any, outputs: Any) -> None:
        _times_before_backward[reducer] = reducer.get_backward_stats()
        prepare(reducer, outputs)

    def register_builtin_hook(ddp: Any, kind: Any) -> None:
        """Takes the Python form of a hook in C++, which cannot read a handle's futures."""
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hook = getattr(default_hooks, f"{kind.name.lower()}_hook")
        ddp.register_comm_hook(ddp.process_group, hook)

    wrapper._ddp_init_helper = make_reducer
    wrapper._register_builtin_comm_hook = register_builtin_hook
    _native.Reducer.prepare_for_backward = prepare_for_backward


def _can_mend_ddp() -> bool:
    make = getattr(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", lambda: None)
    return list(inspect.signature(make).parameters) == _INIT_PARAMETERS and all(
        hasattr(_native.Reducer, name) for name in _REDUCER_METHODS
    )


class _NoZeros(TorchDispatchMode):
    """Keeps a reducer from allocating all its buckets again, which it does to describe them."""

    def __torch_dispatch__(self, *_: Any, **__: Any) -> Tensor:
        return torch.empty(0)


def bucket_layout(ddp: Any) -> list[list[int]] | None:
    """Returns the numbers of the parameters in each bucket, in the order of their reduction.

    Returns None if a bucket for a sparse gradient has not yet held one.
    """
    try:
        with _NoZeros():  # type: ignore[no-untyped-call]
            buckets = ddp.reducer._get_zeros_like_grad_buckets()
    except RuntimeError:
        if any(_reducer_arguments[ddp][1]):
            return None
        raise
    numbers = {id(parameter): number for number, parameter in enumerate(reduced_parameters(ddp))}
    return [[numbers[id(parameter)] for parameter in bucket.parameters()] for bucket in buckets]


def reduced_parameters(ddp: Any) -> list[Tensor]:
    """Returns those that were trained when DDP wrapped them, whatever has been frozen since."""
    return _reducer_arguments[ddp][0]


def renew_reducer(ddp: Any) -> None:
    """Gives DDP a reducer like the one that it began with. No collective is involved."""
    parameters = reduced_parameters(ddp)
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    with torch.enable_grad():
        # The reducer keeps these nodes alive, and with them their hooks and their CUDA streams.
        accumulators = list(map(torch.autograd.graph.get_gradient_edge, parameters))
        ddp.reducer._remove_autograd_hooks()
        ddp.reducer = ddp.logger = None  # frees the old buckets before the new are allocated
        ddp._ddp_init_helper(*_reducer_arguments[ddp], ddp.static_graph)
        del accumulators
    for parameter in frozen:
        parameter.requires_grad_(False)
    if ddp.static_graph:
        ddp._static_graph_delay_allreduce_enqueued = False
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def awaits_backward(ddp: Any) -> bool:
    """Whether a forward pass has made the reducer expect a backward pass that has not ended."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return bool(_times_before_backward.get(ddp.reducer) == ddp.reducer.get_backward_stats())


class _LayoutGiver(dist.ProcessGroup):
    """Answers the two broadcasts in which a reducer asks rank 0 for the order of its buckets."""

    def __init__(self, layout: Sequence[Sequence[int]]) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._answers = [[*chain.from_iterable(layout), len(layout)], list(map(len, layout))]

    def broadcast(self, tensors: list[Tensor], *_: Any) -> Any:  # type: ignore[override]
        tensors[0].copy_(torch.tensor(self._answers.pop(0)))
        done = torch.futures.Future[list[Tensor]]()
        done.set_result(tensors)
        return _native._create_work_from_future(done)


def reset_reducer(ddp: Any, layout: Sequence[Sequence[int]]) -> None:
    """Makes the reducer forget the step under way, with no collective and the same buckets.

    torch's reset would have it order its buckets anew, in a broadcast that the other ranks do not
    join. So that happens here, against a stand-in for rank 0.
    """
    reducer = ddp.reducer
    _times_before_backward.pop(reducer, None)
    reducer._reset_state()
    if ddp._has_rebuilt_buckets:
        giver = _LayoutGiver(layout)
        reducer._update_process_group(giver)
        try:
            reducer._push_all_rebuilt_params()
            reducer._rebuild_buckets()
        finally:
            reducer._update_process_group(ddp.process_group)


# DeviceMesh. It has no way to change, and DTensors and the script refer to the object itself.


def root_mesh(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return device_mesh._mesh_resources.get_root_mesh(mesh)  # before torch 2.10


def mesh_groups(mesh: Any) -> list[dist.ProcessGroup]:
    """Returns a group for each dimension, or none if the mesh has none for this rank."""
    names = getattr(mesh, "_dim_group_names", ())
    return list(map(_native._resolve_process_group, names))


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


def storage_id(tensor: Tensor) -> int:
    """Identifies a tensor's memory, even if that is empty and so has no address."""
    return int(tensor.untyped_storage()._cdata)


# FSDP2. All of its state is private.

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
