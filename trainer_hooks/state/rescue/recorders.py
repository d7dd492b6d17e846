"""Records each entry at each boundary: copies of what is small, references to the rest.

This runs at every step, so it reads the tables of modules and optimizers directly, and leaves names
and encoding until there is a rescue. Each recorder returns a function that then builds the entry's
view. For recovery in place, it also leaves in the record what puts the entry back.
"""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer_hooks import internals
from trainer_hooks.internals import (
    PLAIN_TENSORS,
    buffer_table,
    child_table,
    is_dtensor,
    local_data,
    parameter_table,
)
from trainer_hooks.state.encoding.values import SMALL_BYTES, Role
from trainer_hooks.state.entries.entry import ObjectEntry
from trainer_hooks.state.entries.modules import ModuleEntry, ModuleView, split_key
from trainer_hooks.state.entries.optimizers import OptimizerEntry, OptimizerView, group_options
from trainer_hooks.state.interface import StateError
from trainer_hooks.state.rescue import put_back
from trainer_hooks.state.rescue.put_back import Reversal
from trainer_hooks.state.tensors.changes import RawCopier

# What one boundary may copy. Tensors beyond it are watched instead, like the large ones.
_MODULE_BUDGET_BYTES = 2 << 20
_VALUE_BUDGET_BYTES = 256 << 10
_MAX_ARRAY_BYTES = 1 << 20
_SAMPLED_STATES = 8  # The versions of all 900 tensors of a 300-parameter Adam take 0.4 ms.
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})


class Unrecordable(StateError):
    """The state has something that a boundary can neither copy cheaply nor watch."""


class BoundaryRecord:
    """Collects the tensors that one boundary left uncopied, and checks that nothing changed."""

    def __init__(self, *, thorough: bool = False, reversal: Reversal | None = None) -> None:
        self.reversal = reversal  # if the step that follows may have to be undone
        self.thorough = thorough  # look for changes of structure, which veto a rescue until seen
        self.probed: list[torch.Tensor] = []
        self.guarded: list[torch.Tensor] = []
        self.checks: list[Callable[[], bool]] = []  # each must hold when a rescue's copy ends
        self._budget = _VALUE_BUDGET_BYTES

    def keep(self, value: Any) -> Any:
        """Returns a copy of `value`, in which large tensors are the originals, and are watched."""
        kind = type(value)
        if kind in _IMMUTABLE:
            return value
        if kind is dict:
            return {k: v if type(v) in _IMMUTABLE else self.keep(v) for k, v in value.items()}
        if kind is list or kind is tuple:
            flat = _IMMUTABLE.issuperset(map(type, value))
            return kind(value if flat else map(self.keep, value))
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if kind is OrderedDict or kind is defaultdict:
            kept = copy.copy(value)
            kept.update(self.keep(dict(value)))
            return kept
        if kind is deque:
            return deque(self.keep(list(value)), value.maxlen)
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return tuple.__new__(kind, map(self.keep, value))
        if kind is np.ndarray and value.nbytes > _MAX_ARRAY_BYTES:
            raise Unrecordable("a large NumPy array cannot be checked for changes")
        return copy.copy(value)  # No other type that can be saved holds anything mutable.

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.reversal and self.reversal.is_sharded and is_dtensor(tensor):
            self.reversal.watch(tensor)
            return tensor
        if type(tensor) not in PLAIN_TENSORS or tensor.layout is not torch.strided:
            raise Unrecordable(f"a {type(tensor).__name__} cannot be checked for changes")
        if tensor.nbytes > min(SMALL_BYTES, self._budget):
            self.probed.append(tensor)
            if self.reversal:
                self.reversal.watch(tensor)
            return tensor
        self._budget -= tensor.nbytes
        clone = tensor.detach().clone()
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(clone, tensor.requires_grad)
        return clone.requires_grad_(tensor.requires_grad)


def _values(tables: Iterable[dict[Any, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, tables)))


def _identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


class _ModuleIndex:
    """Where a module holds each item of its state_dict, for as long as its structure lasts."""

    def __init__(self, entry: ModuleEntry, is_sharded: bool) -> None:
        self.view, self._is_sharded = entry.view(), is_sharded
        self.modules = modules = list(entry.obj.modules())
        # FSDP2 swaps parameters as it runs. Indexing anew would reshard them, maybe on one rank.
        tables = [child_table] if is_sharded else [parameter_table, child_table]
        fixed = [table(m) for m in modules for table in tables]
        buffers = list(map(buffer_table, modules))
        if not all(isinstance(table, dict) for table in fixed + buffers):
            raise Unrecordable(f"{entry.name} is a TorchScript module")
        self._empty_tables = [table for table in fixed + buffers if not table]
        self._fixed_tables = [table for table in fixed if table]
        self._members = _values(self._fixed_tables)
        self.buffer_tables = [table for table in buffers if table]
        self.buffer_types = list(map(type, _values(self.buffer_tables)))
        self.parameters = [self.view.items[key] for key in self.view.parameters.values()]
        # Buffers go by their position in the tables, as a step may put new tensors there.
        self.copied: dict[str, int] = {}
        self.watched: dict[str, int] = {}
        self.extra: dict[str, nn.Module] = {}
        self._sort_items(entry.name)
        self.shards = list(filter(is_dtensor, self.parameters))
        self.plain = [p for p in self.parameters if not is_dtensor(p)]
        self.renormed = {
            f"{entry.name}.{key}": self.view.items[key]
            for key in self.view.parameters.values()
            if self.view.roles[key] is Role.RENORMED and not is_dtensor(self.view.items[key])
        }
        # For undoing a step: the buffers that a boundary does not copy, whether saved or not.
        slots = [(m, name) for m in modules for name in buffer_table(m)]
        prefixes = {id(module): prefix for prefix, module in self.view.owners.items()}
        copied = set(self.copied.values())
        self.uncopied = {
            f"{entry.name}.{prefixes.get(id(module), '')}{name}": position
            for position, (module, name) in enumerate(slots)
            if position not in copied
        }
        saved = copied.union(self.watched.values())
        self.caching = list(
            {id(m): m for at, (m, _) in enumerate(slots) if at not in saved}.values()
        )

    def _sort_items(self, entry_name: str) -> None:
        """Decides for each item whether a boundary copies it or watches it."""
        view, held, budget = self.view, _values(self.buffer_tables), _MODULE_BUDGET_BYTES
        slots = [(id(table), name) for table in self.buffer_tables for name in table]
        positions = {slot: position for position, slot in enumerate(slots)}
        for key, value in view.items.items():
            prefix, name = split_key(key)
            owner = view.owners.get(prefix)
            position = None if owner is None else positions.get((id(buffer_table(owner)), name))
            if owner is not None and name == internals.EXTRA_STATE:
                self.extra[key] = owner
            elif key not in view.roles or type(self._data(value)) not in PLAIN_TENSORS:
                raise Unrecordable(f"{entry_name}.{key} is not a plain parameter or buffer")
            elif id(value) in view.parameters:
                continue
            elif position is None or held[position] is not value:
                raise Unrecordable(f"{entry_name}.{key} is not in the buffer of that name")
            elif not is_dtensor(value) and value.nbytes <= min(SMALL_BYTES, budget):
                budget -= value.nbytes
                self.copied[key] = position
            else:
                self.watched[key] = position

    def _data(self, value: Any) -> Any:
        return local_data(value) if self._is_sharded else value

    def is_current(self) -> bool:
        return not any(self._empty_tables) and _identical(
            _values(self._fixed_tables), self._members
        )


class ModuleRecorder:
    """Copies a module's small buffers and extra state, and watches its other tensors."""

    def __init__(self, entry: ModuleEntry, is_sharded: bool = False) -> None:
        self._entry, self._is_sharded = entry, is_sharded
        self.index = _ModuleIndex(entry, is_sharded)
        self._raw = RawCopier([])

    def add_to(self, record: BoundaryRecord) -> Callable[[], ModuleView]:
        index = self.index
        buffers = _values(index.buffer_tables)
        retyped = list(map(type, buffers)) != index.buffer_types
        if retyped or (record.thorough and not index.is_current()):
            index = self.index = _ModuleIndex(self._entry, self._is_sharded)
            buffers = _values(index.buffer_tables)
        record.checks.append(index.is_current)
        small = [buffers[position] for position in index.copied.values()]
        copies = self._copy(small)
        others = {key: buffers[position] for key, position in index.watched.items()}
        record.probed += index.plain
        if self._is_sharded:
            record.probed += map(local_data, chain(index.shards, others.values()))
            record.guarded += index.shards
        else:
            record.probed += others.values()
        others |= {key: record.keep(owner.get_extra_state()) for key, owner in index.extra.items()}
        modes = self._entry.modes.current(index.view.owners)
        if reversal := record.reversal:
            reversal.loose |= {name: buffers[at] for name, at in index.uncopied.items()}
            reversal.loose |= index.renormed
            reversal.changing.update(index.renormed)
            reversal.always.append(put_back.modes(index.modules))
            reversal.steps += [
                put_back.trainability(index.parameters),
                put_back.tables(index.buffer_tables),
                put_back.contents(small, copies),
                *map(put_back.plain_attributes, index.caching),
                *(put_back.extra_state(owner, others[key]) for key, owner in index.extra.items()),
            ]
        return lambda: index.view._replace(
            items=index.view.items | others | dict(zip(index.copied, copies(), strict=True)),
            modes=modes,
        )

    def _copy(self, buffers: list[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        if not self._raw.covers(buffers):
            if not all(map(RawCopier.accepts, buffers)):
                clones = internals.clone_all(buffers)
                return lambda: clones
            self._raw = RawCopier(buffers)
        return partial(self._raw.tensors, self._raw.copy())


class _OptimizerIndex:
    """An optimizer's parameters, and those of them that no module watches."""

    def __init__(self, entry: OptimizerEntry, indexes: list[_ModuleIndex]) -> None:
        self._entry, self.indexes = entry, indexes
        self.parameters = entry.parameters()
        self.sizes = list(map(len, self.parameters))
        owned = {identity for index in indexes for identity in index.view.parameters}
        self.unowned = [p for p in chain(*self.parameters) if id(p) not in owned]

    def is_current(self) -> bool:
        return _identical(list(chain(*self._entry.parameters())), list(chain(*self.parameters)))


class OptimizerRecorder:
    """Copies an optimizer's options, and watches its state."""

    def __init__(self, entry: OptimizerEntry, modules: list[ModuleRecorder], cuda: bool) -> None:
        self._entry, self._modules, self._cuda = entry, modules, cuda
        self._members = _OptimizerIndex(entry, [module.index for module in modules])
        self._state_count = 0
        self._sampled: list[Any] = []

    def add_to(self, record: BoundaryRecord) -> Callable[[], OptimizerView]:
        groups, members = self._entry.obj.param_groups, self._members
        indexes = [module.index for module in self._modules]
        if (
            indexes != members.indexes
            or [len(group["params"]) for group in groups] != members.sizes
            or (record.thorough and not members.is_current())
        ):
            members = self._members = _OptimizerIndex(self._entry, indexes)
        record.checks.append(members.is_current)
        record.probed += map(local_data, members.unowned)
        record.guarded += filter(is_dtensor, members.unowned)
        options = [record.keep(group_options(group)) for group in groups]
        if record.reversal:
            record.reversal.steps.append(put_back.groups(self._entry, members.parameters, options))
        if self._entry.is_stock:
            record.checks.append(lambda: self._entry.is_stock)
        elif not self._entry.is_live(view := self._entry.view()):
            return self._record_view(view, record)
        state = self._copy_state(record) if self._cuda else self._sample_state(record)
        return lambda: OptimizerView(members.parameters, options, state(), {})

    def _record_view(
        self, view: OptimizerView, record: BoundaryRecord
    ) -> Callable[[], OptimizerView]:
        """Records all of it, for a wrapper or an optimizer that customises what is saved."""
        state = [(key, record.keep(value)) for key, value in view.state]
        kept = OptimizerView(
            view.parameters, record.keep(view.options), state, record.keep(view.extras)
        )
        if record.reversal:
            record.reversal.checks.append(lambda: put_back.is_same_view(kept, self._entry.view()))
        return lambda: kept

    def _sample_state(self, record: BoundaryRecord) -> Callable[[], list[tuple[Any, Any]]]:
        """On the CPU: watches a sample of the state, and copies nothing.

        Until the optimizer's hook fires, its live state is that of the boundary. A script that
        edits the state by hand tends to edit all of it, which a sample shows.
        """
        optimizer = self._entry.obj
        if (count := len(optimizer.state)) != self._state_count:
            keys = list(optimizer.state)
            self._state_count = count
            self._sampled = keys[: -1 : 1 + count // _SAMPLED_STATES] + keys[-1:]
        sampled = self._sampled

        def sample() -> list[Any]:
            states = map(optimizer.state.get, sampled)
            return _values(s if isinstance(s, dict) else {None: s} for s in states)

        before = sample()
        record.guarded += [value for value in before if isinstance(value, torch.Tensor)]
        record.checks.append(lambda: len(optimizer.state) == count and _identical(sample(), before))

        def live_state() -> list[tuple[Any, Any]]:
            # A rescue has time to spare, so from here on all of it is watched.
            later = BoundaryRecord()
            state = [(key, later.keep(value)) for key, value in list(optimizer.state.items())]
            seen = internals.versions(later.probed)
            record.checks.append(lambda: internals.versions(later.probed) == seen)
            return state

        return live_state

    def _copy_state(self, record: BoundaryRecord) -> Callable[[], list[tuple[Any, Any]]]:
        """On CUDA: copies the tables and step counts, and watches the other tensors.

        The CPU runs ahead, so those move on before the device's tensors do.
        """
        keys, states = list(self._entry.obj.state), list(self._entry.obj.state.values())
        flat = {dict}.issuperset(map(type, states))
        if not flat or not set(map(type, _values(states))) - _IMMUTABLE <= {torch.Tensor}:
            kept = list(map(record.keep, states))
        else:
            tensors = [value for value in _values(states) if type(value) is torch.Tensor]
            counts = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim == 0]
            clones = dict(zip(map(id, counts), internals.clone_all(counts), strict=True))
            record.guarded += [tensor for tensor in tensors if id(tensor) not in clones]
            kept = [{key: clones.get(id(v), v) for key, v in state.items()} for state in states]
        return lambda: list(zip(keys, kept, strict=True))


def record_object(entry: ObjectEntry, record: BoundaryRecord) -> Callable[[], Any]:
    """Records an entry that is neither a module nor an optimizer."""
    if (scaler := internals.clone_cuda_scaler(entry.obj)) is not None:
        return lambda: scaler.state_dict()
    try:
        value = record.keep(entry.state_dict())
    except Unrecordable as error:
        raise Unrecordable(f"in {entry.name}, {error}") from None
    return lambda: value
