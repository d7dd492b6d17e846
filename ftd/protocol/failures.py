"""Tells a trainer's own error from one that only follows from another rank's failure."""

import re
import traceback

from ftd.protocol.job.facts import FailureKind
from ftd.protocol.trainer import Raised

MAX_TRACEBACK = 16_000
MAX_SUMMARY = 400
MAX_CHAIN = 32

_FOLLOW_ON_TYPES = {"DistNetworkError", "DistStoreError"}
_TRANSPORT = re.compile(r"gloo|nccl|TCPStore|c10d|ProcessGroup", re.IGNORECASE)
_LOST_PEER = re.compile(
    r"closed by peer|reset by peer|connection (closed|refused|reset)|broken pipe|timed out|timeout"
    r"|remote process exited|ncclRemoteError|was aborted|connectFullMesh|failed to recv",
    re.IGNORECASE,
)


def _chain(error: BaseException) -> list[BaseException]:
    """The error, and those that led to it, the first one last."""
    chain = [error]
    while len(chain) < MAX_CHAIN and (
        earlier := error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    ):
        chain.append(error := earlier)
    return chain


def follows_another(error: BaseException) -> bool:
    """Judges by the first error of a chain: clean-up after a real one often fails too."""
    error = _chain(error)[-1]
    text = str(error)
    return type(error).__name__ in _FOLLOW_ON_TYPES or bool(
        isinstance(error, RuntimeError) and _TRANSPORT.search(text) and _LOST_PEER.search(text)
    )


def describe(error: BaseException, kind: FailureKind | None = None) -> Raised:
    text = "".join(traceback.format_exception(error))
    first_line = str(error).strip().partition("\n")[0]
    summary = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    if type(error).__module__ == "trainer_hooks.state.interface":
        kind = kind or "fatal"  # a refusal of the state, which would come again
        frames = traceback.extract_tb(_chain(error)[-1].__traceback__)
        if not frames or "/trainer_hooks/" in frames[-1].filename:
            text = ""  # the message says it all, unless the script's own code raised
    kind = kind or ("follow_on" if follows_another(error) else "exception")
    os_error = any(isinstance(link, OSError) for link in _chain(error))
    return Raised(
        kind, _encodable(summary[:MAX_SUMMARY]), _encodable(text[-MAX_TRACEBACK:]), os_error
    )


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
