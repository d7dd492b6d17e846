"""Tells a stopwatch when a rank runs backward, and when it waits for the others.

torch has no hook for either, so its functions are wrapped while the hooks time the steps. One that
a release lacks is skipped: its wait then counts as work on the ranks that wait, which can hide a
straggler but not invent one. All else that is asked of torch is behind the stopwatch's circuit
breaker.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import unserializable_hook

from ftd.protocol.console import say
from trainer_hooks import internals
from trainer_hooks.backward import around_backward
from trainer_hooks.internals import uncompiled
from trainer_hooks.monitoring.stopwatch import BACKWARD, OTHER, WAITING, Stopwatch

_PARAMETERS_HOOKED = 2  # at each end of a model, as some may go unused


class CollectiveTimer(ExitStack):
    """Installs the wrappers and hooks, and removes them when it is closed."""

    def __init__(
        self, stopwatch: Stopwatch, modules: Sequence[torch.nn.Module], cuda: bool
    ) -> None:
        super().__init__()
        self._stopwatch = stopwatch
        self._switch, self._resume = stopwatch.switch, stopwatch.resume
        self._trainer = threading.get_ident()
        self._queued = False
        self._lacking: list[str] = []
        self._in_backward = stopwatch.breaker.guard(internals.in_backward, False)
        self._on_gradients_done = stopwatch.breaker.guard(self._gradients_done, None)
        stopwatch.breaker.guard(self._hook, None)(modules, cuda)
        if self._lacking:
            rank, names = stopwatch.breaker.rank, ", ".join(self._lacking)
            say(f"rank {rank} counts waits in {names} as work: this torch lacks them")

    def _hook(self, modules: Sequence[torch.nn.Module], cuda: bool) -> None:
        self._switch, self._resume = uncompiled(self._switch), uncompiled(self._resume)
        self.enter_context(around_backward(self._backward_begins, self._backward_ends))
        for work in (dist.Work, *_our_works(dist.Work)):
            self._patch(work, "wait")
        self._patch(dist, internals.BUFFER_BROADCAST)
        for module, owner, names in internals.STREAM_WAITS if cuda else ():
            for name in names if module in sys.modules else ():
                self._patch(getattr(sys.modules[module], owner, None), name)
        came = self._stopwatch.breaker.guard(self._gradient_came, None)
        hook = unserializable_hook(uncompiled(lambda gradient: came()))
        wrappers = (m for root in modules for m in root.modules())
        for wrapper in (m for m in wrappers if isinstance(m, DistributedDataParallel)):
            trained = [p for p in wrapper.parameters() if p.requires_grad]
            for parameter in {*trained[:_PARAMETERS_HOOKED], *trained[-_PARAMETERS_HOOKED:]}:
                self.callback(parameter.register_hook(hook).remove)

    def _patch(self, owner: object, name: str) -> None:
        """Makes a function of `owner` count as a wait, or notes that this torch lacks it."""
        name = internals.current_name(owner, name)
        if (original := getattr(owner, "__dict__", {}).get(name)) is None:
            self._lacking.append(name)
            return
        function = getattr(owner, name)
        setattr(owner, name, uncompiled(functools.wraps(function)(self._as_wait(function)), False))
        self.callback(setattr, owner, name, original)

    def _as_wait(self, function: Callable[..., Any]) -> Callable[..., Any]:
        is_in_backward = uncompiled(self._in_backward)

        def waiting(*arguments: Any, **options: Any) -> Any:
            if threading.get_ident() != self._trainer and not is_in_backward():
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
            self._stopwatch.switch(BACKWARD)

    def _backward_ends(self) -> None:
        if self._is_outermost():
            self._stopwatch.switch(OTHER)

    def _is_outermost(self) -> bool:
        return threading.get_ident() == self._trainer and not self._in_backward()

    def _gradient_came(self) -> None:
        """Queues `_gradients_done` at the first gradient of a pass.

        DDP waits in a callback that it queues after its last gradient, so ours runs first.
        """
        if not self._queued and self._stopwatch.part == BACKWARD:
            self._queued = True
            internals.queue_after_backward(self._on_gradients_done)

    def _gradients_done(self) -> None:
        # An inner pass ends inside a node of the outer one, whose gradients are still to come.
        if internals.in_autograd_node():
            self._queued = False
        else:
            self._switch(WAITING)


def _our_works(base: type[dist.Work]) -> Iterator[type[dist.Work]]:
    """Yields the kinds of `Work` that wait in a way of their own, as those of `--in-place` do."""
    for kind in base.__subclasses__():
        if kind.__module__.startswith("trainer_hooks.") and "wait" in vars(kind):
            yield kind
        yield from _our_works(kind)
