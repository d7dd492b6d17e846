"""Making sure that no process outlives the one that started it."""

import ctypes
import os
import signal
import time
from collections.abc import Collection, Container
from contextlib import suppress

import psutil

from ftd.launcher.processes.janitors import Janitor, janitor
from ftd.protocol.console import say

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
LAST_SWEEP_S = 30.0  # for a process that is leaving, and so has nothing to wait for
SWEEP_S = 2.0
TIDY_S = 5.0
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
    """One sweep between two starts. It reads all of /proc only if someone is left after these.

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
    return kill_descendants(timeout=SWEEP_S, awaited=[Janitor.TRACKER])


def kill_descendants(
    spare: Container[int] = (),
    timeout: float = LAST_SWEEP_S,
    awaited: Container[Janitor] = tuple(Janitor),
) -> list[int]:
    """Kills and reaps all but the children in `spare`. Returns those that have yet to die.

    Janitors are left to end by themselves, the `awaited` ones within TIDY_S of all the others.
    """
    me, pause = psutil.Process(), 0.002
    deadline, tidy_by = time.monotonic() + timeout, time.monotonic() + TIDY_S
    roles: dict[psutil.Process, Janitor | None] = {}
    while True:
        # Killing a child makes its children ours, so no process is ever signalled by a stale id.
        children = [child for child in me.children() if child.pid not in spare]
        roles = {child: roles[child] if child in roles else janitor(child) for child in children}
        doomed = [child.pid for child, role in roles.items() if role is None]
        tidying = [child for child, role in roles.items() if role and role in awaited]
        now = time.monotonic()
        if (doomed and now > deadline) or not (doomed or tidying):
            return doomed
        if doomed:
            tidy_by = now + TIDY_S
        elif now > tidy_by:
            say(f"killing process {tidying[0].pid}, which has not freed a trainer's shared memory")
            roles.update(dict.fromkeys(tidying))
            deadline = now + timeout
        for pid in doomed:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
        for child in children:
            with suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)
