"""Making sure that no process outlives the one that started it."""

import ctypes
import os
import signal
import time
from collections.abc import Collection, Container
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
# A process that SIGKILL has not ended by then is blocked in the kernel, as on a failed GPU.
KILL_TIMEOUT_S = 30.0
_KNOWN_PATIENCE_S = 0.5


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def adopt_orphans() -> None:
    """Descendants stay ours even if they daemonise."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def show_stacks_to(launcher: int) -> None:
    """Under Yama, only an ancestor could read this process, and the launcher's py-spy is none."""
    with suppress(OSError):  # the kernel has no Yama
        _prctl(_PR_SET_PTRACER, launcher)


def kill_known_first(children: Collection[int]) -> list[int]:
    """As `kill_descendants`, but reads all of /proc only if someone is left after these.

    None of `children` may have been reaped, or its id could be another process's by now.
    """
    deadline, dying = time.monotonic() + _KNOWN_PATIENCE_S, set(children)
    for pid in dying:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
    while time.monotonic() < deadline:
        try:
            ended = os.waitpid(-1, os.WNOHANG)[0]
        except ChildProcessError:
            return []  # orphans become ours, so without children there are no descendants
        if ended:
            dying.discard(ended)
        elif dying:
            time.sleep(0.001)
        else:
            break
    return kill_descendants()


def kill_descendants(spare: Container[int] = (), timeout: float = KILL_TIMEOUT_S) -> list[int]:
    """Kills and reaps all but the children in `spare`. Returns those that would not die."""
    deadline, me = time.monotonic() + timeout, psutil.Process()
    pause = 0.002
    # Killing a child makes its children ours, so no process is ever signalled by a stale id.
    while children := [child.pid for child in me.children() if child.pid not in spare]:
        if time.monotonic() > deadline:
            return children
        for pid in children:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
        for pid in children:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
    return []
