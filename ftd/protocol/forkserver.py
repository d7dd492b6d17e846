"""Messages between a launcher and its fork server.

The launcher sends Prepare and gets Ready. For each generation it then sends Spawn, gets Started and
Exited for each trainer, and sends Kill until Killed lists nothing.
"""

from typing import Literal

from msgspec import Struct

from ftd.protocol.records import Address

# How a trainer's command is run. All but a program are Python's to run.
ScriptKind = Literal["file", "module", "run_path", "program"]


class TrainerSpec(Struct, frozen=True):
    command: tuple[bytes, ...]  # the script or program, and its arguments
    environment: dict[str, str]  # additions
    stdout: str = ""  # a file, in place of the launcher's stream
    stderr: str = ""
    cpus: tuple[int, ...] = ()


class ForkServerMessage(Struct, frozen=True, tag=True):
    pass


class Prepare(ForkServerMessage, frozen=True):
    """What the trainers will run, so that the server can tell whether they can start warm."""

    kind: ScriptKind
    target: bytes
    warm: bool
    open_files: int  # the limit that the launcher was started with


class ColdFallback(ForkServerMessage, frozen=True, tag="Cold"):
    """From now on, each trainer gets a new interpreter."""

    reason: str


class Ready(ForkServerMessage, frozen=True, tag="Warm"):
    """torch has been imported, unless there is an error."""

    error: str = ""


class Spawn(ForkServerMessage, frozen=True):
    """Starts a generation. With `store`, comes with a listening socket for c10d's TCPStore."""

    trainers: tuple[TrainerSpec, ...]  # by local rank
    store: Address | None
    timer_file: str = ""  # where to serve torch's FileTimerClient


class Started(ForkServerMessage, frozen=True):
    local_rank: int
    pid: int


class Exited(ForkServerMessage, frozen=True):
    local_rank: int
    code: int  # negative for a signal


class Kill(ForkServerMessage, frozen=True):
    pass


class Killed(ForkServerMessage, frozen=True):
    stuck: tuple[int, ...]  # those that have yet to die, for which the launcher asks again
