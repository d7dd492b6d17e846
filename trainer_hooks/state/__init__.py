"""Turns a script's `state` into safetensors files in a buffer, and back: see docs/format.md."""

from trainer_hooks.state.buffer import Buffer
from trainer_hooks.state.interface import PerRank, Place, StateError, TornCapture
from trainer_hooks.state.rescue import Rescued
from trainer_hooks.state.snapshotter import Snapshotter

__all__ = ["Buffer", "PerRank", "Place", "Rescued", "Snapshotter", "StateError", "TornCapture"]
