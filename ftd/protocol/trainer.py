"""Messages between a trainer and its launcher, on a Unix socket. Tensors go by shared memory.

A trainer begins with Attach and gets a RestorePoint. It sends Read and gets Readable for each file,
and then sends Restored. For each snapshot it sends Lease, gets Leased, fills the slot, and sends
Sealed. In a rescue it gets Freeze, sends an Offer, and gets a Rescue for each share to copy. Denied
answers any request that fails.

A script that calls `heartbeat()` has nothing to restore or to snapshot. It sends ToldToSave before
that call returns True, and WentOn if it then trains on.

With `--in-place`, a trainer sends Recorded once. It may get Resume in place of Quit, and then
attaches to the next generation on a new connection. A spare's trainer begins with WantsRecording
and gets Recorded, and later sends StandsBy and gets Resume.
"""

from msgspec import Struct

from ftd.protocol.job.facts import FailureKind, Protection
from ftd.protocol.job.in_place import Fitness
from ftd.protocol.records import Cause
from ftd.protocol.snapshots import Contents, Layout, SnapshotId

# Holds a Contact as JSON. Its absence tells the hooks that nobody supervises them.
CONTACT_VARIABLE = "FTD_TRAINER"


class Contact(Struct, frozen=True):
    """Who a trainer is, and how it reaches its daemon and its launcher."""

    daemon_socket: str
    launcher_socket: str  # in the abstract namespace, without the leading NUL
    launcher: str
    generation: int
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    stop_at: int | None = None
    fresh: tuple[str, ...] = ()
    launch: str = ""  # equal for runs that began with the same arguments
    started_at: float = 0
    first_world_size: int = 0  # of the job's first generation that trained
    restores: bool = False  # `supervise` will load a snapshot
    job: str = ""  # the job's UUID
    in_place: bool = False
    in_place_nccl: bool = False
    stands_by: bool = False  # it sets up alone, and `rank` and `world_size` are only for that


class TrainerMessage(Struct, frozen=True, tag=True):
    pass


class Attach(TrainerMessage, frozen=True):
    protocol: int
    generation: int
    local_rank: int
    heartbeat: bool = False  # the script keeps its own checkpoints


class Imported(TrainerMessage, frozen=True):
    """The script has imported the hooks. Sent on a connection of its own in place of Attach."""

    generation: int


class Crashed(TrainerMessage, frozen=True):
    """An uncaught exception, sent on a connection of its own in place of Attach."""

    generation: int
    local_rank: int
    raised: "Raised"


class Raised(TrainerMessage, frozen=True):
    """An error that ends the trainer."""

    kind: FailureKind
    summary: str
    traceback: str
    os_error: bool = False
    step: int | None = None
    maybe_local: bool = False


class RestorePoint(TrainerMessage, frozen=True):
    """The state to restore.

    Comes with a descriptor, in whose first byte the trainer keeps the index of its stage.
    """

    step: int
    layout: Layout | None  # None to start afresh
    ranks: tuple[int, ...] = ()


class Read(TrainerMessage, frozen=True):
    """Asks for these (offset, length) ranges of a file of the restore point, or for all of it."""

    name: str
    ranges: tuple[tuple[int, int], ...] | None


class Readable(TrainerMessage, frozen=True):
    """Comes with a descriptor, and says where the file lies in it."""

    offset: int
    size: int


class Restored(TrainerMessage, frozen=True):
    can_rescue: bool


class Notice(TrainerMessage, frozen=True):
    """For the console and the history."""

    cause: Cause


class Protected(TrainerMessage, frozen=True):
    protection: Protection


class Lease(TrainerMessage, frozen=True):
    """Asks for a slot of this size, to write a snapshot into."""

    size: int
    numa_node: int | None = None  # that the rank's GPU is attached to
    pinned: int = 0  # bytes that the rank pins besides
    replicated: int = 0  # bytes of its own files, of which the next host keeps a replica


class Leased(TrainerMessage, frozen=True):
    """Comes with the slot's descriptor."""

    slot: int
    size: int
    live: tuple[int, ...]  # slots that still exist; the trainer unmaps any other


class Sealed(TrainerMessage, frozen=True):
    """The slot now holds these files, and belongs to the launcher again."""

    slot: int
    snapshot: SnapshotId
    contents: Contents
    took_s: float = 0  # to lay it out and copy it


class Denied(TrainerMessage, frozen=True):
    kind: FailureKind
    reason: str


class Freeze(TrainerMessage, frozen=True):
    """Begins a rescue: the trainer is to change its state no further."""

    patience_s: float = 0  # for a step whose optimizer has begun to reach its boundary


class Offer(TrainerMessage, frozen=True):
    """Answers Freeze, and gives back any lease that is not being written to."""

    step: int | None
    sizes: tuple[int, ...] = ()  # of each local rank's share
    writing: bool = False


class Rescue(TrainerMessage, frozen=True):
    """Asks for a copy of one local rank's share. Answered by Sealed or Vetoed.

    Comes with the slot's descriptor.
    """

    share: int
    leased: Leased


class Vetoed(TrainerMessage, frozen=True):
    """The trainer has made no valid copy, and gives the slot back."""


class ToldToSave(TrainerMessage, frozen=True):
    """The trainer's exit will not be the job's end. The launcher sends it back once it knows."""

    step: int


class WentOn(TrainerMessage, frozen=True):
    """The script trains on after ToldToSave, and is to be stopped like one without hooks."""


class Quit(TrainerMessage, frozen=True):
    """Tells the trainer to flush its files, as it is about to be killed. Also answers Crashed."""

    within_s: float = 0.5


class Recorded(TrainerMessage, frozen=True):
    """What the collectives of a member's set-up gave it."""

    data: bytes


class WantsRecording(TrainerMessage, frozen=True):
    """Sent on a connection of its own, in place of Attach."""

    generation: int
    local_rank: int


class StandsBy(TrainerMessage, frozen=True):
    """The set-up is done, or `fitness.no_joins` says why not. Sent in place of Attach."""

    generation: int
    local_rank: int
    fitness: Fitness


class Resume(TrainerMessage, frozen=True):
    """Takes a trainer into the next generation."""

    environment: dict[str, str]  # as a new trainer would have it
    step: int
    loads: bool  # this trainer, from the generation's restore point
    admits: bool  # some trainers of the generation are new
    serves_store: bool  # on the listening socket that comes with this


FromTrainer = (
    Raised | Read | Restored | Notice | Protected | Lease | Sealed | Offer | Vetoed
    | ToldToSave | WentOn | Recorded
)  # fmt: skip
