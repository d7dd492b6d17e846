"""The state as the script built it, which a restore into a process that has trained starts from.

A restore overwrites nearly everything, so this keeps only what one may leave as it is.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from trainer_hooks.internals import buffer_table
from trainer_hooks.state.between_steps.backup import StateBackup
from trainer_hooks.state.encoding.rng import RandomState
from trainer_hooks.state.entries.dicts import DictEntry
from trainer_hooks.state.entries.entry import Entry
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.entries.modules import split_key
from trainer_hooks.state.entries.optimizers import OptimizerEntry, group_options
from trainer_hooks.state.entries.origin import Origin
from trainer_hooks.state.interface import StateError, listed


class AsBuilt:
    """Made before the first restore."""

    def __init__(self, inventory: Inventory, origin: Origin) -> None:
        self._inventory, self._origin = inventory, copy.deepcopy(origin)
        self._random = RandomState.current()
        views = {entry: entry.view() for entry in inventory.modules}
        self._unset = [
            (entry, prefix + name)
            for entry, view in views.items()
            for prefix, module in view.owners.items()
            for name, buffer in buffer_table(module).items()
            if buffer is None
        ]
        parameters = (v.items[key] for v in views.values() for key in v.parameters.values())
        self._trainable = [(parameter, parameter.requires_grad) for parameter in parameters]
        self._groups = [
            (member, [_Group(group) for group in member.param_groups])
            for entry in inventory.optimizers
            for member in entry.members
        ]
        self._backups: dict[Entry, StateBackup] = {}
        for entry in inventory.entries:
            if entry.per_rank or entry.name in origin.fresh or isinstance(entry, DictEntry):
                with suppress(StateError):  # Some have no state to give until they are used.
                    self._backups[entry] = StateBackup(inventory, only=entry)

    def origin(self, code: dict[str, str]) -> Origin:
        origin = copy.deepcopy(self._origin)
        origin.code = code
        return origin

    def reset_structure(self) -> None:
        """Takes back the parameter groups, buffers and freezing that training has added."""
        views = {entry: entry.view() for entry in dict(self._unset)}
        for entry, key in self._unset:
            if key in (view := views[entry]).items:  # and so is no mere cache
                prefix, name = split_key(key)
                buffer_table(view.owners[prefix])[name] = None
        for parameter, requires_grad in self._trainable:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
        for member, groups in self._groups:
            member.param_groups[:] = [group.reset() for group in groups]
        for optimizer in self._inventory.optimizers:
            optimizer.replaced = []
        for scheduler in self._inventory.schedulers:
            scheduler.forget_resume()

    def reset_values(self, entries: Sequence[Entry]) -> None:
        """Takes these entries and the generators back. Raises StateError if it cannot."""
        for entry in entries:
            if isinstance(entry, DictEntry):
                entry.added = set()
            if isinstance(entry, OptimizerEntry):  # it may have state for groups that are gone
                for member in entry.members:
                    member.state.clear()
            backup = self._backups.get(entry)
            if lost := backup.roll_back() if backup else [entry.name]:
                raise StateError(
                    f"{listed(lost)} has to start as the script built it, and training has "
                    "changed it"
                )
        self._random.put_back()


class _Group:
    """An optimizer's parameter group. Its tensors stay, as a compiled step holds on to them."""

    def __init__(self, group: dict[str, Any]) -> None:
        self._group = group
        self._items = {k: copy.copy(v) if isinstance(v, list) else v for k, v in group.items()}
        tensors = ((k, v) for k, v in group_options(group).items() if isinstance(v, torch.Tensor))
        self._values = {key: tensor.detach().clone() for key, tensor in tensors}

    def reset(self) -> dict[str, Any]:
        self._group.clear()
        self._group |= {
            k: copy.copy(v) if isinstance(v, list) else v for k, v in self._items.items()
        }
        for key, value in self._values.items():
            self._group[key].detach().copy_(value)
        return self._group
