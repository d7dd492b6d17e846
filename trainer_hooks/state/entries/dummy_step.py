"""Undoes the dummy step that PyTorch's `get_state_dict` takes to give a new optimizer its state.

Left alone, it would count as Adam's first step, and so asking for the state would change training.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_is_asking = ContextVar("is_asking", default=False)
_STARTS_AT_ZERO = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


def is_dummy_step() -> bool:
    """Whether an optimizer step under way comes from a `state_dict()` call, not from training."""
    return _is_asking.get()


@contextmanager
def dummy_step_undone() -> Iterator[None]:
    """Wraps a `state_dict()` call, and afterwards empties any optimizer that it first stepped."""
    stepped: list[Optimizer] = []

    def before(optimizer: Optimizer, *_: Any) -> None:
        if is_dummy_step() and not optimizer.state:
            stepped.append(optimizer)

    def after(optimizer: Optimizer, *_: Any) -> None:
        """Leaves the state that is about to be read as one that has seen no step."""
        for state in optimizer.state.values() if optimizer in stepped else ():
            for key in _STARTS_AT_ZERO:
                if isinstance(value := state.get(key), torch.Tensor):
                    value.zero_()

    token = _is_asking.set(True)
    try:
        with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
            yield
    finally:
        _is_asking.reset(token)
        for optimizer in stepped:
            optimizer.state.clear()
