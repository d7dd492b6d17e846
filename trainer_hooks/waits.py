"""Tells a stopwatch when a rank runs backward, and when it waits for the others.

torch has no hook for either, so its functions are wrapped while a `supervise` block lasts.
One that a release lacks is skipped: its wait then counts as work on the ranks that wait, which
can hide a straggler but not make one. All else that is asked of torch is behind the stopwatch's
fuse.
"""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from ftd.protocol.console import say
from trainer_hooks.backward import around_backward
from trainer_hooks.state.compiling import uncompiled
from trainer_hooks.stopwatch import BACKWARD, OTHER, WAITING, Stopwatch

_FSDP = "torch.distributed.fsdp._fully_shard"
# On CUDA, a wait is one stream waiting for another, or a collective on the training stream.
_STREAM_WAITS = (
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
_PARAMETERS_HOOKED = 2  # at each end of a model, as some may go unused


class Waits(ExitStack):
    def __init__(self, watch: Stopwatch, modules: Sequence[torch.nn.Module], cuda: bool) -> None:
        super().__init__()
        self._watch = watch
        self._switch, self._resume = watch.switch, watch.resume
        self._trainer = threading.get_ident()
        self._queued = False
        self._lacking: list[str] = []
        self._in_backward = watch.fuse.guard(_in_backward, False)
        self._on_gradients_done = watch.fuse.guard(self._gradients_done, None)
        watch.fuse.guard(self._hook, None)(modules, cuda)
        if self._lacking:
            names = ", ".join(self._lacking)
            say(f"rank {watch.fuse.rank} counts waits in {names} as work: this torch lacks them")

    def _hook(self, modules: Sequence[torch.nn.Module], cuda: bool) -> None:
        self._switch, self._resume = uncompiled(self._switch), uncompiled(self._resume)
        self.enter_context(around_backward(self._backward_begins, self._backward_ends))
        self._replace(dist.Work, "wait", self._as_wait)
        self._replace(dist, "_broadcast_coalesced", self._as_wait)  # DDP's buffers
        for module, owner, names in _STREAM_WAITS if cuda else ():
            for name in names if module in sys.modules else ():
                self._replace(getattr(sys.modules[module], owner, None), name, self._as_wait)
        came = self._watch.fuse.guard(self._gradient_came, None)
        hook = unserializable_hook(uncompiled(lambda gradient: came()))
        wrappers = (m for root in modules for m in root.modules())
        for wrapper in (m for m in wrappers if isinstance(m, DistributedDataParallel)):
            trained = [p for p in wrapper.parameters() if p.requires_grad]
            for parameter in {*trained[:_PARAMETERS_HOOKED], *trained[-_PARAMETERS_HOOKED:]}:
                self.callback(parameter.register_hook(hook).remove)

    def _replace(
        self, owner: object, name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
    ) -> None:
        if (original := getattr(owner, "__dict__", {}).get(name)) is None:
            self._lacking.append(name)
            return
        function = getattr(owner, name)
        setattr(owner, name, uncompiled(functools.wraps(function)(wrap(function)), False))
        self.callback(setattr, owner, name, original)

    def _as_wait(self, function: Callable[..., Any]) -> Callable[..., Any]:
        in_backward = uncompiled(self._in_backward)

        def waiting(*arguments: Any, **options: Any) -> Any:
            if threading.get_ident() != self._trainer and not in_backward():
                return function(*arguments, **options)
            before = self._switch(WAITING)
            try:
                return function(*arguments, **options)
            finally:
                self._resume(before)

        return waiting

    def _backward_begins(self) -> None:
        if self._is_outermost():
            self._queued = False
            self._watch.switch(BACKWARD)

    def _backward_ends(self) -> None:
        if self._is_outermost():
            self._watch.switch(OTHER)

    def _is_outermost(self) -> bool:
        return threading.get_ident() == self._trainer and not self._in_backward()

    def _gradient_came(self) -> None:
        """DDP waits in a callback that it queues after its last gradient, so ours runs first."""
        if not self._queued and self._watch.part == BACKWARD:
            self._queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._on_gradients_done)

    def _gradients_done(self) -> None:
        # An inner pass ends inside a node of the outer one, whose gradients are still to come.
        if torch._C._current_autograd_node() is None:
            self._switch(WAITING)
        else:
            self._queued = False


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
