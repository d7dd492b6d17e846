"""Finds the optimizers behind an entry that wraps one as `.optimizer`, or several as `.optimizers`.

The attribute alone proves nothing, since a scheduler or a whole trainer has it too. So the entry's
`state_dict()` has the last word, and nothing in it is ever dropped.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer

from trainer_hooks.state.entries.dummy_step import dummy_step_undone
from trainer_hooks.state.entries.entry import Entry, ObjectEntry, attribute
from trainer_hooks.state.entries.joined import JoinedOptimizers
from trainer_hooks.state.entries.optimizers import (
    OptimizerEntry,
    group_sizes,
    is_stock,
    parameters_of,
)
from trainer_hooks.state.entries.unsupported import refuse_unsupported
from trainer_hooks.state.interface import StateError

_MAX_LAYERS = 8
_MAX_DEPTH = 16


def optimizer_entry(entry: ObjectEntry) -> Entry:
    """Returns an `OptimizerEntry` if the object is an optimizer or stands for some, or `entry`."""
    name, obj, per_rank = entry.name, entry.obj, entry.per_rank
    is_optimizer, members = isinstance(obj, Optimizer), _members(entry)
    if is_optimizer and (not members or (not is_stock(obj) and _describes(entry, obj))):
        real = _innermost(obj)
        return OptimizerEntry(name, real, per_rank, None if real is obj else entry, outer=obj)
    if not is_optimizer and (held := _held(entry)) and _describes(entry, held):
        return OptimizerEntry(name, _innermost(held), per_rank, entry, outer=held, former=entry)
    if not members or not _saves_only(entry, members):
        return entry
    former = OptimizerEntry(name, obj, per_rank) if is_optimizer else entry
    joined = members[0] if len(members) == 1 else JoinedOptimizers(members)
    return OptimizerEntry(name, joined, per_rank, former=former, container=obj)


def _held(entry: ObjectEntry) -> Optimizer | None:
    """Follows `.optimizer` to an optimizer. An object that has just one may call it anything."""
    if not entry.is_scripted:
        return None
    held = [v for v in getattr(entry.obj, "__dict__", {}).values() if isinstance(v, Optimizer)]
    if len(held) == 1:
        return held[0]
    layer = entry.obj
    for _ in range(_MAX_LAYERS):
        if isinstance(layer := attribute(layer, "optimizer"), Optimizer):
            refuse_unsupported(f"{entry.name}.optimizer", layer)
            return layer
    return None


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Looks through subclasses of `Optimizer` whose state and groups are their `.optimizer`'s."""
    for _ in range(_MAX_LAYERS):
        inner = attribute(optimizer, "optimizer")
        if is_stock(optimizer) or not isinstance(inner, Optimizer):
            break
        if any(
            attribute(optimizer, n) is not attribute(inner, n) for n in ("state", "param_groups")
        ):
            break
        optimizer = inner
    return optimizer


def _describes(entry: ObjectEntry, optimizer: Optimizer) -> bool:
    """Whether the entry's `state_dict()` has the form that torch gives that optimizer's."""
    with suppress(StateError, LookupError, TypeError, AttributeError):
        saved = entry.state_dict()
        is_same = group_sizes(saved["param_groups"]) == group_sizes(optimizer.param_groups)
        return is_same and isinstance(saved["state"], dict)
    return False


def _members(entry: ObjectEntry) -> list[Optimizer]:
    """Returns `.optimizers`, if the object is used as an optimizer is."""
    held = attribute(entry.obj, "optimizers")
    held = list(held.values()) if isinstance(held, dict) else held
    if not (
        isinstance(held, list | tuple)
        and all(isinstance(member, Optimizer) for member in held)
        and all(callable(attribute(entry.obj, method)) for method in ("step", "zero_grad"))
    ):
        return []
    for index, member in enumerate(held):
        refuse_unsupported(f"{entry.name}.optimizers.{index}", member)
    return list(held)


def _saves_only(entry: ObjectEntry, members: Sequence[Optimizer]) -> bool:
    """Whether its members can be saved in a container's place, with nothing lost or moved."""
    parameters = [id(parameter) for member in members for parameter in parameters_of(member)]
    if len(set(parameters)) < len(parameters) or any(map(_is_offloaded, members)):
        return False
    # A container may step its members to give them state, which lasts only as long as this block.
    with suppress(Exception), dummy_step_undone():  # the first snapshot reports an error
        saved, theirs = entry.obj.state_dict(), [member.state_dict() for member in members]
        return set(_values(saved)) <= set(_values(theirs))
    return False


def _is_offloaded(optimizer: Optimizer) -> bool:
    def devices(value: Any) -> set[torch.device]:
        if isinstance(value, dict):
            return set().union(*map(devices, value.values()))
        return {value.device} if isinstance(value, torch.Tensor) and value.ndim else set()

    tables = [(k, v) for k, v in optimizer.state.items() if isinstance(k, torch.Tensor)]
    return any(devices(table) - {parameter.device} for parameter, table in tables)


def _values(value: Any, name: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, object]]:
    """Yields each value with the last word of its key, however keys are nested or flattened."""
    lists_parameters = name in ("params", "param_names") and isinstance(value, list)
    if lists_parameters and all(isinstance(item, int | str) for item in value):
        return
    if isinstance(value, dict) and value and depth:
        for key, item in value.items():
            yield from _values(item, str(key).rpartition(".")[2], depth - 1)
    elif isinstance(value, list | tuple) and value and depth:
        for item in value:
            yield from _values(item, name, depth - 1)
    else:
        yield name, id(value) if isinstance(value, torch.Tensor) else repr(value)
