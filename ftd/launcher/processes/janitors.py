"""Processes that remove a trainer's shared memory and semaphores once it has gone.

Each ends by itself when the last of its users has. Killed with them, it would leave names behind
that the next start cannot create again.
"""

import enum
from contextlib import suppress

import psutil


class Janitor(enum.Enum):
    TRACKER = enum.auto()  # Python's or joblib's, for names that the script may have chosen
    MANAGER = enum.auto()  # torch's, for random names; it lingers for 2 s


def janitor(process: psutil.Process) -> Janitor | None:
    with suppress(psutil.Error):
        program, *arguments = process.cmdline() or [""]
        if program.endswith("torch_shm_manager"):
            return Janitor.MANAGER
        if "-c" in arguments and ".resource_tracker import main;" in arguments[-1]:
            return Janitor.TRACKER
    return None
