"""Sees the state's weights being updated: by an optimizer's step, or by a CUDA graph's replay."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainer_hooks.cuda_graphs import calling_before, is_capturing
from trainer_hooks.internals import uncompiled
from trainer_hooks.state.entries.dummy_step import is_dummy_step
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.entries.optimizers import parameters_of
from trainer_hooks.state.interface import Notify

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class UpdateWatch(ExitStack):
    """Calls `before_update` ahead of each update, until it is closed.

    Given a closure, torch's own optimizers change nothing until it first returns, so the update
    begins only then. Any other may move the weights first, as SAM does.

    A graph's replay runs no Python, so it fires no optimizer's hook and bumps no version. Every
    replay therefore counts as an update, unless the graph was seen to be captured without one.
    """

    def __init__(
        self,
        inventory: Inventory,
        notify: Notify,
        *,
        on_cuda: bool,
        before_update: Callable[[], None],
        before_capture: Callable[[], None],
        can_rescue: Callable[[], bool],
    ) -> None:
        super().__init__()
        self.on_step: list[Callable[[Optimizer], None]] = []  # called after any optimizer's step
        self.on_begin: list[Callable[[], None]] = []  # may raise, which keeps an update from it
        self.begun = 0
        self.stepped = False  # since the last boundary
        self.unfinished = False  # a step has begun and not ended
        self.were_hooked = False  # the last step's updates were by optimizers, and by no graph
        self.has_graphs = False  # a CUDA graph has been replayed
        self.moved: list[str] = []  # entries whose tensors a restore could not fill in place
        self._inventory, self._notify, self._on_cuda = inventory, notify, on_cuda
        self._before_update, self._before_capture = before_update, before_capture
        self._concerns = WeakKeyDictionary(
            {o: True for e in inventory.optimizers for o in e.layers}
        )
        self._can_rescue = can_rescue
        self._begin_step = uncompiled(self._step_begins)
        self._capturing: object = None
        self._captured, self._harmless = WeakSet[object](), WeakSet[object]()
        self._replayed = self._steps_eagerly = False
        # Global hooks, so as to see optimizers that the state holds indirectly or not at all.
        self.callback(register_optimizer_step_pre_hook(uncompiled(self._before_step)).remove)
        self.callback(register_optimizer_step_post_hook(uncompiled(self._after_step)).remove)
        if on_cuda:
            self.enter_context(calling_before("capture_begin", self._capture_begins))
            self.enter_context(calling_before("replay", self._replay_begins))

    def boundary(self) -> None:
        self.were_hooked = self.stepped and not self._replayed
        self.stepped = self.unfinished = self._replayed = False
        self._capturing = None

    def restored(self, moved: list[str]) -> None:
        """Notes a restore, which gave the `moved` entries new tensors."""
        self.moved = moved
        self._captured.clear()
        self.stepped = self.unfinished = self._replayed = False

    def _is_ours(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer trains something in the state."""
        if optimizer not in self._concerns:
            ours = {id(p) for entry in self._inventory.modules for p in entry.obj.parameters()}
            # With no module in the state, some other object holds what is trained.
            trained = map(id, parameters_of(optimizer))
            self._concerns[optimizer] = not ours or not ours.isdisjoint(trained)
        return self._concerns[optimizer]

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        """Returns other arguments for `step`, if the update is to begin after its closure."""
        if is_dummy_step() or not self._is_ours(optimizer):
            return None
        self._steps_eagerly = not (self._on_cuda and is_capturing())
        if not self._steps_eagerly:
            if self._capturing is not None:
                self._harmless.discard(self._capturing)
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if callable(closure) and _calls_closure_first(optimizer):
            watched = self._followed_by_update(closure)
            if len(args) > 1:
                return (args[0], watched, *args[2:]), kwargs
            return args, kwargs | {"closure": watched}
        if callable(closure) and self._can_rescue():
            self._notify(
                "deferred",
                f"{type(optimizer).__name__}.step() may change the weights before it calls its "
                "closure, so a fault inside the closure goes back to the last snapshot",
            )
        self._step_begins()
        return None

    def _followed_by_update(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def watched() -> Any:
            loss = closure()
            self._begin_step()
            return loss

        return watched

    def _step_begins(self) -> None:
        self._begin_update()
        self.unfinished = True

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if is_dummy_step():
            return
        for listener in self.on_step:
            listener(optimizer)
        if self._is_ours(optimizer) and self._steps_eagerly:
            self.stepped, self.unfinished = True, False

    def _begin_update(self) -> None:
        for listener in self.on_begin:
            listener()
        self._before_update()
        self.begun += 1

    def _capture_begins(self, graph: object) -> None:
        self._before_capture()
        self._capturing = graph
        self._captured.add(graph)
        self._harmless.add(graph)

    def _replay_begins(self, graph: object) -> None:
        self.has_graphs = True
        if graph in self._harmless or is_capturing():
            return
        if self.moved and graph not in self._captured:
            self._notify(
                "inexact",
                f"the restore gave {', '.join(self.moved)} new tensors, and a CUDA graph from "
                "before it may still use the old ones; capture graphs inside the supervise() block",
            )
        if not self._replayed:
            self._notify(
                "deferred",
                "the script replays a CUDA graph that may step an optimizer, so training waits for "
                "the whole of each snapshot, and nothing is rescued once a replay has begun",
            )
        self._begin_update()
        self._replayed = True
        self.stepped |= not self._steps_eagerly


def _calls_closure_first(optimizer: Optimizer) -> bool:
    """Whether its `step` is torch's own. A subclass that overrides the method may do anything."""
    step: Any = type(optimizer).step
    # By the globals of each wrapper, since `functools.wraps` copies the name of the module.
    while getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
        if (step := getattr(step, "__wrapped__", None)) is None:
            return True
    return False
