"""Tells a trainer's own error from one that only follows from another rank's failure."""

import re
import traceback

from ftd.protocol.job.facts import FailureKind
from ftd.protocol.trainer import Raised
from ftd.text import encodable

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


def _is_follow_on(type_name: str, text: str, is_runtime_error: bool) -> bool:
    """Whether this is how torch words a collective that has lost its peer."""
    return type_name in _FOLLOW_ON_TYPES or bool(
        is_runtime_error and _TRANSPORT.search(text) and _LOST_PEER.search(text)
    )


def describe(error: BaseException, kind: FailureKind | None = None) -> Raised:
    """Sums an exception up for the launcher. Without `kind`, it works out the kind."""
    chain, text = _chain(error), "".join(traceback.format_exception(error))
    root = chain[-1]
    first_line = str(error).strip().partition("\n")[0]
    summary = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    if type(error).__module__ == "trainer_hooks.state.interface":
        kind = kind or "fatal"  # a refusal of the state, which would come again
        frames = traceback.extract_tb(root.__traceback__)
        if not frames or "/trainer_hooks/" in frames[-1].filename:
            text = ""  # the message says it all, unless the script's own code raised
    # Judged by the first error of the chain, as clean-up after a real one often fails too.
    if not kind and _is_follow_on(type(root).__name__, str(root), isinstance(root, RuntimeError)):
        kind = "follow_on"
    os_error = any(isinstance(link, OSError) for link in chain)
    summary, text = encodable(summary[:MAX_SUMMARY]), encodable(text[-MAX_TRACEBACK:])
    return Raised(kind or "exception", summary, text, os_error)


def describe_recorded(message: str, stack: str) -> Raised:
    """Like `describe`, for an error of which only "Type: text" and the traceback are left."""
    message, stack = encodable(message), encodable(stack)
    name, _, text = message.partition(": ")
    follows = _is_follow_on(name, text, name == "RuntimeError" or name.startswith("Dist"))
    summary = message.strip().partition("\n")[0][:MAX_SUMMARY]
    return Raised("follow_on" if follows else "exception", summary, stack[-MAX_TRACEBACK:])
