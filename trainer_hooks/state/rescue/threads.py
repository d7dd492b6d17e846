"""Tells, from another thread, when the training thread is clear of an operation."""

import threading
import time
from pathlib import Path

from trainer_hooks.internals import current_instruction

_POLL_S = 0.001
_ASLEEP_POLLS = 5


def outlast_current_operation(thread: threading.Thread, timeout: float) -> bool:
    """Waits until `thread` has finished the tensor operation that it may be in now.

    An in-place operation bumps the version only when it ends, so until then a half-written
    tensor looks untouched. A thread that moves on, or sleeps as in a collective, is in none.
    """
    if thread is threading.current_thread():
        return True
    deadline = time.monotonic() + timeout
    start, asleep = current_instruction(thread.ident or 0), 0
    while start is not None and current_instruction(thread.ident or 0) == start:
        asleep = asleep + 1 if _is_asleep(thread) else 0
        if asleep == _ASLEEP_POLLS:
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True


def _is_asleep(thread: threading.Thread) -> bool:
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b")")[2].split()[0] == b"S"
