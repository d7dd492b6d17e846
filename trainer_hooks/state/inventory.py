"""The entries of a script's state, and everything in them at one moment."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from torch import nn
from torch.optim import Optimizer

from trainer_hooks.internals import is_dtensor
from trainer_hooks.state.dicts import DictEntry
from trainer_hooks.state.entry import Entry, Load, ObjectEntry, Targets, Tree
from trainer_hooks.state.interface import Opening, PerRank, Position, StateError
from trainer_hooks.state.modules import ModuleEntry, ModuleView
from trainer_hooks.state.optimizers import OptimizerEntry, OptimizerView, Owner, wrapped_optimizer
from trainer_hooks.state.origin import Origin
from trainer_hooks.state.refusals import refuse_unsupported
from trainer_hooks.state.rng import RandomState
from trainer_hooks.state.values import Leaf, Node

FORMAT_VERSION = 2
SHARED_STRUCTURE = msgspec.msgpack.encode({"version": FORMAT_VERSION})


class Moment(NamedTuple):
    """A view of each entry, in the order of the inventory."""

    modules: Sequence[ModuleView]
    optimizers: Sequence[OptimizerView]
    objects: Sequence[Any]
    random: RandomState
    position: Position
    opening: Opening


class Encoded(NamedTuple):
    trees: dict[Entry, Tree]
    leaves: list[Leaf]  # of those trees, in order
    random: dict[str, Node]
    origin: Origin
    position: Position
    is_edited: bool
    structure: bytes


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
        # Optimizers come after the schedulers, some of which set lr as they load.
        self.in_load_order: list[Entry] = [*self.modules, *self.objects, *self.optimizers]
        self.position, self.opening = Position(), Opening()
        self.is_edited = False  # the script has changed its weights since its last step

    def now(self) -> Moment:
        return Moment(
            [entry.view() for entry in self.modules],
            [entry.view() for entry in self.optimizers],
            [entry.state_dict() for entry in self.objects],
            RandomState.current(),
            self.position,
            self.opening,
        )

    def trained_values(self) -> list[torch.Tensor]:
        """The tensors in plain dicts that get gradients."""
        values = (v for e in self.objects if isinstance(e, DictEntry) for v in e.obj.values())
        return [v for v in values if isinstance(v, torch.Tensor) and v.requires_grad and v.is_leaf]

    def owners(self, views: Sequence[ModuleView]) -> dict[int, Owner]:
        """The module entry that names each parameter, by id."""
        owners: dict[int, Owner] = {}
        for entry, view in zip(self.modules, views, strict=True):
            for identity, key in view.parameters.items():
                if identity not in owners:
                    owners[identity] = Owner(entry, key, view.items[key])
        return owners

    def trees(self, moment: Moment) -> dict[Entry, Tree]:
        owners = self.owners(moment.modules)
        trained = {id(p) for view in moment.optimizers for group in view.parameters for p in group}
        trees: dict[Entry, Tree] = {}
        for module, module_view in zip(self.modules, moment.modules, strict=True):
            trees[module] = module.tree(module_view, trained)
        for optimizer, optimizer_view in zip(self.optimizers, moment.optimizers, strict=True):
            trees[optimizer] = optimizer.tree(optimizer_view, owners)
        for other, value in zip(self.objects, moment.objects, strict=True):
            trees[other] = other.tree(value)
        return trees

    def encode(self, moment: Moment, origin: Origin) -> Encoded:
        trees, random = self.trees(moment), moment.random.encode()
        structure = {
            "version": FORMAT_VERSION,
            "entries": {entry.name: tree.node for entry, tree in trees.items()},
            "kinds": {entry.name: entry.kind for entry in self.entries},
            "random": random,
            "position": moment.position,
            "opening": moment.opening,
            "origin": origin,
        }
        leaves = [leaf for tree in trees.values() for leaf in tree.leaves.values()]
        packed = msgspec.msgpack.encode(structure)
        return Encoded(trees, leaves, random, origin, moment.position, self.is_edited, packed)


class Stager:
    """Looks at the script's tensors once, as they say where the saved ones go."""

    def __init__(self, inventory: Inventory) -> None:
        self._views = {entry: entry.view() for entry in inventory.modules}
        self._leaves = {entry: entry.current_leaves() for entry in inventory.objects}
        self.owners = inventory.owners(list(self._views.values()))
        present = [value for view in self._views.values() for value in view.items.values()]
        present += [leaf.tensor for leaves in self._leaves.values() for leaf in leaves.values()]
        self.dtensors = list(filter(is_dtensor, present))

    def stage(self, entry: Entry, node: Node, targets: Targets) -> Load:
        if isinstance(entry, ModuleEntry):
            return entry.stage(node, self._views[entry], targets)
        if isinstance(entry, OptimizerEntry):
            return entry.stage(node, self.owners, targets)
        assert isinstance(entry, ObjectEntry)
        return entry.stage(node, self._leaves.get(entry, {}), targets)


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
        if isinstance(obj, dict):
            return DictEntry(name, obj, per_rank)
        raise StateError(
            f"{name}: a {type(obj).__name__} cannot be restored; an entry of the state is a dict, "
            "or an object with state_dict() and load_state_dict()"
        )
    refuse_unsupported(name, obj)
    if isinstance(obj, nn.Module):
        return ModuleEntry(name, obj, per_rank)
    if isinstance(obj, Optimizer):
        return OptimizerEntry(name, obj, per_rank)
    entry = ObjectEntry(name, obj, per_rank)
    optimizer = wrapped_optimizer(entry)
    return entry if optimizer is None else OptimizerEntry(name, optimizer, per_rank, entry)
