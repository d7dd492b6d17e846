"""An epoch's preamble: what its body does before its steps, and again after a restart.

The second time it has to find what it found the first time, or the variables that it sets, such as
a shuffled order, would come out differently.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn
from xxhash import xxh3_64_intdigest

from trainer_hooks.internals import PLAIN_TENSORS, local_data
from trainer_hooks.state.encoding.rng import RandomState, set_generator
from trainer_hooks.state.encoding.values import SMALL_BYTES, Encoder, decode
from trainer_hooks.state.entries.dicts import DictEntry
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.entries.optimizers import group_options
from trainer_hooks.state.entries.schedulers import SchedulerEntry
from trainer_hooks.state.interface import EpochPreamble, StateError
from trainer_hooks.state.tensors.compare import checksum

_SAMPLED = 4096  # elements of a tensor
_MAX_ITEMS = 256
_CLOCK_S = 60


def plain_values(inventory: Inventory) -> dict[tuple[str, str], bytes]:
    """Returns the small values that can be set back with no side effect, encoded.

    They are by entry and key. Other objects are left out: loading a data loader's state would move
    its iterator.
    """
    found = {("", name): node for name, node in RandomState.current().encode().items()}
    for entry, key, value in _settable(inventory):
        encoder = Encoder()
        with suppress(StateError):
            node = encoder.encode(value, key)
            if not encoder.leaves:
                found[entry, key] = node
    packed = {place: msgspec.msgpack.encode(node) for place, node in found.items()}
    return {place: data for place, data in packed.items() if len(data) <= SMALL_BYTES}


def _settable(inventory: Inventory) -> Iterator[tuple[str, str, Any]]:
    for entry in inventory.objects:
        if isinstance(entry, DictEntry):
            items = islice(entry.obj.items(), _MAX_ITEMS)
            yield from ((entry.name, k, v) for k, v in items if type(k) is str and k.isascii())
        elif isinstance(entry, SchedulerEntry):
            yield entry.name, "", entry.state_dict()
    for optimizer in inventory.optimizers:
        for index, group in enumerate(optimizer.obj.param_groups):
            yield optimizer.name, str(index), group_options(group)


def rewind(inventory: Inventory, preamble: EpochPreamble) -> None:
    """Sets the values that the preamble changed back to what they were before it."""
    entries = {entry.name: entry for entry in inventory.entries}
    for name, key, data in preamble.changed:
        node, entry = msgspec.msgpack.decode(data), entries.get(name)
        if entry is None:
            set_generator(key, node)
        elif isinstance(entry, DictEntry):
            entry.obj[key] = decode(node)
        elif isinstance(entry, SchedulerEntry):
            entry.load_state_dict(decode(node))
        else:
            entry.obj.param_groups[int(key)].update(decode(node))


def variable_digests(inventory: Inventory, variables: Mapping[str, Any]) -> dict[str, int]:
    """Returns a digest of a sample of the numbers in each variable.

    What belongs to the state is left out, since it is restored.
    """
    tensors = (t for entry in inventory.modules for t in entry.obj.parameters())
    own = {id(thing) for thing in (*(entry.obj for entry in inventory.entries), *tensors)}
    held = (v for e in inventory.objects if isinstance(e, DictEntry) for v in e.obj.values())
    own |= {id(value) for value in held if not isinstance(value, int | float)}
    samples = {name: list(_sample(value, own, 2)) for name, value in variables.items()}
    return {name: xxh3_64_intdigest(repr(some).encode()) for name, some in samples.items() if some}


def _sample(value: Any, own: set[int], depth: int) -> Iterator[object]:
    if id(value) in own:
        return
    if isinstance(value, torch.Tensor):
        data = local_data(value)
        if type(data) in PLAIN_TENSORS and data.layout is torch.strided and data.numel():
            yield int(checksum(data.detach().reshape(-1)[:: 1 + data.numel() // _SAMPLED]))
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield xxh3_64_intdigest(value.flat[:: 1 + value.size // _SAMPLED].tobytes())
    elif isinstance(value, int):
        yield hex(value)
    elif isinstance(value, float):
        # A reading of the clock is meant to differ.
        if not any(0 <= clock() - value < _CLOCK_S for clock in (time.time, time.perf_counter)):
            yield value
    elif depth and isinstance(value, nn.Module | dict | list | tuple):
        items = value.parameters() if isinstance(value, nn.Module) else value
        for item in islice(items.values() if isinstance(items, dict) else items, _MAX_ITEMS):
            yield from _sample(item, own, depth - 1)
