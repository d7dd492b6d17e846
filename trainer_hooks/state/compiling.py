"""Keeping hooks out of `torch.compile`."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def uncompiled(hook: Callable[..., Any], recursive: bool = True) -> Callable[..., Any]:
    """Compiled code must call the hook, not trace it."""
    if "torch._dynamo" not in sys.modules:  # slow to import, and any optimizer has done so
        return hook
    disabled: Callable[..., Any] = torch.compiler.disable(hook, recursive=recursive)
    return disabled
