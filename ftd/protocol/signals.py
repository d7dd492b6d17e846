"""Which signals ask a host to leave, and how a trainer's loader workers outlive them.

A scheduler signals every process of a job. If a DataLoader worker dies of that, torch raises in
the trainer, which then never finishes the step that was to be saved.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from functools import cache
from typing import Any

SIGNALS_VARIABLE = "TORCHELASTIC_SIGNALS_TO_HANDLE"


def notices(names: Iterable[str]) -> set[signal.Signals]:
    """The named signals and SIGTERM. Under nohup, a hang-up is meant to change nothing."""
    wanted = {signal.SIGTERM}
    for name in names:
        with suppress(KeyError):  # `ftd run` has checked its option, but not a script's variables
            wanted.add(signal.Signals[name.strip()])
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        wanted.discard(signal.SIGHUP)
    return wanted


def trainer_notices() -> set[signal.Signals]:
    return notices(os.environ.get(SIGNALS_VARIABLE, "").split(","))


def leave_signals_to_the_launcher() -> None:
    """For its helpers: a scheduler signals them too, and the job needs them to save its state."""
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)


def survived(signals: Iterable[signal.Signals]) -> frozenset[signal.Signals]:
    """Those that this process handles or ignores."""
    fatal = (signal.SIG_DFL, signal.default_int_handler)
    return frozenset(number for number in signals if signal.getsignal(number) not in fatal)


def absorb(signals: Set[signal.Signals], trainer_pid: int) -> None:
    """In a worker. A handler would not do: torch replaces it, and it cannot tell the sender."""

    def wait() -> None:
        while True:
            received = signal.sigwaitinfo(signals)
            # An exiting trainer terminates its workers, then waits for them without limit.
            if received.si_signo == signal.SIGTERM and received.si_pid == trainer_pid:
                os._exit(0)

    if signals:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        threading.Thread(target=wait, name="ftd-signals", daemon=True).start()
        _keep_children_stoppable(signals)


def _keep_children_stoppable(blocked: Set[signal.Signals]) -> None:
    """A program that a dataset starts inherits the mask, and would ignore `terminate()`."""
    send = subprocess.Popen.send_signal

    def send_signal(process: Any, number: int) -> None:
        send(process, signal.SIGKILL if number in blocked else number)

    subprocess.Popen.send_signal = send_signal  # type: ignore[method-assign,assignment]


class _Fork(threading.local):
    absorbed: frozenset[signal.Signals] = frozenset()
    mask: Set[int] = frozenset()
    trainer_pid = 0


_fork = _Fork()
# Run in every forked child, before any signal can reach it.
child_set_ups: list[Callable[[], None]] = []


@cache  # once is enough
def shield_loader_workers() -> None:
    """From now on, each worker that a DataLoader forks survives what its trainer survives."""
    os.register_at_fork(before=_before, after_in_parent=_in_trainer, after_in_child=_in_child)


def _before() -> None:
    handled = survived(trainer_notices())
    _fork.absorbed = handled if _is_loader_forking() else frozenset()
    _fork.trainer_pid = os.getpid()
    # The inherited mask covers the child from birth.
    _fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled)


def _in_trainer() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork.mask)


def _in_child() -> None:
    for set_up in child_set_ups:
        set_up()
    signal.pthread_sigmask(signal.SIG_SETMASK, {*_fork.mask, *_fork.absorbed})
    absorb(_fork.absorbed, _fork.trainer_pid)


def _is_loader_forking() -> bool:
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code.co_name != "_worker_loop":  # a worker's own fork
        if frame.f_code.co_qualname.endswith("MultiProcessingDataLoaderIter.__init__"):
            return True
        frame = frame.f_back
    return False
