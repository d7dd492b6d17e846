"""Puts each part of the state back as it was at a boundary.

Most functions here are called at the boundary, where they only take references, and return the
function that undoes a step.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from trainer_hooks.internals import local_data
from trainer_hooks.state.encoding.values import SMALL_BYTES, Encoder, node_digest
from trainer_hooks.state.entries.optimizers import OptimizerEntry, OptimizerView
from trainer_hooks.state.tensors.changes import addresses
from trainer_hooks.state.tensors.compare import same_bits, tensor_meta

PutBack = Callable[[], None]

_IS_TRAINING, _REQUIRES_GRAD = attrgetter("training"), attrgetter("requires_grad")


class Reversal:
    """Collects what undoes the step that follows a boundary."""

    def __init__(self, is_sharded: bool) -> None:
        self.is_sharded = is_sharded
        self.always: list[PutBack] = []  # these matter even if a restore follows
        self.steps: list[PutBack] = []
        self.checks: list[Callable[[], bool]] = []  # each must hold after those
        # By name: tensors that the boundary did not copy, and that a step may change before its
        # optimizer begins.
        self.loose: dict[str, torch.Tensor] = {}
        self.changing: set[str] = set()  # those of them that it is sure to
        self.begin("")

    def begin(self, entry: str) -> None:
        """Says whose tensors `watch` is given from now on."""
        self._entry, self._watched = entry, 0

    def watch(self, tensor: torch.Tensor) -> None:
        self._watched += 1
        self.loose[f"tensor {self._watched} of {self._entry}"] = tensor


def modes(modules: list[nn.Module]) -> PutBack:
    flags = list(map(_IS_TRAINING, modules))

    def put_back() -> None:
        for module, flag in zip(modules, flags, strict=True):
            if module.training != flag:
                module.training = flag

    return put_back


def trainability(parameters: list[torch.Tensor]) -> PutBack:
    flags = list(map(_REQUIRES_GRAD, parameters))

    def put_back() -> None:
        for parameter, flag in zip(parameters, flags, strict=True):
            if parameter.requires_grad != flag:
                parameter.requires_grad_(flag)

    return put_back


def tables(held: Sequence[dict[str, Any]]) -> PutBack:
    """For dicts whose values a step may replace."""
    copies = list(map(dict, held))

    def put_back() -> None:
        for table, copy in zip(held, copies, strict=True):
            table.clear()
            table.update(copy)

    return put_back


def contents(tensors: list[torch.Tensor], copies: Callable[[], list[torch.Tensor]]) -> PutBack:
    places = addresses(tensors)

    def put_back() -> None:
        for tensor, copy, address in zip(tensors, copies(), places, strict=True):
            if tensor.data_ptr() != address or tensor_meta(tensor) != tensor_meta(copy):
                tensor.data = copy.clone()  # the memory that it has now may be another's
            elif not same_bits(tensor, copy):
                tensor.detach().copy_(copy)

    return put_back


def plain_attributes(module: nn.Module) -> PutBack:
    """For a module with buffers that are not saved: a cache has to match its recorded length."""
    before = vars(module).copy()

    def put_back() -> None:
        for name, value in before.items():
            is_plain = value is None or isinstance(value, int | float | torch.Tensor)
            if is_plain and name in vars(module):
                vars(module)[name] = value

    return put_back


def extra_state(module: nn.Module, value: Any) -> PutBack:
    return lambda: (
        None if is_same(value, module.get_extra_state()) else module.set_extra_state(value)
    )


def groups(
    entry: OptimizerEntry, parameters: list[list[torch.Tensor]], options: list[dict[str, Any]]
) -> PutBack:
    """`options` are copies, by group."""
    held = [list(member.param_groups) for member in entry.members]
    shallow = [(group, dict(group)) for some in held for group in some]

    def put_back() -> None:
        for member, some in zip(entry.members, held, strict=True):
            member.param_groups[:] = some
        for (group, before), members, copies in zip(shallow, parameters, options, strict=True):
            group.clear()
            group.update(before)
            group["params"][:] = members
            for key, copy in copies.items():
                if not isinstance(copy, torch.Tensor):
                    group[key] = copy
                elif not is_same(copy, before[key]):  # a compiled step holds on to a tensor lr
                    before[key].detach().copy_(copy)

    return put_back


def is_same_view(first: OptimizerView, second: OptimizerView) -> bool:
    def values(view: OptimizerView) -> list[Any]:
        return [view.options, [value for _, value in view.state], view.extras]

    return is_same(values(first), values(second))


def is_same(first: Any, second: Any) -> bool:
    """Whether two values are equal bit for bit. Large tensors have to be the very same memory."""
    encoders = Encoder(), Encoder()
    nodes = [e.encode(value, "") for e, value in zip(encoders, (first, second), strict=True)]
    if node_digest(nodes[0]) != node_digest(nodes[1]):
        return False
    ours, theirs = ([local_data(leaf.tensor) for leaf in e.leaves.values()] for e in encoders)
    return all(
        one.data_ptr() == other.data_ptr() or (one.nbytes <= SMALL_BYTES and same_bits(one, other))
        for one, other in zip(ours, theirs, strict=True)
    )
