"""Whether a trainer failed, or only got the signal that asks its whole host to leave.

A scheduler signals processes one by one, so the launcher's turn may come after a trainer has died
of the signal, or has handled it and exited as if it had finished. Other ranks may be saving on the
same signal, so the launcher waits for its own before it reports an end that looks like one.
"""

import signal
from collections.abc import Container

from ftd.protocol.job.facts import Failure, FailureKind

SIGNAL_AFTER_DEATH_S = 2.0
SIGNAL_AFTER_EXIT_S = 1.0
# How Python words a SIGINT, and torch a signal that killed a DataLoader's worker.
_ERRORS_OF_A_SIGNAL = ("KeyboardInterrupt", "RuntimeError: DataLoader worker")


def died_of(code: int, stop_signals: Container[int]) -> bool:
    """Whether an exit code means death by one of the signals, as `waitpid` or a shell gives it."""
    return -code in stop_signals or code - 128 in stop_signals


def exit_suggests_signal(code: int, stop_signals: Container[int], has_hooks: bool) -> bool:
    """A script without hooks that exits with 0 may only have saved in its own handler."""
    return died_of(code, stop_signals) or (code == 0 and not has_hooks)


def may_follow_own_save(code: int) -> bool:
    """Whether a rank that was told to save, and reported no error, may have saved all the same.

    A script may choose any code, and gloo's threads at times abort an interpreter that is exiting.
    """
    return code >= 0 or code == -signal.SIGABRT


def error_suggests_signal(failure: Failure) -> bool:
    return failure.summary.startswith(_ERRORS_OF_A_SIGNAL)


def is_hosts_signal(reported: FailureKind, host_is_leaving: bool) -> bool:
    """The hooks survive a signal and report it. It is no failure if the launcher got it too."""
    return reported == "signal" and host_is_leaving


def exit_failure(rank: int, code: int) -> Failure:
    """Describes an exit code other than 0."""
    if code > 0:
        return Failure("exit", rank, f"exited with code {code}")
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    # NCCL's watchdog and gloo's threads abort the process when a peer goes.
    return Failure("abort" if -code == signal.SIGABRT else "signal", rank, f"killed by {name}")
