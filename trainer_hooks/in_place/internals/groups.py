"""Process groups. torch has no hook for their making, and keeps them in private tables."""

import ctypes
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import distributed_c10d as c10d

from trainer_hooks.in_place.internals.dynamo import (
    can_skip_code,
    let_dynamo_know,
    never_compiled,
)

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
        and can_skip_code()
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
    let_dynamo_know(GroupBase)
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
