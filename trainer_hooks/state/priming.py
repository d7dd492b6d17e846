"""Undoes the optimizer step that PyTorch's `get_state_dict` takes to give a fresh one its state.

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


def is_priming() -> bool:
    """Whether an optimizer step that is under way is only such a one."""
    return _is_asking.get()


@contextmanager
def priming_undone() -> Iterator[None]:
    primed: list[Optimizer] = []

    def before(optimizer: Optimizer, *_: Any) -> None:
        if is_priming() and not optimizer.state:
            primed.append(optimizer)

    def after(optimizer: Optimizer, *_: Any) -> None:
        """Leaves the state that is about to be read as one that has seen no step."""
        for state in optimizer.state.values() if optimizer in primed else ():
            for key in _STARTS_AT_ZERO:
                if isinstance(value := state.get(key), torch.Tensor):
                    value.zero_()

    token = _is_asking.set(True)
    try:
        with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
            yield
    finally:
        _is_asking.reset(token)
        for optimizer in primed:
            optimizer.state.clear()
