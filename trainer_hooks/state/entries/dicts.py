"""Plain dicts as entries. They are restored in place, as the script holds on to them."""

from typing import Any

import numpy as np
import torch

from trainer_hooks.internals import shares_storage
from trainer_hooks.state.entries.entry import ObjectEntry


class DictEntry(ObjectEntry):
    """A plain dict of the script's, such as counters and the best loss so far."""

    def __init__(self, name: str, obj: Any, per_rank: bool) -> None:
        super().__init__(name, obj, per_rank)
        self.added: set[Any] = set()  # keys that the script which saved it did not have

    def state_dict(self) -> Any:
        return dict(self.obj)

    def load_state_dict(self, value: Any) -> None:
        added = {key: self.obj[key] for key in self.added - value.keys() if key in self.obj}
        _fill_dict(self.obj, {**value, **added}, set())


def _fill_dict(current: dict[Any, Any], saved: dict[Any, Any], filled: set[int]) -> None:
    items = {key: _fill(current.get(key), value, filled) for key, value in saved.items()}
    current.clear()
    for key, value in items.items():  # a Counter's update() would add
        current[key] = value


def _fill(current: Any, saved: Any, filled: set[int]) -> Any:
    """Returns the saved value, in the script's own container or tensor if that can take it.

    An object that the script has put in two places, as `[[]] * 2` does, takes only the first value.
    """
    if type(current) is not type(saved) or current is saved or id(current) in filled:
        return saved
    filled.add(id(current))
    if isinstance(saved, dict):
        _fill_dict(current, saved, filled)
    elif isinstance(saved, list):
        held = [*current, *[None] * (len(saved) - len(current))]
        current[:] = [_fill(old, new, filled) for old, new in zip(held, saved, strict=False)]
    elif isinstance(saved, torch.Tensor) and _is_own_and_alike(current, saved):
        current.detach().copy_(saved.detach())
    elif isinstance(saved, np.ndarray) and _is_own_and_alike(current, saved):
        current[...] = saved
    else:
        return saved
    return current


def _is_own_and_alike(current: Any, saved: Any) -> bool:
    """Whether `current` has the saved shape and dtype, and shares its memory with nothing.

    Writing to a view, or to a module's `state_dict()`, would change whatever it shows.
    """
    if (current.shape, current.dtype) != (saved.shape, saved.dtype):
        return False
    if isinstance(current, np.ndarray):
        return current.base is None and current.flags.writeable
    if current.requires_grad:
        return bool(current.is_leaf)
    return current.is_contiguous() and not shares_storage(current)
