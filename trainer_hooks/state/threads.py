"""Tells, from another thread, when the training thread is clear of an operation."""

import threading
import time
from pathlib import Path

from trainer_hooks.state.frames import current_frames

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
    start, asleep = _position(thread), 0
    while start is not None and _position(thread) == start:
        asleep = asleep + 1 if _is_asleep(thread) else 0
        if asleep == _ASLEEP_POLLS:
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True


def _position(thread: threading.Thread) -> tuple[int, int] | None:
    frame = current_frames().get(thread.ident or 0)
    # Autograd's own work writes gradients only, and a hook would show as a frame above this.
    if frame is None or frame.f_code.co_name == "_engine_run_backward":
        return None
    return id(frame.f_code), frame.f_lasti


def _is_asleep(thread: threading.Thread) -> bool:
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b")")[2].split()[0] == b"S"
