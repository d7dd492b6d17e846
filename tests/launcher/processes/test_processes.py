import os
import subprocess
import sys

import pytest

from ftd.errors import FtdError
from ftd.launcher.processes import descendants
from ftd.network import split_address
from ftd.protocol.failures import describe

GLOO = "[/gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4711"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError(GLOO), "follow_on"),
        (
            RuntimeError("NCCL error: remote process exited or there was a network error"),
            "follow_on",
        ),
        (RuntimeError("the data server's connection timed out"), "exception"),
        (ConnectionResetError("Connection reset by peer"), "exception"),
        (RuntimeError("ProcessGroupGloo::allreduce: invalid tensor size"), "exception"),
    ],
)
def test_only_a_collective_that_lost_a_peer_is_blamed_on_nobody(error, kind):
    assert describe(error).kind == kind


def test_a_collective_that_fails_in_clean_up_does_not_hide_the_real_error():
    error = RuntimeError(GLOO)
    error.__context__ = ValueError("bad batch")
    assert describe(error).kind == "exception"


def test_a_process_that_outlives_sigkill_is_named_after_a_bounded_wait(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:

        class AllOthers:
            def __contains__(self, pid):
                return pid != child.pid

        monkeypatch.setattr(os, "kill", lambda pid, number: None)
        assert descendants.kill_descendants(AllOthers(), timeout=0.05) == [child.pid]
        child.communicate(b"\n")


@pytest.mark.parametrize(
    ("text", "address"),
    [("gpu1", ("gpu1", 7)), ("gpu1:8", ("gpu1", 8)), ("::1", ("::1", 7)), ("[::1]:8", ("::1", 8))],
)
def test_addresses_as_people_write_them(text, address):
    assert split_address(text, 7) == address


@pytest.mark.parametrize("text", ["", ":8", "gpu1:", "gpu1:http", "gpu1:70000"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(FtdError, match="not an address"):
        split_address(text, 7)
