"""The one object that the step loop talks to about state."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainer_hooks.state.capture import Capture
from trainer_hooks.state.collector import collector_paused
from trainer_hooks.state.compiling import uncompiled
from trainer_hooks.state.copier import Copier
from trainer_hooks.state.interface import Place, Source
from trainer_hooks.state.inventory import Inventory
from trainer_hooks.state.plan import Plan
from trainer_hooks.state.rescue import Rescued, Rescuer
from trainer_hooks.state.restore import Restore
from trainer_hooks.state.shards import is_dtensor


class Snapshotter:
    """All methods but `freeze` belong to the training thread."""

    def __init__(
        self,
        state: Mapping[str, Any],
        place: Place,
        *,
        rescue: bool | None = None,
        allow_nonfinite: Sequence[str] = (),
    ) -> None:
        self._inventory, self._place = Inventory(state), place
        patterns = [allow_nonfinite] if isinstance(allow_nonfinite, str) else allow_nonfinite
        self._allow_nonfinite = tuple(patterns)
        self.modules: list[nn.Module] = [entry.obj for entry in self._inventory.modules]
        self.optimizer_stepped = False  # since the last boundary
        self.optimizer_unfinished = False  # a step has begun and not ended
        tensors = self._tensors()
        self.device: int | None = next((t.get_device() for t in tensors if t.is_cuda), None)
        wanted = self.device is None if rescue is None else rescue
        possible = all((t.is_cpu or t.is_cuda) and not is_dtensor(t) for t in tensors)
        self._rescuer = Rescuer(
            self._inventory, place, self._allow_nonfinite, self.device, wanted and possible
        )
        self._copier = Copier(self.device)
        self._plan: Plan | None = None
        self._steps_begun = 0
        self._concerns = WeakKeyDictionary({e.obj: True for e in self._inventory.optimizers})
        # Global hooks, so as to see optimizers that the state holds indirectly or not at all.
        self._hooks = [
            register_optimizer_step_pre_hook(uncompiled(self._before_optimizer_step)),
            register_optimizer_step_post_hook(uncompiled(self._after_optimizer_step)),
        ]

    @property
    def can_rescue(self) -> bool:
        return self._rescuer.enabled

    @collector_paused()
    def restore(self, source: Source) -> None:
        """After an error the state may be partly loaded."""
        self._rescuer.forget()
        self._copier.boundary()
        Restore(self._inventory, self._place, source).run()

    def boundary(self, step: int) -> None:
        """Call with the count of finished steps, before any snapshot there and the next step."""
        self._copier.boundary()
        self._rescuer.boundary(step)
        self.optimizer_stepped = self.optimizer_unfinished = False

    @collector_paused()
    def prepare(self) -> Capture:
        encoded = self._inventory.encode(self._inventory.now())
        if self._plan is None or not self._plan.fits(encoded):
            self._plan = Plan(encoded, self._place, self._allow_nonfinite)
        begun = self._steps_begun
        return Capture(
            self._plan,
            encoded,
            self._place.local_rank,
            self._copier,
            is_stale=lambda: self._steps_begun != begun,
        )

    def freeze(
        self, timeout: float, is_stuck: Callable[[float], bool] = lambda waited_s: False
    ) -> Rescued | None:
        """Stops training for good, and returns the newest boundary that can still be saved.

        Waits up to `timeout` for an optimizer step under way to reach its boundary, unless
        `is_stuck`, given the seconds waited, says that it will not.
        """
        return self._rescuer.freeze(timeout, is_stuck)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._rescuer.forget()  # Without the hooks no mark can be trusted.
        self._copier.close()

    def _tensors(self) -> list[torch.Tensor]:
        inventory = self._inventory
        return [
            *(t for module in self.modules for t in chain(module.parameters(), module.buffers())),
            *(p for entry in inventory.optimizers for group in entry.parameters() for p in group),
            *(leaf.tensor for e in inventory.objects for leaf in e.current_leaves().values()),
        ]

    def _is_ours(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._concerns:
            ours = {id(parameter) for module in self.modules for parameter in module.parameters()}
            self._concerns[optimizer] = any(
                id(p) in ours for group in optimizer.param_groups for p in group["params"]
            )
        return self._concerns[optimizer]

    def _before_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours(optimizer):
            self._copier.fence()
            self._rescuer.optimizer_begins()
            self._steps_begun += 1
            self.optimizer_unfinished = True

    def _after_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_ours(optimizer):
            self.optimizer_stepped, self.optimizer_unfinished = True, False
