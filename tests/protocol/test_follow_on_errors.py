import pytest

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
