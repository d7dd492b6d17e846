"""Warns of an optimizer that steps although no entry of the state saves it."""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from trainer_hooks.state.interface import Notify, StateError
from trainer_hooks.state.inventory import Inventory


class Strays:
    def __init__(self, inventory: Inventory, notify: Notify) -> None:
        self._inventory, self._notify = inventory, notify
        self._seen = weakref.WeakSet(entry.obj for entry in inventory.optimizers)
        self._named: set[type] = set()  # a script may make a new one in each step
        self.unchecked: dict[type, Optimizer] = {}

    def stepped(self, optimizer: Optimizer) -> None:
        if optimizer not in self._seen and type(optimizer) not in self._named:
            self._seen.add(optimizer)
            self.unchecked[type(optimizer)] = optimizer

    def check(self) -> None:
        """At a boundary, as it asks the entries for their state."""
        while self.unchecked:
            kind, optimizer = self.unchecked.popitem()
            try:
                is_saved = self._is_saved(optimizer)
            except StateError:  # the first snapshot reports it
                continue
            if not is_saved:
                self._named.add(kind)
                self._notify(
                    "inexact",
                    f"an optimizer ({kind.__name__}) steps but is not in the state, so a restart "
                    "loses its moments and its learning rate; add it to the state",
                )

    def _is_saved(self, optimizer: Optimizer) -> bool:
        """A wrapper, or any other object, may save it."""
        inventory = self._inventory
        trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for entry in inventory.optimizers:
            groups = entry.obj.param_groups
            if not entry.is_stock and trained <= {id(p) for g in groups for p in g["params"]}:
                return True
        own = {
            id(value)
            for state in optimizer.state.values()
            for value in (state.values() if isinstance(state, dict) else ())
            if isinstance(value, torch.Tensor)
        }
        for entry_ in inventory.objects:
            tree = entry_.tree(value := entry_.state_dict())
            if _has_groups(value, depth=4) or any(
                id(f.tensor) in own for f in tree.leaves.values()
            ):
                return True
        return False


def _has_groups(value: Any, depth: int) -> bool:
    if isinstance(value, dict) and any("param_groups" in str(key) for key in value):
        return True
    items = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list | tuple)
        else ()
    )
    return depth > 0 and any(_has_groups(item, depth - 1) for item in items)
