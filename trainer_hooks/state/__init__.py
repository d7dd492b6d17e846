"""Turns a script's `state` into safetensors files in a buffer, and back: see docs/store.md.

The parts, of which each imports only those below it:

    snapshotter     the one object that the step loop calls
    updates         seeing optimizers and CUDA graphs update the weights
    prepared        warnings about the loaders and scalers of Accelerate and Fabric
    between_steps/  finding and undoing what a script changes outside its steps
    rescue/         saving the last finished step out of a trainer that cannot go on, or going
                    back to it
    restore/        loading a snapshot, at any world size
    snapshot/       laying the state out in files, and copying it into a buffer
    entries/        modules, optimizers, dicts and other objects, as parts of the state
    encoding/       the stored form of values, files and random number generators
    tensors/        shards, checksums and memory
    interface       types that are shared with callers
"""

from trainer_hooks.state.interface import PerRank, Place, StateError, TornCapture
from trainer_hooks.state.rescue.rescuer import Rescued
from trainer_hooks.state.snapshot.buffer import Buffer
from trainer_hooks.state.snapshotter import Snapshotter

__all__ = ["Buffer", "PerRank", "Place", "Rescued", "Snapshotter", "StateError", "TornCapture"]
