"""Keeps a trainer going through a signal that its launcher is to act on.

The launcher brings all ranks to one boundary and saves there, which a dead trainer would spoil.
"""

import signal
import threading
import time
from types import FrameType
from typing import Any

from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.console import outlive_console
from ftd.protocol.signals import after_fork_in_child, shield_loader_workers, trainer_stop_signals
from ftd.protocol.trainer import Raised
from trainer_hooks.internals import start_raw_thread

# A scheduler signals processes one by one. After this long, the signal was for this one alone.
LAUNCHER_HEARS_WITHIN_S = 5.0


class SignalShield:
    """Ignores the stop signals between `open` and `close`, and reports one if no stop follows."""

    def __init__(self) -> None:
        self._previous: dict[signal.Signals, Any] = {}
        self._signalled = False

    def open(self, launcher: BlockingChannel) -> None:
        """`launcher` is told of a signal, on a side thread, if the trainer is still there."""
        self._launcher = launcher
        if self._previous:
            return  # it stays open from one generation to the next
        outlive_console()  # a program of the user's may have started this trainer
        if threading.current_thread() is not threading.main_thread():
            return  # Python lets no other thread set a handler
        shield_loader_workers()
        # A forked child, such as a pool's worker, must still die when it is told to.
        after_fork_in_child.append(self.close)
        for number in trainer_stop_signals():
            if signal.getsignal(number) is not None:  # else C code's, and beyond putting back
                self._previous[number] = signal.signal(number, self._handle)
                signal.siginterrupt(number, False)  # not every library retries on EINTR

    def close(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._signalled:
            self._signalled = True
            start_raw_thread(self._report_later, (signal.Signals(number).name,))

    def _report_later(self, name: str) -> None:
        time.sleep(LAUNCHER_HEARS_WITHIN_S)
        self._launcher.try_send(Raised("signal", f"got {name}, though its launcher did not", ""))
