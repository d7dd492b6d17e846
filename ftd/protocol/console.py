"""Keeps a process alive when the reader of its stdout or stderr has gone.

A scheduler's signal also ends the `tee` or the terminal that a job writes to. A `print` that raised
then would end the trainer just before the boundary at which it was to save.
"""

import errno
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_NAMES = {1: "stdout", 2: "stderr"}
_GONE = (errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN, errno.EIO)  # the last from a terminal


def say(message: str) -> None:
    """Prints a line from a trainer or the fork server. It takes no lock, so any thread may."""
    with suppress(OSError):
        os.write(2, f"ftd: {message}\n".encode(errors="backslashreplace"))


def outlive_console() -> None:
    """From now on, Python's standard streams drop what nobody is left to read.

    The streams and their descriptors stay the same objects, so whoever holds one is covered too.
    """
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, ValueError):  # the script has replaced it, or closed it
            buffer = stream.buffer  # type: ignore[union-attr]
            file = getattr(buffer, "raw", buffer)
            if type(file) is io.FileIO and file.fileno() in _NAMES:
                vars(file).setdefault("write", partial(_write, file.write, file.fileno()))


def _write(write: Callable[[Any], int], descriptor: int, data: Any) -> int:
    try:
        return write(data)
    except OSError as error:
        if error.errno not in _GONE:
            raise
        # For native code as well, and for the programs that this process goes on to start.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, descriptor)
        os.close(nowhere)
        name = _NAMES[descriptor]
        say(f"process {os.getpid()} drops its {name}, which has no reader ({error.strerror})")
        return write(data)
