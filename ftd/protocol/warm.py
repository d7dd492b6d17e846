"""The socket between a launcher and its warm parent."""

from typing import Literal

from msgspec import Struct

from ftd.protocol.records import Address

# How a trainer's command is run. All but a program are Python's to run.
Kind = Literal["file", "module", "run_path", "program"]


class Trainer(Struct, frozen=True):
    command: tuple[bytes, ...]  # the script or program, and its arguments
    environment: dict[str, str]  # additions
    stdout: str = ""  # a file, in place of the launcher's stream
    stderr: str = ""
    cpus: tuple[int, ...] = ()


class Message(Struct, frozen=True, tag=True):
    pass


class Prepare(Message, frozen=True):
    kind: Kind
    target: bytes
    warm: bool
    open_files: int  # the limit that the launcher was started with


class Cold(Message, frozen=True):
    """From now on, each trainer gets a new interpreter."""

    reason: str


class Warm(Message, frozen=True):
    error: str = ""


class Spawn(Message, frozen=True):
    """With `store`, comes with a socket that already listens there."""

    trainers: tuple[Trainer, ...]  # by local rank
    store: Address | None
    timer_file: str = ""  # where to serve torch's FileTimerClient


class Started(Message, frozen=True):
    local_rank: int
    pid: int


class Exited(Message, frozen=True):
    local_rank: int
    code: int  # negative for a signal


class Kill(Message, frozen=True):
    pass


class Killed(Message, frozen=True):
    stuck: tuple[int, ...]  # those that have yet to die, for which the launcher asks again
