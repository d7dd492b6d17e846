"""A call of a collective, the tensors that it reads and writes, and stand-ins for its results."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer_hooks.in_place import internals

POINT_TO_POINT = ("send", "recv", "recv_anysource")
_IN_PLACE = ("allreduce", "allreduce_coalesced", "broadcast", "reduce")
_PICKLED_NONE = pickle.dumps(None)


class Collective(NamedTuple):
    """What an observer or a player is shown."""

    name: str  # a key of `internals.groups.COLLECTIVE_METHODS`
    group: Any  # its Handle
    inputs: list[Tensor]
    outputs: list[Tensor]  # the same list as `inputs`, if it works in place


class Call(NamedTuple):
    """A collective as its caller gave it."""

    collective: Collective
    method: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def on(self, group: Any, replace: Callable[[Tensor], Tensor] | None = None) -> Any:
        """Makes the call on a real group, perhaps with other tensors."""
        arguments, options = self.arguments, self.options
        if replace:
            arguments = _replaced(arguments, replace)
            options = {name: _replaced(value, replace) for name, value in options.items()}
        return getattr(group, self.method)(*arguments, **options)


def describe(
    name: str, group: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Collective:
    """Finds a call's tensors. Every method takes its outputs first, and then any other inputs."""
    named = sorted(options, key=lambda option: not option.startswith("output"))
    values = [*arguments, *map(options.get, named)]
    first = _tensors(values[:1])
    if name in _IN_PLACE:
        return Collective(name, group, first, first)
    if name == "send":
        return Collective(name, group, first, [])
    return Collective(name, group, _tensors(values[1:]), first)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _replaced(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_replaced(each, replace) for each in value]
    return replace(value) if isinstance(value, Tensor) else value


def write_stand_ins(collective: Collective) -> None:
    """Gives the outputs what they would get if every rank had this one's inputs, or else zeros.

    What works in place keeps its values, since those may be a module's buffers or weights.
    """
    name, group, inputs, outputs = collective
    with internals.groups.untracked():
        if internals.callers.receives_objects():
            for output in outputs:  # their sizes, and then their bytes
                is_size = output.dtype != torch.uint8
                values = [len(_PICKLED_NONE)] if is_size else list(_PICKLED_NONE)
                _fill(output, torch.tensor(values, dtype=output.dtype), 0)
        elif outputs is not inputs:
            rank = max(group.rank(), 0)
            if name in ("scatter", "reduce_scatter"):
                inputs = inputs[rank : rank + 1]
            for index, output in enumerate(outputs):
                _fill(output, inputs[index % len(inputs)] if inputs else None, rank)


def _fill(output: Tensor, source: Tensor | None, rank: int) -> None:
    wanted, given = output.numel(), 0 if source is None else source.numel()
    if source is not None and given and wanted % given == 0:
        output.copy_(source.reshape(-1).repeat(wanted // given).view(output.shape))
    elif source is not None and given >= wanted * (rank + 1):
        part = source.reshape(-1)[wanted * rank : wanted * (rank + 1)]
        output.copy_(part.clone().view(output.shape))
    else:
        output.zero_()


def write_nans(collective: Collective) -> None:
    """Makes the floating outputs show that they are no results."""
    with internals.groups.untracked():
        for output in collective.outputs:
            if output.is_floating_point() or output.is_complex():
                (output.coalesce().values() if output.is_sparse else output).fill_(torch.nan)
