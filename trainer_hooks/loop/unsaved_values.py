"""Warns of values that training changes in an object that no entry saves, such as a callback."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trainer_hooks.state.between_steps.preamble import variable_digests
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.interface import Notify, listed

_LONGEST_GAP = 256  # steps between two looks, which read tensors


class _Watched(NamedTuple):
    name: str
    values: Callable[[], Mapping[str, Any]]
    fix: str
    digests: dict[str, int]
    clocks: set[str]  # readings of a clock, which are meant to differ


class UnsavedValues:
    """Samples each holder's numbers, tensors and modules, at gaps that double."""

    def __init__(self, inventory: Inventory, notify: Notify) -> None:
        self._inventory, self._notify = inventory, notify
        self._watched: list[_Watched] = []
        self._steps = 0

    def watch(self, name: str, values: Callable[[], Mapping[str, Any]], fix: str) -> None:
        digests = variable_digests(self._inventory, now := values())
        clocks = {key for key, value in now.items() if isinstance(value, float)} - digests.keys()
        self._watched.append(_Watched(name, values, fix, digests, clocks))

    def step_ends(self) -> None:
        self._steps += 1
        if self._steps.bit_count() == 1 or self._steps % _LONGEST_GAP == 0:
            self._watched = [each for each in self._watched if not self._warn_if_changed(each)]

    def _warn_if_changed(self, watched: _Watched) -> bool:
        now = variable_digests(self._inventory, watched.values())
        keys = [k for k in now if k not in watched.clocks and now[k] != watched.digests.get(k)]
        if keys:
            self._notify(
                "inexact",
                f"{watched.name} changes its {listed(keys)}, which a restart resets; if that "
                f"matters, {watched.fix}",
            )
        return bool(keys)
