"""DistributedDataParallel. It has no public way to a new reducer, nor to the state of its own."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainer_hooks.in_place.internals.dynamo import never_compiled
from trainer_hooks.in_place.internals.meshes import root_mesh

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
