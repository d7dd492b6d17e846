"""Which signals ask a host to leave, and how a trainer's DataLoader workers outlive them.

A scheduler signals every process of a job. If a DataLoader worker dies of that, torch raises in the
trainer, which then never finishes the step that was to be saved. So a worker is born with those
signals blocked, and `absorb_signals` discards them. `shield_loader_workers` arranges that for every
DataLoader that forks. ElasticLoader also does it for its own workers, which may be spawned.
"""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from functools import cache
from typing import Any

from ftd.protocol.internals import is_dataloader_forking

SIGNALS_VARIABLE = "TORCHELASTIC_SIGNALS_TO_HANDLE"


def stop_signals(names: Iterable[str]) -> set[signal.Signals]:
    """Returns the named signals and SIGTERM, but not SIGHUP under nohup, which ignores it."""
    wanted = {signal.SIGTERM}
    for name in names:
        with suppress(KeyError):  # `ftd run` has checked its option, but not a script's variables
            wanted.add(signal.Signals[name.strip()])
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        wanted.discard(signal.SIGHUP)
    return wanted


def trainer_stop_signals() -> set[signal.Signals]:
    """Returns the stop signals that the launcher has named in a trainer's environment."""
    return stop_signals(os.environ.get(SIGNALS_VARIABLE, "").split(","))


def leave_signals_to_the_launcher() -> None:
    """Ignores the usual stop signals, in a process that helps a launcher.

    A scheduler signals that process too, and the job needs it to save its state.
    """
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)


def survived_signals(signals: Iterable[signal.Signals]) -> frozenset[signal.Signals]:
    """Returns those of `signals` that this process handles or ignores."""
    fatal = (signal.SIG_DFL, signal.default_int_handler)
    return frozenset(number for number in signals if signal.getsignal(number) not in fatal)


def absorb_signals(signals: Set[signal.Signals], trainer_pid: int) -> None:
    """In a worker: discards `signals` from now on, except a SIGTERM from its own trainer.

    A thread waits for them, because torch would replace a handler, and a handler cannot tell who
    sent a signal.
    """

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
    """Makes `Popen` send SIGKILL in place of a blocked signal.

    A program that a dataset starts inherits the mask, and would ignore `terminate()`.
    """
    send = subprocess.Popen.send_signal

    def send_signal(process: Any, number: int) -> None:
        send(process, signal.SIGKILL if number in blocked else number)

    subprocess.Popen.send_signal = send_signal  # type: ignore[method-assign,assignment]


class _ForkState(threading.local):
    """What the handler before a fork leaves for the two after it."""

    absorbed: frozenset[signal.Signals] = frozenset()
    mask: Set[int] = frozenset()
    trainer_pid = 0


_fork = _ForkState()
_survived_later: set[signal.Signals] = set()
# Run in every forked child, before any signal can reach it.
after_fork_in_child: list[Callable[[], None]] = []


@cache  # once is enough
def shield_loader_workers() -> None:
    """From now on, each worker that a DataLoader forks survives what its trainer survives."""
    os.register_at_fork(before=_before_fork, after_in_parent=_in_trainer, after_in_child=_in_child)


def shield_loader_workers_early() -> None:
    """Shields workers from every stop signal, for a trainer that will survive them only later.

    `for batch in loader: heartbeat(step)` forks its workers before the first heartbeat.
    """
    shield_loader_workers()
    _survived_later.update(trainer_stop_signals())


def _before_fork() -> None:
    handled = survived_signals(trainer_stop_signals())
    _fork.absorbed = handled | _survived_later if is_dataloader_forking() else frozenset()
    _fork.trainer_pid = os.getpid()
    # The inherited mask covers the child from birth.
    _fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled | _fork.absorbed)


def _in_trainer() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork.mask)


def _in_child() -> None:
    for callback in after_fork_in_child:
        callback()
    signal.pthread_sigmask(signal.SIG_SETMASK, {*_fork.mask, *_fork.absorbed})
    absorb_signals(_fork.absorbed, _fork.trainer_pid)
