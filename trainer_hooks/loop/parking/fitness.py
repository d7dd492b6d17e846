"""Works out which changes of ranks this process can follow, for the coordinator."""

import sys
from collections.abc import Sequence

import xxhash

from ftd.protocol.job.in_place import Fitness
from trainer_hooks.data_source import DataSource
from trainer_hooks.in_place.wrappers.wrappers import Wrappers
from trainer_hooks.loop.parking.process import Prepared
from trainer_hooks.state import Snapshotter


def assess(
    process: Prepared, wrappers: Wrappers, snapshotter: Snapshotter, loaders: Sequence[DataSource]
) -> Fitness:
    """Returns all of it but what the script's loop has yet to show."""
    world, entries = process.world, snapshotter.inventory.entries
    if world.obstacle:
        return Fitness(world.obstacle)
    survey = wrappers.survey()
    geometry = world.geometry(survey.sharded)
    # A script may derive its batch from the size of the world that it was set up in.
    batches = [getattr(loader, "global_batch", None) for loader in loaders]
    built = geometry.fingerprint, survey.fingerprint, batches, [entry.name for entry in entries]
    return Fitness(
        obstacle=survey.obstacle or snapshotter.no_undo,
        no_joins=process.set_up.no_joins,
        block=geometry.block,
        resizes=geometry.resizes,
        pinned=geometry.pinned,
        per_rank=any(entry.per_rank for entry in entries),
        scripted=any(entry.is_scripted for entry in entries),
        fingerprint=xxhash.xxh32_intdigest(repr(built).encode()),
    )


def accelerate_obstacle() -> str:
    """Returns why a loop of the script's own cannot follow, if it has made an `Accelerator`."""
    if (state := sys.modules.get("accelerate.state")) is None or not state.is_initialized():
        return ""
    return (
        "the script has an Accelerator, whose gathers and prepared loaders keep the rank and the "
        "size of the set-up"
    )
