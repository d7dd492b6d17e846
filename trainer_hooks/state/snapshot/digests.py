"""Digests of what a rank holds, by which the coordinator compares it with the others."""

from collections.abc import Mapping, Sequence

import msgspec
import torch
from xxhash import xxh3_64

from ftd.protocol.consistency import IN_USE, Digest, Digests, KeyDigests, Section
from trainer_hooks.internals import is_dtensor, local_data, memory_at
from trainer_hooks.state.encoding.files import stored_data
from trainer_hooks.state.encoding.rng import generator_digests
from trainer_hooks.state.encoding.values import SMALL_BYTES, Encoder, Leaf, named_nodes, node_digest
from trainer_hooks.state.entries.inventory import Encoded, Inventory
from trainer_hooks.state.entries.modules import has_extra_state
from trainer_hooks.state.entries.optimizers import group_options
from trainer_hooks.state.snapshot.copier import Copy
from trainer_hooks.state.snapshot.plan import Plan
from trainer_hooks.state.snapshot.sections import small_kind
from trainer_hooks.state.tensors.compare import checksum, dense


class TensorDigests:
    """Takes a digest of each tensor's bytes, as much of it as it can after training has gone on.

    `later` has, by key, host tensors that will still hold the boundary's bytes then. All others are
    read now. `copies` must be done before `finish`.
    """

    def __init__(
        self, leaves: Sequence[Leaf], later: Mapping[str, torch.Tensor], *, use_device: bool
    ) -> None:
        self._values: dict[str, int] = {}
        self._later: dict[str, tuple[torch.Tensor, bool]] = {}
        sums: dict[str, torch.Tensor] = {}
        for leaf in leaves:
            key, tensor = leaf.key, stored_data(local_data(leaf.tensor))
            if not tensor.numel():
                self._values[key] = 0
            elif use_device and not tensor.is_cpu:
                sums[key] = checksum(tensor)
            elif key in later:
                self._later[key] = later[key], tensor.is_cpu
            else:
                self._values[key] = tensor_digest(tensor.cpu(), tensor.is_cpu)
        self._summed = list(sums)
        self._sums = torch.empty(len(sums), dtype=torch.int64, device="cpu")
        self.copies: list[Copy] = []
        if sums:
            device = next(iter(sums.values())).device
            self.copies = [Copy(self._sums, torch.stack([s.to(device) for s in sums.values()]))]

    def finish(self) -> dict[str, int]:
        later = {key: tensor_digest(*pair) for key, pair in self._later.items()}
        return self._values | later | dict(zip(self._summed, self._sums.tolist(), strict=True))


def tensor_digest(tensor: torch.Tensor, lives_on_host: bool) -> int:
    """A device's tensor gets the checksum that the device itself would give."""
    if not lives_on_host:
        return int(checksum(tensor))
    data, hasher = dense(tensor), xxh3_64()
    hasher.update(memory_at(data.data_ptr(), data.nbytes))  # releases the GIL in every version
    return hasher.intdigest()


def compared_leaves(plan: Plan, encoded: Encoded) -> list[Leaf]:
    return [encoded.leaves[index] for index in plan.compared if plan.place.world_size > 1]


def summarise(plan: Plan, encoded: Encoded, values: Mapping[str, int]) -> tuple[Digests, bytes]:
    """Returns a snapshot's digests by section, and those by key in MessagePack."""
    if plan.place.world_size == 1:
        return Digests(), b""
    assumed, kept = (_tables(sections, plan, values) for sections in (plan.assumed, plan.kept))
    assumed[Section("position", "position")] = {"position": node_digest(encoded.position)}
    generators = generator_digests(encoded.random)
    for name, digest in generators.items():
        kept[Section(f"random.{name}", "random")] = {name: digest}
    for name in encoded.origin.in_use(generators):
        kept[Section(f"random.{name}", "random", IN_USE)] = {}
    for entry, tree in encoded.trees.items():
        if not entry.per_rank:
            table = kept.setdefault(Section(entry.name, small_kind(entry)), {})
            for key, node in named_nodes(entry.name, tree.node):
                table[key] = table.get(key, 0) ^ node_digest(node)
    rank, tables = plan.place.rank, (assumed | kept).items()
    by_key = msgspec.msgpack.encode([KeyDigests(s, rank, keys) for s, keys in tables])
    return Digests(_summed(assumed, rank), _summed(kept, rank), encoded.is_edited), by_key


def small_digest(inventory: Inventory) -> int:
    """Returns a digest of the loop's position, objects, optimizers' options and extra state.

    Of a large or distributed tensor only the form counts. What is PerRank is left out.
    """
    values = {e.name: e.state_dict() for e in inventory.objects if not e.per_rank}
    for optimizer in (e for e in inventory.optimizers if not e.per_rank):
        values[optimizer.name] = list(map(group_options, optimizer.obj.param_groups))
    for module in (e for e in inventory.modules if not e.per_rank):
        values[module.name] = [
            m.get_extra_state() for m in module.obj.modules() if has_extra_state(m)
        ]
    encoder = Encoder()
    nodes = [encoder.encode(value, name) for name, value in values.items()]
    tensors = (leaf.tensor for leaf in encoder.leaves.values() if not is_dtensor(leaf.tensor))
    small = [tensor_digest(t.cpu(), True) for t in tensors if 0 < t.nbytes <= SMALL_BYTES]
    return node_digest([inventory.position, nodes, small])


def _tables(
    sections: Mapping[Section, Sequence[int]], plan: Plan, values: Mapping[str, int]
) -> dict[Section, dict[str, int]]:
    """Returns the digest of each tensor's data, dtype and shape, by section and key."""
    return {
        section: {
            plan.keys[i]: (values[plan.keys[i]] ^ plan.compared[i]) % (1 << 64) for i in indices
        }
        for section, indices in sections.items()
    }


def _summed(tables: Mapping[Section, dict[str, int]], rank: int) -> tuple[Digest, ...]:
    """Reduces each section's table to one digest."""
    return tuple(
        Digest(section, node_digest(sorted(keys.items())), (rank,))
        for section, keys in tables.items()
    )
