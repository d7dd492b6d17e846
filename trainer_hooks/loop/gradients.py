"""Tells whether gradients are waiting for an optimizer step, since no snapshot holds them.

All ranks must put off the same snapshots. So the answer comes from calls that all ranks make alike,
and not from values that a rank's own batch may leave at zero.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch.optim import Optimizer

from trainer_hooks.backward import around_backward
from trainer_hooks.cuda_graphs import is_capturing
from trainer_hooks.internals import is_dtensor, local_data, version
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.entries.optimizers import parameters_of
from trainer_hooks.state.interface import Notify
from trainer_hooks.state.snapshot.replicas import instances
from trainer_hooks.state.tensors.changes import ChangeDetector

LONGEST_WINDOW = 1024  # steps
MOST_UPDATES = 8  # with gradients pending at every boundary between them
DISCARDS_NEEDED = 2
_SAMPLED_PARAMETERS = 4


class _ParameterGroup:
    """Parameters that are updated together. Only a few of them are looked at, to save time."""

    def __init__(self, parameters: Callable[[], Sequence[torch.Tensor]]) -> None:
        self.is_dirty = False  # a backward pass has reached it since its update
        self.was_updated = False  # in this step
        self.updates = 0  # since the last boundary with nothing pending
        self.left_pending = self.has_carried = self.has_stepped = False
        self.discards = 0
        self._parameters = parameters
        self._sampled = _spread([p for p in parameters() if p.requires_grad])
        self._stamps: list[tuple[int, int] | None] = []
        self._is_hidden = False  # FSDP2 keeps unsynced gradients to itself
        self._weights: ChangeDetector | None = None

    def _stamp_gradients(self) -> list[tuple[int, int] | None]:
        """Returns the identity and version of each sampled gradient."""
        gradients = (parameter.grad for parameter in self._sampled)
        return [None if g is None else (id(g), version(g)) for g in gradients]

    def before_backward(self) -> None:
        """Notes whether gradients that the last step left pending were kept or discarded."""
        if self.left_pending:
            carries = self.was_updated or self.holds_gradients()
            self.has_carried |= carries
            self.discards += not carries
            self.left_pending = False
        if not self.has_stepped and self._weights is None:
            self._weights = ChangeDetector([local_data(p) for p in self._sampled], guarded=[])
        self._stamps = self._stamp_gradients()

    def after_backward(self) -> None:
        """Notes whether the pass reached this group. Samples anew if it missed the whole sample."""
        before, self._stamps = self._stamps, self._stamp_gradients()
        if not any(self._stamps):
            reached = [p for p in self._parameters() if p.requires_grad and p.grad is not None]
            self._sampled = _spread(reached) or self._sampled
            self._stamps = self._stamp_gradients()
        is_sharded = bool(self._sampled) and is_dtensor(self._sampled[0])
        self._is_hidden = is_sharded and self._stamps == before
        self.is_dirty |= self._is_hidden or (any(self._stamps) and self._stamps != before)

    def updated(self) -> None:
        self.is_dirty = self._is_hidden = False
        self.was_updated, self.updates = True, self.updates + 1

    def notice_update_by_hand(self) -> None:
        """Counts a change to the weights as an update, for a script that uses no optimizer."""
        weights, self._weights = self._weights, None
        if weights and self.is_dirty and not (weights.same_versions() and weights.same_samples()):
            self.updated()

    def holds_gradients(self) -> bool:
        if self._is_hidden or ((stamps := self._stamp_gradients()) == self._stamps and any(stamps)):
            return True
        gradients = (parameter.grad for parameter in self._sampled)
        return any(g is not None and bool(local_data(g).any()) for g in gradients)

    @property
    def is_always_discarded(self) -> bool:
        return self.discards >= DISCARDS_NEEDED and not self.has_carried


def _spread(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns a few of the parameters, evenly spaced from the last one back."""
    return parameters[:: -max(1, len(parameters) // _SAMPLED_PARAMETERS)][:_SAMPLED_PARAMETERS]


class GradientTracker(ExitStack):
    """Follows backward passes and optimizer steps, until it is closed."""

    def __init__(self, inventory: Inventory, notify: Notify) -> None:
        super().__init__()
        self._notify = notify
        self._groups: dict[int, _ParameterGroup] = {}  # by the id of the first parameter
        self._ends_with_update = True  # rather than with a backward pass
        self._pending_for = self._depth = 0
        self._has_given_up = False
        optimizers = [optimizer for entry in inventory.optimizers for optimizer in entry.members]
        for optimizer in optimizers or instances(Optimizer):
            self._group_of(optimizer)
        held = [p for entry in inventory.modules for p in entry.obj.parameters()]
        held += inventory.trained_values()
        if not inventory.optimizers and self._groups.keys().isdisjoint(map(id, held)):
            self._groups[0] = _ParameterGroup(lambda: held)  # the script updates them by hand
        self.enter_context(around_backward(self._before_backward, self._after_backward))

    def _group_of(self, optimizer: Optimizer) -> _ParameterGroup | None:
        """Finds or makes an optimizer's group. A wrapper shares that of the optimizer it wraps."""
        groups = getattr(optimizer, "param_groups", ())
        if (first := next((p for group in groups for p in group["params"]), None)) is None:
            return None
        if id(first) not in self._groups and len(self._groups) < 64:
            self._groups[id(first)] = _ParameterGroup(lambda: parameters_of(optimizer))
        return self._groups.get(id(first))

    def _before_backward(self) -> None:
        # Counted, as only a private name of torch's tells whether this pass is inside another.
        self._depth += 1
        # In a graph's capture no gradient is computed, and none may be read.
        if self._depth > 1 or is_capturing():
            return
        self._ends_with_update = False
        for group in self._groups.values():
            was_taken_as_clean = group.left_pending and group.is_always_discarded
            group.before_backward()
            if was_taken_as_clean and group.has_carried:
                self._warn("have unexpectedly begun to carry over between steps")

    def _after_backward(self) -> None:
        self._depth -= 1
        for group in () if self._depth or is_capturing() else self._groups.values():
            group.after_backward()

    def stepped(self, optimizer: Optimizer) -> None:
        self._ends_with_update = True
        if group := self._group_of(optimizer):
            group.updated()
            group.has_stepped = True

    def are_pending(self) -> bool:
        """Whether a snapshot here would lose gradients. Call it once after each step.

        If they seem to be pending for ever, it warns and returns False, so that snapshots go on.
        """
        pending = []
        for group in self._groups.values():
            if not group.has_stepped:
                group.notice_update_by_hand()
            # What another optimizer's backward pass leaves behind, as in a GAN, is not for use.
            is_leftover = group.was_updated and self._ends_with_update
            group.left_pending = group.is_dirty and not is_leftover and group.holds_gradients()
            group.was_updated = False
            if group.left_pending and not group.is_always_discarded:
                pending.append(group)
        if not pending:
            self._pending_for, self._has_given_up = 0, False
            for group in self._groups.values():
                group.updates = 0
            return False
        self._pending_for += 1
        if self._pending_for > LONGEST_WINDOW or all(g.updates >= MOST_UPDATES for g in pending):
            if not self._has_given_up:
                self._warn("are pending after every step, so snapshots no longer wait for them")
            self._has_given_up = True
        elif any(group.has_carried for group in pending):
            self._notify(
                "deferred",
                "gradients accumulate over steps, so snapshots and planned stops wait for the "
                "next optimizer step",
            )
        return not self._has_given_up

    def _warn(self, what: str) -> None:
        self._notify(
            "inexact",
            f"gradients {what}; no snapshot holds gradients, so a restart may lose some. End "
            "each window of steps with optimizer.step() and zero_grad()",
        )
