"""Readies entries of any kind to load saved values."""

from trainer_hooks.state.entry import Entry, Load, ObjectEntry, Targets
from trainer_hooks.state.inventory import Inventory
from trainer_hooks.state.modules import ModuleEntry
from trainer_hooks.state.optimizers import OptimizerEntry
from trainer_hooks.state.shards import is_dtensor
from trainer_hooks.state.values import Node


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
