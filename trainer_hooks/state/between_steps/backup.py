"""A backup of the small state, to find or undo what a script changes outside its steps."""

from collections.abc import Iterator

import msgspec
import torch

from trainer_hooks.internals import local_data, version
from trainer_hooks.state.encoding.rng import RandomState, set_generator
from trainer_hooks.state.encoding.values import SMALL_BYTES, Leaf, differing_nodes, named_nodes
from trainer_hooks.state.entries.entry import Entry, ObjectEntry, Targets, Tree
from trainer_hooks.state.entries.inventory import Inventory, LoadPreparer
from trainer_hooks.state.entries.modules import ModuleEntry
from trainer_hooks.state.entries.optimizers import OptimizerEntry
from trainer_hooks.state.interface import StateError
from trainer_hooks.state.tensors.compare import same_bits, tensor_meta

_BUDGET_BYTES = 16 << 20


class StateBackup:
    """Copies the state's small values and tensors, and notes the versions of the large ones."""

    def __init__(self, inventory: Inventory, only: Entry | None = None) -> None:
        self._inventory, self._only = inventory, only
        self._trees, self._random = self._current_trees(), RandomState.current().encode()
        self._tensors: dict[str, torch.Tensor] = {}
        self._versions: dict[str, int] = {}  # of those that are not copies
        budget = _BUDGET_BYTES
        for entry in (*inventory.objects, *inventory.modules, *inventory.optimizers):
            for key, leaf in self._trees[entry].leaves.items() if entry in self._trees else ():
                self._tensors[key] = data = local_data(leaf.tensor)
                if data.nbytes <= min(SMALL_BYTES, budget):
                    budget -= data.nbytes
                    self._tensors[key] = data.detach().clone()
                else:
                    self._versions[key] = version(leaf.tensor)

    def _current_trees(self) -> dict[Entry, Tree]:
        inventory, only = self._inventory, self._only
        if only is None:
            return inventory.trees(inventory.now().entries)
        if isinstance(only, ObjectEntry):
            return {only: only.tree(only.view())}
        views = {entry: entry.view() for entry in (*inventory.modules, only)}
        if isinstance(only, OptimizerEntry):
            return {only: only.tree(views[only], inventory.owners(views))}
        assert isinstance(only, ModuleEntry)
        return {only: only.tree(views[only], ())}

    def changes(self) -> dict[Entry | None, list[str]]:
        """The keys that differ now, by entry. The generators are under None."""
        trees, random = self._current_trees(), RandomState.current().encode()
        found: dict[Entry | None, list[str]] = {
            entry: list(self._changed_keys(entry, trees[entry]))
            for entry in self._inventory.entries
            if entry in trees
        }
        found[None] = [f"random.{name}" for name in random if random[name] != self._random[name]]
        return {entry: keys for entry, keys in found.items() if keys}

    def _changed_keys(self, entry: Entry, tree: Tree) -> Iterator[str]:
        yield from (key for key, leaf in tree.leaves.items() if self._has_changed(leaf))
        if isinstance(entry, ModuleEntry):
            return
        pair = (self._trees[entry].node, tree.node)
        if isinstance(entry, OptimizerEntry):
            nodes = [{f"{entry.name}.param_groups": (n["groups"], n["options"])} for n in pair]
        else:
            nodes = [dict(named_nodes(entry.name, node)) for node in pair]
        yield from differing_nodes(*nodes)

    def _has_changed(self, leaf: Leaf) -> bool:
        then, now = self._tensors.get(leaf.key), local_data(leaf.tensor).detach()
        if then is None or tensor_meta(then) != tensor_meta(now):
            return True
        if leaf.key in self._versions and then.data_ptr() == now.data_ptr():
            return version(leaf.tensor) != self._versions[leaf.key]
        return not same_bits(then, now)

    def roll_back(self) -> list[str]:
        """Undoes the changes. Returns the keys where it cannot, as they are large or reshaped."""
        changes, preparer = self.changes(), LoadPreparer(self._inventory)
        copies: list[tuple[torch.Tensor, torch.Tensor]] = []

        def request(key: str, tensor: torch.Tensor) -> None:
            if (target := local_data(tensor).detach()).data_ptr() != self._tensors[key].data_ptr():
                copies.append((target, self._tensors[key]))

        targets = Targets(request, saved_sharded=True, dtensors=preparer.dtensors, same_form=False)
        lost = []
        for entry in filter(changes.__contains__, self._inventory.in_load_order):
            node = msgspec.msgpack.decode(msgspec.msgpack.encode(self._trees[entry].node))
            copies = []
            lost += [key for key in changes[entry] if self._is_overwritten(entry, key)]
            try:
                load = preparer.prepare_load(entry, node, targets)
            except StateError:
                lost += changes[entry]
                continue
            for target, source in copies:
                target.copy_(source.detach())
            load()
        for name, node in self._random.items():
            set_generator(name, node)
        return list(dict.fromkeys(lost))

    def _is_overwritten(self, entry: Entry, key: str) -> bool:
        leaf = self._trees[entry].leaves.get(key)
        return leaf is not None and self._versions.get(key) not in (None, version(leaf.tensor))
