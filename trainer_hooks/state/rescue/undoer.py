"""Takes the live state back to the last rescue point, out of a step that a fault has spoilt."""

from itertools import chain

import torch

from trainer_hooks.internals import abandon_scaler_step, fabric_scaler
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.entries.optimizers import parameters_of
from trainer_hooks.state.interface import StateError, listed
from trainer_hooks.state.rescue.points import RescuePoint
from trainer_hooks.state.rescue.put_back import Reversal, is_same
from trainer_hooks.state.rescue.recorders import Unrecordable
from trainer_hooks.state.rescue.spares import Spares


class Undoer:
    """Undoes what a step does before its optimizer begins. It belongs to the training thread."""

    def __init__(self, inventory: Inventory, no_undo: str) -> None:
        self.no_undo = no_undo  # why no step can be undone, if none can
        self.why_not = ""  # why the last one was not
        self._inventory = inventory
        self._spares = Spares()
        self._point: RescuePoint | None = None
        self._has_optimized = False  # since that point

    def give_up(self, reason: str) -> None:
        self.no_undo, self._point, self._spares = self.no_undo or reason, None, Spares()

    def forget(self) -> None:
        self._point, self._has_optimized = None, False

    def boundary(self, point: RescuePoint | None) -> None:
        self.forget()
        if point is not None and point.reversal is not None and not self.no_undo:
            try:
                self._spares.keep(point.reversal.loose, point.reversal.changing)
                self._point = point
            except Unrecordable as error:
                self.give_up(str(error))

    def optimizer_begins(self) -> None:
        """Ends the time in which the step can be undone, and learns what changed in that time."""
        was_first, self._has_optimized = not self._has_optimized, True
        if was_first and self._point is not None:
            changed = self._spares.changed_before_optimizer(awaits_device=self._point.is_thorough)
            if changed and (reason := self._spares.learn(changed)):
                self.give_up(reason)

    def undo(self) -> bool:
        """Returns whether the state is now that of the last boundary."""
        point = self._point
        if point is None or point.reversal is None:
            self.why_not = self.no_undo or "no boundary has been reached"
            return False
        try:
            for put_back in point.reversal.always:
                put_back()
            self.why_not = self._obstacle(point) or self._put_back(point, point.reversal)
        except Exception as error:  # in the script's own code, as a rule
            reason = str(error) if isinstance(error, StateError) else repr(error)
            self.why_not = reason.partition("\n")[0][:200]
        if self.why_not:
            self.forget()
        return not self.why_not

    def _obstacle(self, point: RescuePoint) -> str:
        if self._has_optimized:
            return "its optimizer had begun"
        if names := self._spares.changed():
            self._spares.learn(names)
            return f"it had changed {listed(names)}, of which there was no copy"
        copied = set(map(id, self._spares.copied))
        if lost := [tensor for tensor in point.changed_tensors() if id(tensor) not in copied]:
            return f"it had changed {self._name(lost[0])} outside an optimizer's step"
        return ""

    def _name(self, tensor: torch.Tensor) -> str:
        named = (pair for e in self._inventory.modules for pair in e.obj.named_parameters(e.name))
        return next((name for name, parameter in named if parameter is tensor), "a tensor")

    def _put_back(self, point: RescuePoint, reversal: Reversal) -> str:
        self._spares.put_back()
        for entry in self._inventory.objects:
            # Loading has side effects, such as a data loader's new iterator.
            if not is_same(value := point.value_of(entry), entry.state_dict()):
                entry.load_state_dict(value)
        for put_back in reversal.steps:  # after the schedulers, some of which set lr as they load
            put_back()
        point.random.put_back()
        if point.has_same_structure() and all(check() for check in reversal.checks):
            return ""
        return "the structure of a module, or the state of an optimizer, had changed"


def drop_gradients(inventory: Inventory, *, keeps_memory: bool) -> None:
    """`keeps_memory` zeroes them instead, as a CUDA graph goes on writing to their addresses."""
    held = chain(
        *(entry.obj.parameters() for entry in inventory.modules),
        *(parameters_of(entry.obj) for entry in inventory.optimizers),
        inventory.trained_values(),
    )
    for parameter in held:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.detach().zero_() if keeps_memory else None
    for entry in (*inventory.objects, *(e.wrapper for e in inventory.optimizers if e.wrapper)):
        obj = entry.obj
        for value in (obj, fabric_scaler(obj), *getattr(obj, "__dict__", {}).values()):
            if isinstance(value, torch.amp.GradScaler):
                abandon_scaler_step(value)
