"""Signals that come before the launcher has any part in a job. It imports nothing slow."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType

from ftd.exit_codes import STOPPED
from ftd.protocol.signals import stop_signals


def exit_on_signals(names: Iterable[str]) -> None:
    """Until `handle_signals` takes over, there is nothing to save or to hand on."""
    for number in stop_signals(names):
        signal.signal(number, _exit)


def _exit(number: int, frame: FrameType | None) -> None:
    with suppress(OSError):
        os.write(2, f"ftd: left on {signal.Signals(number).name} while starting\n".encode())
    os._exit(STOPPED)
