"""Dynamo: keeping handles out of its traces, and warming up what it has compiled."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from trainer_hooks import internals

Function = TypeVar("Function", bound=Callable[..., Any])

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


def can_skip_code() -> bool:
    return _set_strategy is not None


def let_dynamo_know(subclass: type) -> None:
    """Older releases go by a group's exact class, and break the graph at a handle's `size()`."""
    if torch.__version__ >= "2.13":
        return
    # The import is slow, but making any optimizer needs it too.
    module = importlib.import_module("torch._dynamo.variables.distributed")
    kind: Any = getattr(module, "ProcessGroupVariable", None)
    if stock := getattr(kind, "is_process_group", None):
        kind.is_process_group = staticmethod(lambda it: isinstance(it, subclass) or stock(it))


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
