"""Gradient accumulation: DDP all-reduces once a step rather than once a micro-batch.

Syncing more often gives the same gradient, so whatever is not recognised here is merely slower.
FSDP2 is left alone because unsynced gradients are unsharded, and static-graph DDP because it
fails if its first backward pass does not sync.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack
from typing import Any

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

# The values are weak too, since a module may be its own wrapper.
_wrappers_within: weakref.WeakKeyDictionary[Module, list[weakref.ref[DistributedDataParallel]]] = (
    weakref.WeakKeyDictionary()
)
_suspensions: dict[DistributedDataParallel, ExitStack] = {}


def accumulate(
    batches: Iterable[tuple[Any, float]], modules: Sequence[Module]
) -> Iterator[tuple[Any, float]]:
    """Yield `batches`, with DDP in `modules` syncing only on the last one.

    DDP broadcasts buffers in the forward pass that follows a synced one. So the sync flag follows
    nothing but a batch's number, on which all ranks agree: padding is treated like any batch.
    """
    if not isinstance(batches, Sized):
        batches = list(batches)
    last = len(batches) - 1
    wrappers = dict.fromkeys(wrapper for module in modules for wrapper in _wrappers(module))
    for wrapper in wrappers:
        # An abandoned loop's generator lives on for as long as something refers to it.
        if abandoned := _suspensions.get(wrapper):
            abandoned.close()
    with ExitStack() as suspension:
        for wrapper in wrappers:
            if last > 0 and not wrapper.static_graph:
                suspension.enter_context(wrapper.no_sync())
                _suspensions[wrapper] = suspension
                suspension.callback(_suspensions.pop, wrapper)
        for number, pair in enumerate(batches):
            if number == last:
                suspension.close()
            yield pair


def _wrappers(module: Module) -> list[DistributedDataParallel]:
    """Returns the DDP wrappers in `module`. They are cached, as the walk would cost every step."""
    references = _wrappers_within.get(module)
    if references is None:
        # A `torch.compile` wrapper holds the original as a child, like any container.
        references = _wrappers_within[module] = [
            weakref.ref(inner)
            for inner in module.modules()
            if isinstance(inner, DistributedDataParallel)
        ]
    return [wrapper for reference in references if (wrapper := reference()) is not None]
