"""The entries of a script's state, and everything in them at one moment."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from torch import nn
from torch.optim import Optimizer

from trainer_hooks.state.entry import Entry, ObjectEntry, Tree
from trainer_hooks.state.interface import PerRank, StateError
from trainer_hooks.state.modules import ModuleEntry, ModuleView
from trainer_hooks.state.optimizers import OptimizerEntry, OptimizerView, Owner
from trainer_hooks.state.rng import RandomState
from trainer_hooks.state.values import Leaf

FORMAT_VERSION = 1


class Moment(NamedTuple):
    """A view of each entry, in the order of the inventory."""

    modules: Sequence[ModuleView]
    optimizers: Sequence[OptimizerView]
    objects: Sequence[Any]
    random: RandomState


class Encoded(NamedTuple):
    common_leaves: list[Leaf]
    own_leaves: list[Leaf]  # of PerRank entries
    common_structure: bytes
    own_structure: bytes
    per_rank: bool


class Inventory:
    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise StateError(
                f'the state must be a dict such as {{"model": model}}, not {type(state).__name__}'
            )
        self.entries = [_entry(name, value) for name, value in state.items()]
        self.entries.sort(key=lambda entry: entry.name)
        self.modules = [e for e in self.entries if isinstance(e, ModuleEntry)]
        self.optimizers = [e for e in self.entries if isinstance(e, OptimizerEntry)]
        self.objects = [e for e in self.entries if isinstance(e, ObjectEntry)]

    def now(self) -> Moment:
        return Moment(
            [entry.view() for entry in self.modules],
            [entry.view() for entry in self.optimizers],
            [entry.state_dict() for entry in self.objects],
            RandomState.current(),
        )

    def owners(self, views: Sequence[ModuleView]) -> dict[int, Owner]:
        """The module entry that names each parameter, by id."""
        owners: dict[int, Owner] = {}
        for entry, view in zip(self.modules, views, strict=True):
            for identity, key in view.parameters.items():
                if identity not in owners:
                    owners[identity] = Owner(entry, key)
        return owners

    def encode(self, moment: Moment) -> Encoded:
        owners = self.owners(moment.modules)
        trained = {id(p) for view in moment.optimizers for group in view.parameters for p in group}
        trees: dict[Entry, Tree] = {}
        for module, module_view in zip(self.modules, moment.modules, strict=True):
            trees[module] = module.tree(module_view, trained)
        for optimizer, optimizer_view in zip(self.optimizers, moment.optimizers, strict=True):
            trees[optimizer] = optimizer.tree(optimizer_view, owners)
        for other, value in zip(self.objects, moment.objects, strict=True):
            trees[other] = other.tree(value)
        common = {entry.name: tree for entry, tree in trees.items() if not entry.per_rank}
        own = {entry.name: tree for entry, tree in trees.items() if entry.per_rank}
        return Encoded(
            [leaf for tree in common.values() for leaf in tree.leaves.values()],
            [leaf for tree in own.values() for leaf in tree.leaves.values()],
            _structure(common, kinds={entry.name: entry.kind for entry in self.entries}),
            _structure(own, random=moment.random.encode()),
            per_rank=bool(own),
        )


def _structure(trees: Mapping[str, Tree], **more: Any) -> bytes:
    entries = {name: tree.node for name, tree in trees.items()}
    return msgspec.msgpack.encode({"version": FORMAT_VERSION, "entries": entries, **more})


def _entry(name: Any, value: Any) -> Entry:
    if not isinstance(name, str) or name.partition(".")[0] in ("", "ftd", "__metadata__"):
        raise StateError(
            f'{name!r} cannot name an entry of the state; use a string other than "ftd"'
        )
    per_rank = isinstance(value, PerRank)
    obj = value.obj if per_rank else value
    if isinstance(obj, type) or not all(
        callable(getattr(obj, method, None)) for method in ("state_dict", "load_state_dict")
    ):
        raise StateError(
            f"{name}: a {type(obj).__name__} cannot be restored; an entry of the state is an "
            "object with state_dict() and load_state_dict()"
        )
    if isinstance(obj, nn.Module):
        return ModuleEntry(name, obj, per_rank)
    if type(obj).__name__ == "ZeroRedundancyOptimizer":
        raise StateError(
            f"{name}: saving a ZeroRedundancyOptimizer takes a collective; use fully_shard (FSDP2)"
        )
    if isinstance(obj, Optimizer):
        return OptimizerEntry(name, obj, per_rank)
    return ObjectEntry(name, obj, per_rank)
