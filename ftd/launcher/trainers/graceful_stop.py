"""A planned stop for a script without hooks: a signal, and time for its own handler to save."""

import os
import re
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import trio

from ftd.launcher.processes.janitors import janitor
from ftd.launcher.trainers.own_saves import SaveWatcher

POLL_S = 0.02


class GracefulStop:
    """For one generation's trainers."""

    def __init__(
        self, trainers: Callable[[], Iterable[psutil.Process]], say: Callable[[str], None]
    ) -> None:
        self.saves = SaveWatcher(trainers, say)
        self._trainers, self._say = trainers, say

    async def give(
        self, number: signal.Signals, seconds: float, agree: Callable[[bool], bool] = bool
    ) -> None:
        """Returns once the trainers have ended, or are to be killed as `seconds` have passed."""
        deadline = trio.current_time() + seconds
        # A handler may save too, and must be left the time.
        handled = any(_handles(trainer, number) for trainer in self._trainers())
        await self.saves.outlast(seconds / 2 if handled else seconds, agree)
        with trio.move_on_at(deadline) as grace:
            async with trio.open_nursery() as nursery:
                for trainer in self._trainers():
                    nursery.start_soon(_ask, trainer, number)
        if grace.cancelled_caught:
            self._say(f"trainers outlasted the --shutdown-timeout of {seconds:g} s; killing them")


def _handles(trainer: psutil.Process, number: signal.Signals) -> bool:
    """Python always catches SIGINT, and a loader's workers SIGTERM, only to die of them."""
    numbers = {number, signal.SIGTERM} - {signal.SIGINT}
    with suppress(psutil.Error):
        family = [trainer, *([] if _is_python(trainer) else trainer.children(recursive=True))]
        return any(_is_in("SigCgt", process, each) for process in family for each in numbers)
    return False


def _is_python(process: psutil.Process) -> bool:
    return "python" in os.path.basename(process.exe())


async def _ask(trainer: psutil.Process, number: signal.Signals) -> None:
    with suppress(psutil.Error, ProcessLookupError, PermissionError):
        # A new trainer ignores signals, as its warm parent does, for its first moments.
        was_deaf = _is_in("SigIgn", trainer, signal.SIGTERM)
        to_group = _send(trainer, number)
        while trainer.is_running():
            if was_deaf and not _is_in("SigIgn", trainer, signal.SIGTERM):
                was_deaf, to_group = False, _send(trainer, number)
            await trio.sleep(POLL_S)
        while to_group:
            os.killpg(trainer.pid, 0)  # raises once the last has gone
            await trio.sleep(POLL_S)


def _send(trainer: psutil.Process, number: signal.Signals) -> bool:
    """Returns whether the trainer's whole process group got it."""
    family = [trainer, *trainer.children(recursive=True)]
    if not any(_is_in("SigCgt", process, number) for process in family):
        number = signal.SIGTERM  # the script has no use for the warning, but may have for this
    # A script with a handler needs its loader's workers in order to finish the step. A shell, or
    # a script without a handler, passes nothing on to the children that may have one.
    has_handler = _is_python(trainer) and _is_in("SigCgt", trainer, number)
    if has_handler or os.getpgid(trainer.pid) != trainer.pid:
        trainer.send_signal(number)
        return False
    if not any(map(janitor, family)):
        os.killpg(trainer.pid, number)
        return True
    for process in family:
        with suppress(psutil.Error, ProcessLookupError):
            if not janitor(process) and os.getpgid(process.pid) == trainer.pid:
                process.send_signal(number)
    return True


def _is_in(mask: str, process: psutil.Process, number: signal.Signals) -> bool:
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        found = re.search(rb"^%s:\s*(\w+)" % mask.encode(), status, re.MULTILINE)
        return bool(found and int(found[1], 16) >> (number - 1) & 1)
    return False
