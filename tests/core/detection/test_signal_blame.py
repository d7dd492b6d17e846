"""Telling a trainer's failure from the signal that asks its host to leave."""

from signal import SIGABRT, SIGKILL, SIGTERM

import pytest

from ftd.core.detection import signal_blame
from ftd.protocol.job.facts import Failure


@pytest.mark.parametrize(
    ("code", "has_hooks", "died_of_it", "suggests_it"),
    [
        (-SIGTERM, True, True, True),
        (128 + SIGTERM, True, True, True),  # through a shell
        (-SIGKILL, False, False, False),
        (int(SIGTERM), False, False, False),
        (0, False, False, True),  # its own handler may have saved
        (0, True, False, False),
    ],
)
def test_which_exits_look_like_the_stop_signal(code, has_hooks, died_of_it, suggests_it):
    assert signal_blame.died_of(code, {SIGTERM}) == died_of_it
    assert signal_blame.exit_suggests_signal(code, {SIGTERM}, has_hooks) == suggests_it


@pytest.mark.parametrize(
    ("summary", "suggests_it"),
    [
        ("KeyboardInterrupt", True),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated.", True),
        ("ValueError: KeyboardInterrupt", False),
    ],
)
def test_which_errors_look_like_the_stop_signal(summary, suggests_it):
    assert signal_blame.error_suggests_signal(Failure("exception", 0, summary)) == suggests_it


def test_a_signal_that_the_hooks_report_is_excused_only_if_the_host_is_leaving():
    assert signal_blame.is_hosts_signal("signal", host_is_leaving=True)
    assert not signal_blame.is_hosts_signal("signal", host_is_leaving=False)
    assert not signal_blame.is_hosts_signal("exception", host_is_leaving=True)


@pytest.mark.parametrize(
    ("code", "kind", "summary"),
    [
        (3, "exit", "exited with code 3"),
        (-SIGKILL, "signal", "killed by SIGKILL"),
        (-SIGABRT, "abort", "killed by SIGABRT"),
        (-40, "signal", "killed by signal 40"),
    ],
)
def test_an_exit_code_becomes_a_failure(code, kind, summary):
    assert signal_blame.exit_failure(5, code) == Failure(kind, 5, summary)
