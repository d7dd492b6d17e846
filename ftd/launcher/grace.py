"""A planned stop for a script without hooks: a signal, and time for its own handler to save."""

import os
import re
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import trio

POLL_S = 0.02


async def ask_to_end(trainers: Iterable[psutil.Process], number: signal.Signals) -> None:
    """Returns once all that were signalled have ended. The caller sets the deadline."""
    async with trio.open_nursery() as nursery:
        for trainer in trainers:
            nursery.start_soon(_ask, trainer, number)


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
    is_python = "python" in os.path.basename(trainer.exe())
    if (is_python and _is_in("SigCgt", trainer, number)) or os.getpgid(trainer.pid) != trainer.pid:
        trainer.send_signal(number)
        return False
    os.killpg(trainer.pid, number)
    return True


def _is_in(mask: str, process: psutil.Process, number: signal.Signals) -> bool:
    with suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        found = re.search(rb"^%s:\s*(\w+)" % mask.encode(), status, re.MULTILINE)
        return bool(found and int(found[1], 16) >> (number - 1) & 1)
    return False
