"""Stops a script without hooks: with a signal, and time for its handler to save."""

import os
import re
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import trio

from ftd.launcher.processes.descendants import cleaner_kind
from ftd.launcher.trainers.own_saves import SaveWatcher
from ftd.protocol.open_files import FLUSH_SIGNAL, PLANNED_FLUSH_S

POLL_S = 0.02


class GracefulStop:
    """Signals one generation's trainers, but not in the middle of a save of their own."""

    def __init__(
        self, trainers: Callable[[], Iterable[psutil.Process]], say: Callable[[str], None]
    ) -> None:
        self.saves = SaveWatcher(trainers, say)
        self._trainers, self._say = trainers, say

    async def stop(
        self, number: signal.Signals, seconds: float, any_host_saving: Callable[[bool], bool] = bool
    ) -> None:
        """Returns once the trainers have ended, or after `seconds`, when they are to be killed."""
        deadline = trio.current_time() + seconds
        # A handler may save too, and must be left the time.
        handled = any(_handles(trainer, number) for trainer in self._trainers())
        await self.saves.wait_for_pause(seconds / 2 if handled else seconds, any_host_saving)
        with trio.move_on_at(deadline) as waiting:
            await self._have_flushed(number)
            async with trio.open_nursery() as nursery:
                for trainer in self._trainers():
                    nursery.start_soon(_signal_and_wait, trainer, number)
        if waiting.cancelled_caught:
            self._say(f"trainers outlasted the --shutdown-timeout of {seconds:g} s; killing them")

    async def _have_flushed(self, number: signal.Signals) -> None:
        """Lets the trainers that the signal would kill outright flush their loggers and files."""
        asked = [trainer for trainer in self._trainers() if _dies_unflushed(trainer, number)]
        for trainer in asked:
            with suppress(psutil.Error):
                trainer.send_signal(FLUSH_SIGNAL)
        with trio.move_on_after(PLANNED_FLUSH_S):
            while asked:
                await trio.sleep(POLL_S)
                asked = [trainer for trainer in asked if _still_runs(trainer)]
        for trainer in asked:
            self._say(f"process {trainer.pid} is stopped with its logs unflushed: it is blocked")


def _dies_unflushed(trainer: psutil.Process, number: signal.Signals) -> bool:
    """Whether it is a Python trainer with no use for the signal, or for SIGTERM in its place."""
    with suppress(psutil.Error):
        survives = (
            _mask_has(mask, trainer, each)
            for mask in ("SigCgt", "SigIgn")
            for each in (number, signal.SIGTERM)
        )
        can_flush = _is_python(trainer) and _mask_has("SigCgt", trainer, FLUSH_SIGNAL)
        return can_flush and not any(survives)
    return False


def _still_runs(trainer: psutil.Process) -> bool:
    """A trainer stops itself once it has flushed."""
    with suppress(psutil.Error):
        return trainer.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return False


def _handles(trainer: psutil.Process, number: signal.Signals) -> bool:
    """Whether the script has a handler of its own for the signal, or for SIGTERM.

    Python always catches SIGINT, and a loader's workers SIGTERM, only to die of them. Neither
    counts.
    """
    numbers = {number, signal.SIGTERM} - {signal.SIGINT}
    with suppress(psutil.Error):
        tree = [trainer, *([] if _is_python(trainer) else trainer.children(recursive=True))]
        return any(_mask_has("SigCgt", process, each) for process in tree for each in numbers)
    return False


def _is_python(process: psutil.Process) -> bool:
    return "python" in os.path.basename(process.exe())


async def _signal_and_wait(trainer: psutil.Process, number: signal.Signals) -> None:
    with suppress(psutil.Error, ProcessLookupError, PermissionError):
        # A new trainer ignores signals, as the fork server does, for its first moments.
        was_ignoring = _mask_has("SigIgn", trainer, signal.SIGTERM)
        to_group = _send(trainer, number)
        if not _still_runs(trainer):
            with suppress(psutil.Error):
                trainer.resume()  # a stopped process leaves its signals pending
        while trainer.is_running():
            if was_ignoring and not _mask_has("SigIgn", trainer, signal.SIGTERM):
                was_ignoring, to_group = False, _send(trainer, number)
            await trio.sleep(POLL_S)
        while to_group:
            os.killpg(trainer.pid, 0)  # raises once the last has gone
            await trio.sleep(POLL_S)


def _send(trainer: psutil.Process, number: signal.Signals) -> bool:
    """Signals the trainer, or its process group. Returns whether the group got it."""
    tree = [trainer, *trainer.children(recursive=True)]
    if not any(_mask_has("SigCgt", process, number) for process in tree):
        number = signal.SIGTERM  # the script has no use for the warning, but may have for this
    # A script with a handler needs its loader's workers in order to finish the step. A shell, or
    # a script without a handler, passes nothing on to the children that may have one.
    has_handler = _is_python(trainer) and _mask_has("SigCgt", trainer, number)
    if has_handler or os.getpgid(trainer.pid) != trainer.pid:
        trainer.send_signal(number)
        return False
    if not any(map(cleaner_kind, tree)):
        os.killpg(trainer.pid, number)
        return True
    for process in tree:
        with suppress(psutil.Error, ProcessLookupError):
            if not cleaner_kind(process) and os.getpgid(process.pid) == trainer.pid:
                process.send_signal(number)
    return True


def _mask_has(mask: str, process: psutil.Process, number: int) -> bool:
    """Whether the signal is in a mask of /proc/PID/status: SigCgt (caught) or SigIgn (ignored)."""
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        found = re.search(rb"^%s:\s*(\w+)" % mask.encode(), status, re.MULTILINE)
        return bool(found and int(found[1], 16) >> (number - 1) & 1)
    return False
