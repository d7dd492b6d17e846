"""All the entries of a script's state, and how they are encoded together."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import torch
from torch import nn

from trainer_hooks.internals import is_dtensor
from trainer_hooks.state.encoding.rng import RandomState
from trainer_hooks.state.encoding.values import Leaf, Node
from trainer_hooks.state.entries.dicts import DictEntry
from trainer_hooks.state.entries.entry import Entry, Load, ObjectEntry, Targets, Tree
from trainer_hooks.state.entries.modules import ModuleEntry
from trainer_hooks.state.entries.optimizers import OptimizerEntry, Owner
from trainer_hooks.state.entries.origin import Origin
from trainer_hooks.state.entries.schedulers import SchedulerEntry, scheduler_entry
from trainer_hooks.state.entries.unsupported import refuse_unsupported
from trainer_hooks.state.entries.wrappers import optimizer_entry
from trainer_hooks.state.interface import EpochPreamble, LoopPosition, PerRank, StateError

FORMAT_VERSION = 2
SHARED_STRUCTURE = msgspec.msgpack.encode({"version": FORMAT_VERSION})


class StateView(NamedTuple):
    """The whole state at one boundary."""

    entries: dict[Entry, Any]  # what the `view` method of each gives
    random: RandomState
    position: LoopPosition
    preamble: EpochPreamble


class Encoded(NamedTuple):
    """The whole state, as a structure in MessagePack and the live tensors that it refers to."""

    trees: dict[Entry, Tree]
    leaves: list[Leaf]  # of those trees, in order
    random: dict[str, Node]
    origin: Origin
    position: LoopPosition
    is_edited: bool
    structure: bytes


class Inventory:
    """Sorts the `state` dict into entries by kind, and refuses what cannot be saved."""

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
        self.schedulers = [e for e in self.entries if isinstance(e, SchedulerEntry)]
        # Optimizers come after the schedulers, some of which set lr as they load.
        self.in_load_order: list[Entry] = [*self.modules, *self.objects, *self.optimizers]
        self.position, self.preamble = LoopPosition(), EpochPreamble()
        self.is_edited = False  # the script has changed its weights since its last step

    def now(self) -> StateView:
        views = {entry: entry.view() for entry in (*self.modules, *self.optimizers, *self.objects)}
        return StateView(views, RandomState.current(), self.position, self.preamble)

    def trained_values(self) -> list[torch.Tensor]:
        """The tensors in plain dicts that get gradients."""
        values = (v for e in self.objects if isinstance(e, DictEntry) for v in e.obj.values())
        return [v for v in values if isinstance(v, torch.Tensor) and v.requires_grad and v.is_leaf]

    def owners(self, views: Mapping[Entry, Any]) -> dict[int, Owner]:
        """Returns the first module entry that names each parameter, by id."""
        owners: dict[int, Owner] = {}
        for entry in self.modules:
            for identity, key in views[entry].parameters.items():
                if identity not in owners:
                    owners[identity] = Owner(entry, key, views[entry].items[key])
        return owners

    def trees(self, views: Mapping[Entry, Any]) -> dict[Entry, Tree]:
        owners = self.owners(views)
        trained = {id(p) for e in self.optimizers for group in views[e].parameters for p in group}
        trees: dict[Entry, Tree] = {e: e.tree(views[e], trained) for e in self.modules}
        trees |= {e: e.tree(views[e], owners) for e in self.optimizers}
        trees |= {e: e.tree(views[e]) for e in self.objects}
        return trees

    def encode(self, view: StateView, origin: Origin) -> Encoded:
        trees, random = self.trees(view.entries), view.random.encode()
        structure = {
            "version": FORMAT_VERSION,
            "entries": {entry.name: tree.node for entry, tree in trees.items()},
            "kinds": {entry.name: entry.kind for entry in self.entries},
            "real_kinds": {e.name: e.real_kind for e in self.entries if e.real_kind != e.kind},
            "random": random,
            "position": view.position,
            "opening": view.preamble,  # its name in the stored format
            "origin": origin,
        }
        leaves = [leaf for tree in trees.values() for leaf in tree.leaves.values()]
        packed = msgspec.msgpack.encode(structure)
        return Encoded(trees, leaves, random, origin, view.position, self.is_edited, packed)


class LoadPreparer:
    """Calls `prepare_load` on entries of any kind.

    It looks at the script's tensors once, as they say where the saved ones go.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._views: dict[Entry, Any] = {entry: entry.view() for entry in inventory.modules}
        self._leaves = {entry: entry.current_leaves() for entry in inventory.objects}
        self.owners = inventory.owners(self._views)
        present = [value for view in self._views.values() for value in view.items.values()]
        present += [leaf.tensor for leaves in self._leaves.values() for leaf in leaves.values()]
        self.dtensors = list(filter(is_dtensor, present))

    def former_keys(self) -> dict[str, str]:
        """Returns the canonical key for each that Fabric's modules give in another form."""
        return {
            prefix + raw: prefix + key
            for entry, view in self._views.items()
            if view.has_fabric
            for raw, key in zip(view.raw, view.items, strict=True)
            if raw != key
            for prefix in ("", f"{entry.name}.")
        }

    def prepare_load(self, entry: Entry, node: Node, targets: Targets) -> Load:
        if isinstance(entry, ModuleEntry):
            return entry.prepare_load(node, self._views[entry], targets)
        if isinstance(entry, OptimizerEntry):
            return entry.prepare_load(node, self.owners, targets)
        assert isinstance(entry, ObjectEntry)
        return entry.prepare_load(node, self._leaves.get(entry, {}), targets)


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
    entry = ObjectEntry(name, obj, per_rank)
    return scheduler_entry(entry) or optimizer_entry(entry)
