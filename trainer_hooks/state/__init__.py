"""Turns a script's `state` into safetensors files in a buffer, and back: see docs/format.md."""

from trainer_hooks.state.buffer import Buffer
from trainer_hooks.state.capture import Capture
from trainer_hooks.state.interface import PerRank, Place, Position, Source, StateError, TornCapture
from trainer_hooks.state.rescue import Rescued
from trainer_hooks.state.snapshotter import Snapshotter

__all__ = [
    "Buffer",
    "Capture",
    "PerRank",
    "Place",
    "Position",
    "Rescued",
    "Snapshotter",
    "Source",
    "StateError",
    "TornCapture",
]
