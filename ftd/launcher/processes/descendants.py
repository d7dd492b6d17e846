"""Makes sure that no process outlives the one that started it."""

import ctypes
import os
import signal
import time
from collections.abc import Collection, Container, Iterable
from contextlib import suppress
from typing import get_args

import psutil

from ftd.launcher.processes.internals import ShmCleaner, shm_cleaner_kind
from ftd.protocol.console import say

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
LAST_SWEEP_S = 30.0  # for a process that is leaving, and so has nothing to wait for
SWEEP_S = 2.0
CLEANER_S = 5.0
_KNOWN_PATIENCE_S = 0.5


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def adopt_orphans() -> None:
    """Makes this process the parent of its orphaned descendants, even those that daemonise."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    """Has the kernel kill this process when `parent` dies. Exits if it has died already."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def show_stacks_to(launcher: int) -> None:
    """Lets the launcher's py-spy read this process. Under Yama, only an ancestor could."""
    with suppress(OSError):  # the kernel has no Yama
        _prctl(_PR_SET_PTRACER, launcher)


def cleaner_kind(process: psutil.Process) -> ShmCleaner | None:
    """Which kind of shared-memory cleaner the process is, if any."""
    with suppress(psutil.Error):
        return shm_cleaner_kind(process.cmdline())
    return None


def _kill(pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def kill_known_first(children: Collection[int]) -> list[int]:
    """Kills these children, then any other descendant. Returns those that have yet to die.

    This is the sweep between two generations, so it reads all of /proc only if a process is left
    after the known ones. None of `children` may have been reaped, or its id could be another
    process's by now.
    """
    deadline, dying = time.monotonic() + _KNOWN_PATIENCE_S, set(children)
    _kill(dying)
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
    return kill_descendants(timeout=SWEEP_S, awaited=["resource_tracker"])


def kill_descendants(
    spare: Container[int] = (),
    timeout: float = LAST_SWEEP_S,
    awaited: Container[ShmCleaner] = get_args(ShmCleaner),
) -> list[int]:
    """Kills and reaps all but the children in `spare`. Returns those that have yet to die.

    Shared-memory cleaners are left to end by themselves, the `awaited` kinds within CLEANER_S of
    all the others. Killed with their users, they would leave names behind that the next start
    cannot create again.
    """
    me, pause = psutil.Process(), 0.002
    deadline, clean_by = time.monotonic() + timeout, time.monotonic() + CLEANER_S
    roles: dict[psutil.Process, ShmCleaner | None] = {}
    while True:
        # Killing a child makes its children ours, so no process is ever signalled by a stale id.
        children = [child for child in me.children() if child.pid not in spare]
        roles = {each: roles[each] if each in roles else cleaner_kind(each) for each in children}
        victims = [child.pid for child, role in roles.items() if role is None]
        cleaning = [child for child, role in roles.items() if role and role in awaited]
        now = time.monotonic()
        if (victims and now > deadline) or not (victims or cleaning):
            return victims
        if victims:
            clean_by = now + CLEANER_S
        elif now > clean_by:
            say(f"killing process {cleaning[0].pid}, which has not freed a trainer's shared memory")
            roles.update(dict.fromkeys(cleaning))
            deadline = now + timeout
        _kill(victims)
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
        for child in children:
            with suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)
