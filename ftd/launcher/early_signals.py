"""Handles signals that come before the launcher has joined a job. It imports nothing slow."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType

from ftd.exit_codes import STOPPED
from ftd.protocol.signals import stop_signals


def exit_on_signals(names: Iterable[str]) -> None:
    """Makes a stop signal exit at once: until `handle_signals` runs, there is nothing to save."""
    for number in stop_signals(names):
        signal.signal(number, _exit)


def _exit(number: int, frame: FrameType | None) -> None:
    with suppress(OSError):
        os.write(2, f"ftd: left on {signal.Signals(number).name} while starting\n".encode())
    os._exit(STOPPED)
