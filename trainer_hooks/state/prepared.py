"""Warns of what Accelerate or Fabric has prepared for the script, and a restart would get wrong."""

import sys
from typing import Any

import torch

from trainer_hooks.data_source import is_data_source
from trainer_hooks.internals import fabric_loader_types, fabric_scaler
from trainer_hooks.state.entries.entry import attribute
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.entries.unsaved import has_key
from trainer_hooks.state.interface import Notify, StateError
from trainer_hooks.state.snapshot.replicas import instances


def check_prepared(inventory: Inventory, notify: Notify) -> None:
    """Call it once, after a step. It may search the heap."""
    _check_loaders(inventory, notify)
    for entry in inventory.optimizers:
        wrapper = entry.wrapper and entry.wrapper.obj
        scaler = attribute(wrapper, "scaler") or fabric_scaler(wrapper)
        is_used = isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled()
        if is_used and not _saves_a_scaler(inventory):
            notify(
                "inexact",
                f"{entry.name} steps through a GradScaler that is not in the state, so a restart "
                "resets the loss scale; add accelerator.scaler or fabric.strategy.precision.scaler",
            )


def _check_loaders(inventory: Inventory, notify: Notify) -> None:
    accelerated = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderAdapter", None)
    kinds: Any = tuple(filter(None, (accelerated, *fabric_loader_types())))
    fix = "use ElasticLoader or ElasticStream in its place"
    if saved := [entry.name for entry in inventory.objects if issubclass(type(entry.obj), kinds)]:
        notify(
            "inexact",
            f"{saved[0]} is a DataLoader that Accelerate has prepared, so its position and its "
            f"global batch hold only at this number of ranks; {fix}, or fix the size with "
            "--nnodes N",
        )
    # Beside a data source of the state's, a prepared loader is most likely for evaluation.
    elif kinds and not any(is_data_source(e.obj) for e in inventory.objects) and instances(kinds):
        notify(
            "inexact",
            "the script has a DataLoader that Accelerate or Fabric has prepared. If it trains on "
            f"that, a restart loses the position and a resize may change the global batch; {fix}",
        )


def _saves_a_scaler(inventory: Inventory) -> bool:
    try:
        entries = (*inventory.objects, *(e.wrapper for e in inventory.optimizers if e.wrapper))
        return any(has_key(entry.state_dict(), "growth_interval") for entry in entries)
    except StateError:  # the first snapshot reports it
        return True
