"""Tells which weights a restore overwrites, so that it does not matter what a standby had there."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn

from trainer_hooks.in_place.set_up.recording import MIB, Recording, digest_of, size_of
from trainer_hooks.internals import buffer_table, is_dtensor, local_data, parameter_table
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.snapshot.replicas import instances

MAX_HASHED = 1024 * MIB
_GLANCE = 64  # elements by which a copy is recognised


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    local = local_data(tensor)
    is_plain = local.layout == torch.strided and not nn.parameter.is_lazy(local)
    return local.untyped_storage() if is_plain and not local.is_meta else None


def is_in_a_module(tensor: torch.Tensor) -> bool:
    storage = storage_of(tensor)
    return any(storage_of(held) is storage for _, held in _tensors(instances(nn.Module)))


class Restored:
    """The tensors that a joiner gets from its snapshot, which leaves out those of `PerRank`."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.optimizers = [o for e in inventory.optimizers if not e.per_rank for o in e.members]

    @cached_property
    def _storages(self) -> dict[int, torch.UntypedStorage]:
        modules, objects = self._inventory.modules, self._inventory.objects
        values = [v for e in modules if not e.per_rank for v in e.view().items.values()]
        values += [v.tensor for e in objects if not e.per_rank for v in e.current_leaves().values()]
        tables = [t for o in self.optimizers for t in o.state.values() if isinstance(t, dict)]
        values += [value for table in tables for value in table.values()]
        storages = (storage_of(value) for value in values if isinstance(value, torch.Tensor))
        return {id(storage): storage for storage in storages if storage is not None}

    def holds(self, storage: torch.UntypedStorage | None) -> bool:
        return id(storage) in self._storages


class MovedWeights:
    """The modules and optimizers for which torch's own code moved weights.

    Most of those weights are in the state. The rest, such as a frozen teacher's, a buffer that is
    not persistent or a `deepcopy` made afterwards, must be the same as on the recording rank.
    """

    def __init__(self) -> None:
        self._owners: dict[weakref.ref[Any], str] = {}

    def add(self, owners: Iterable[Any], where: str) -> None:
        for owner in owners:
            self._owners.setdefault(weakref.ref(owner), where)

    def record(self, restored: Restored, recording: Recording) -> None:
        plain = [t for _, _, t in self._unsaved(restored) if not is_dtensor(t)]
        # Odd, so that a sample does not keep to a few columns.
        recording.unsaved_step = step = size_of(plain) // MAX_HASHED * 2 + 1
        recording.unsaved = sorted({digest_of([tensor], step) for tensor in plain})[: 2**15]

    def check(self, restored: Restored, recording: Recording) -> str:
        """Returns why this standby's weights would not be the members' after a restore, if so."""
        if self._owners:
            gc.collect()  # or a model that the script has dropped would count
        for reference, where in self._owners.items():
            owner = reference()
            if not isinstance(owner, nn.Module) and owner not in restored.optimizers:
                return f"{where} moves the tensors of an object that is not in the state; add it"
        known = set(recording.unsaved)
        for where, name, tensor in self._unsaved(restored):
            if is_dtensor(tensor) or digest_of([tensor], recording.unsaved_step) not in known:
                return (
                    f"{name} gets its values from other ranks through {where}, and the state does "
                    "not hold it; add its module to the state, with any buffer persistent, or have "
                    "every rank build or load the same values itself"
                )
        return ""

    def _unsaved(self, restored: Restored) -> Iterator[tuple[str, str, torch.Tensor]]:
        """Yields each moved tensor that no restore fills, and each such copy of a moved one."""
        moved: dict[int, tuple[str, torch.Tensor]] = {}
        for reference, where in self._owners.items():
            if isinstance(owner := reference(), nn.Module):
                for name, tensor in _tensors(owner.modules()):
                    if id(tensor) not in moved and not restored.holds(storage_of(tensor)):
                        yield where, name, tensor
                    moved[id(tensor)] = where, tensor
        others = [
            (name, tensor)
            for name, tensor in _tensors(instances(nn.Module) if moved else ())
            if id(tensor) not in moved and not restored.holds(storage_of(tensor))
        ]
        shapes = {tensor.shape for _, tensor in others}
        originals = {_glance(t): where for where, t in moved.values() if t.shape in shapes}
        for name, tensor in others if originals else ():
            if source := originals.get(_glance(tensor)):
                yield source, f"a copy of {name}", tensor


def _tensors(modules: Iterable[nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    for module in modules:
        # The heap may hold a module whose constructor has failed.
        tables = (parameter_table, buffer_table) if "training" in vars(module) else ()
        for name, tensor in (item for table in tables for item in table(module).items()):
            if tensor is not None and storage_of(tensor) is not None and tensor.numel():
                yield f"{type(module).__name__}.{name}", tensor


def _glance(tensor: torch.Tensor) -> tuple[torch.Size, int]:
    local = local_data(tensor)
    return tensor.shape, digest_of([local], local.numel() // _GLANCE + 1)
