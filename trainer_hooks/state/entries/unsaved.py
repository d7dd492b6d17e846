"""Warns of an optimizer that steps although no entry of the state saves it."""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.entries.optimizers import parameters_of
from trainer_hooks.state.interface import Notify, StateError


class UnsavedOptimizers:
    """Collects the optimizers that step, and warns once for each class that is not saved."""

    def __init__(self, inventory: Inventory, notify: Notify) -> None:
        self._inventory, self._notify = inventory, notify
        self._seen = weakref.WeakSet(o for entry in inventory.optimizers for o in entry.layers)
        self._named: set[type] = set()  # a script may make a new one in each step
        self.unchecked: dict[type, Optimizer] = {}

    def stepped(self, optimizer: Optimizer) -> None:
        if optimizer not in self._seen and type(optimizer) not in self._named:
            self._seen.add(optimizer)
            self.unchecked[type(optimizer)] = optimizer

    def check(self) -> None:
        """Checks those collected. Call it at a boundary, as it asks the entries for their state."""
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
        """Whether a wrapper, or any other object in the state, saves the optimizer."""
        inventory = self._inventory
        trained = set(map(id, parameters_of(optimizer)))
        for entry in inventory.optimizers:
            if not entry.is_stock and trained.issubset(map(id, parameters_of(entry.obj))):
                return True
        own = {
            id(value)
            for state in optimizer.state.values()
            for value in (state.values() if isinstance(state, dict) else ())
            if isinstance(value, torch.Tensor)
        }
        for other in inventory.objects:
            leaves = other.tree(value := other.state_dict()).leaves.values()
            if has_key(value, "param_groups") or any(id(leaf.tensor) in own for leaf in leaves):
                return True
        return False


def has_key(value: Any, word: str, depth: int = 4) -> bool:
    """Whether a value holds a dict with that word in a key, which tells whose state it is."""
    if isinstance(value, dict) and any(word in str(key) for key in value):
        return True
    if not (depth and isinstance(value, dict | list | tuple)):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(has_key(item, word, depth - 1) for item in items)
