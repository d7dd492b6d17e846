"""Keeps the garbage collector away from modules, which last as long as the process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """No collection looks at what exists by the end of this block: now, later or at the exit.

    Collections would free next to nothing of it, and cost a fifth of a command's start and exit.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
