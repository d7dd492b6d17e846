"""Submodules that training has put in or out of evaluation mode, as to freeze a BatchNorm."""

from collections.abc import Mapping
from operator import attrgetter

from torch import nn

_IS_TRAINING = attrgetter("training")


class ModeChanges:
    """Compares a module's parts, by prefix, with how the script built them.

    While the whole module is in evaluation mode its parts say nothing, so the last answer stands.
    """

    def __init__(self, parts: Mapping[str, nn.Module]) -> None:
        is_training = parts[""].training
        self._built = {prefix: part.training or not is_training for prefix, part in parts.items()}
        self._modes: list[bool] = []
        self._changes: dict[str, bool] = {}

    def current(self, parts: Mapping[str, nn.Module]) -> dict[str, bool]:
        """Returns the `training` flag of each part whose mode has changed."""
        if parts[""].training and (modes := list(map(_IS_TRAINING, parts.values()))) != self._modes:
            pairs = zip(parts, modes, strict=True)
            self._modes = modes
            self._changes = {at: mode for at, mode in pairs if mode != self._built.get(at, True)}
        return self._changes

    def load(self, parts: Mapping[str, nn.Module], changes: dict[str, bool]) -> None:
        # In a process that has trained, parts may have changed since the snapshot.
        for prefix in (self._changes.keys() - changes.keys()) & parts.keys():
            parts[prefix].training = self._built.get(prefix, True) and parts[""].training
        self._modes, self._changes = [], changes
        for prefix in changes.keys() & parts.keys():
            parts[prefix].training = changes[prefix]
