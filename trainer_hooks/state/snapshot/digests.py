"""Digests of what a rank holds, by which the coordinator compares it with the others."""

from collections.abc import Callable, Mapping, Sequence

import msgspec
import torch
from xxhash import xxh3_64_intdigest

from ftd.protocol.consistency import IN_USE, Digest, Digests, KeyDigests, Section
from trainer_hooks.internals import local_data, memory_at
from trainer_hooks.state.encoding.files import stored_data
from trainer_hooks.state.encoding.rng import generator_digests
from trainer_hooks.state.encoding.values import named_nodes, node_digest
from trainer_hooks.state.entries.inventory import Encoded
from trainer_hooks.state.snapshot.plan import Plan, ShareLayout
from trainer_hooks.state.snapshot.sections import small_kind
from trainer_hooks.state.tensors.compare import checksum, dense


def start_digests(
    plan: Plan, encoded: Encoded, share: ShareLayout, memory: memoryview, *, use_device: bool
) -> Callable[[], tuple[Digests, bytes]]:
    """Starts the digests of a snapshot, and returns a function that finishes them.

    Tensors that the buffer will not hold are read now, before training changes them. Call the
    result once the copies are done. It returns the digests by section, and those by key in
    MessagePack.
    """
    if plan.place.world_size == 1:
        return lambda: (Digests(), b"")
    values: dict[int, int] = {}
    checksums: dict[int, torch.Tensor] = {}
    in_buffer: dict[int, slice] = {}
    for index in plan.compared:
        tensor = stored_data(local_data(encoded.leaves[index].tensor))
        if not tensor.numel():
            values[index] = 0
        elif not tensor.is_cpu:
            checksums[index] = checksum(tensor if use_device else tensor.cpu())
        elif index in share.spans:
            in_buffer[index] = share.spans[index]
        else:
            data = dense(tensor)
            values[index] = xxh3_64_intdigest(memory_at(data.data_ptr(), data.nbytes))
    device = next(iter(checksums.values())).device if checksums else None
    sums = [total.to(device) for total in checksums.values()]
    arriving = torch.stack(sums).to("cpu", non_blocking=True) if sums else torch.empty(0)

    def finish() -> tuple[Digests, bytes]:
        values.update(zip(checksums, arriving.tolist(), strict=True))
        values.update({index: xxh3_64_intdigest(memory[at]) for index, at in in_buffer.items()})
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

    return finish


def _tables(
    sections: Mapping[Section, Sequence[int]], plan: Plan, values: Mapping[int, int]
) -> dict[Section, dict[str, int]]:
    """Returns the digest of each tensor's data, dtype and shape, by section and key."""
    return {
        section: {plan.keys[i]: (values[i] ^ plan.compared[i]) % (1 << 64) for i in indices}
        for section, indices in sections.items()
    }


def _summed(tables: Mapping[Section, dict[str, int]], rank: int) -> tuple[Digest, ...]:
    """Reduces each section's table to one digest."""
    return tuple(
        Digest(section, node_digest(sorted(keys.items())), (rank,))
        for section, keys in tables.items()
    )
