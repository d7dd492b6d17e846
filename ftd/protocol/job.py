"""Messages about a running job: between its hosts, and between a launcher and its daemon.

Each is a whole state rather than a change, so that a lost or repeated one does no harm.
"""

from typing import Literal, get_args

from msgspec import Struct

from ftd.protocol.records import (
    Address,
    Body,
    Cause,
    Claim,
    Generation,
    Launch,
    Member,
    Record,
    Settings,
    Spell,
    StackGroup,
    View,
)
from ftd.protocol.sameness import Difference, Digests, KeyDigests, Sameness
from ftd.protocol.snapshots import Layout, SnapshotId, StoredFile

# How a coordinator's note begins while its job is below the minimum.
SHORT_OF_HOSTS = "waiting for hosts"

# In order of blame. A `fatal` failure would recur on any host; a `corrupt` one condemns the
# restore point; a `host` one, such as too little memory, says nothing about the script or its
# state; a `follow_on` one is what ranks see when another rank has failed.
FailureKind = Literal[
    "fatal", "corrupt", "host", "hang", "exception", "signal", "exit", "abort", "follow_on"
]


class Failure(Struct, frozen=True):
    kind: FailureKind
    rank: int
    summary: str
    traceback: str = ""
    os_error: bool = False  # of a file or a connection, as in an outage
    step: int | None = None  # that the rank had not finished, if it raised in the block


class Holding(Struct, frozen=True):
    snapshot: SnapshotId
    layout: Layout
    shared: bool  # has every shared file
    ranks: tuple[int, ...]  # the rank files that it has, replicas included
    size: int = 0
    digests: Digests = Digests()  # of those ranks


class Audit(Struct, frozen=True):
    """Asks the hosts of these ranks for their digests key by key."""

    snapshot: SnapshotId
    differences: tuple[Difference, ...]


class Protection(Struct, frozen=True):
    """What a trainer knows of how it is saved."""

    size: int  # of the state that one rank holds
    snapshot_every: int | None = None
    persist_every: int | None = None
    no_rescue: str = ""  # the reason, if it is off


class UploadOrder(Struct, frozen=True):
    snapshot: SnapshotId
    folder: str
    files: tuple[str, ...]


class UploadProgress(Struct, frozen=True):
    order: UploadOrder
    stored: tuple[StoredFile, ...] = ()
    error: str = ""
    hopeless: bool = False  # trying again cannot help


class Unfit(Struct, frozen=True):
    """A health verdict against what this job uses of the host. The coordinator ejects."""

    level: Literal["degraded", "failed"]
    reason: str
    evidence: tuple[str, ...] = ()


class Checkup(Struct, frozen=True):
    """The result of the quick check that `Orders.checkup` asked for."""

    number: int
    problem: str = ""


class Stacks(Struct, frozen=True):
    """Answers the inspection or the errand with this id."""

    id: str
    groups: tuple[StackGroup, ...] = ()


# In order of patience. A `first` step may compile; `phase` is also the time between loops.
Stage = Literal["step", "first", "start", "save", "phase", "left"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class HostFacts(Struct, frozen=True, tag=True):
    """What a launcher knows at first hand."""

    warm: bool = False
    exiting: str = ""  # what asked it to leave: a signal's name, or "`ftd stop`"
    master_port: int = 0  # reserved for the next generation
    generation: int = -1  # that the next three fields and `exited` describe
    trainers: Literal["running", "stopped", "done"] = "stopped"
    attached: bool = False  # every local trainer has entered `supervise`
    failure: Failure | None = None
    holdings: tuple[Holding, ...] = ()
    upload: UploadProgress | None = None
    gpus: tuple[str, ...] | None = None  # UUIDs of those that the job uses; None if unknown
    checkup: Checkup | None = None
    shutdown_timeout: float | None = None
    work: int = 0  # rises while watched trainers do I/O, or their children compute
    stacks: Stacks | None = None
    exited: tuple[int, ...] = ()  # ranks that have exited with 0, in order
    expects_hooks: bool = False  # the script has imported `supervise`
    stage: Stage | None = None  # as its watched trainers last told it, which needs no side thread
    saving: bool = False  # a script without hooks is to stop, and is writing its own checkpoint
    audit: Audit | None = None  # that `audited` answers
    audited: tuple[KeyDigests, ...] = ()
    notices: tuple[Cause, ...] = ()  # the trainers', until the ledger shows them
    protection: Protection | None = None

    def is_done(self, generation: int) -> bool:
        return self.trainers == "done" and self.generation == generation


class Halt(Struct, frozen=True):
    """Brings all ranks to one boundary: first they hold, then they finish the highest step."""

    id: str
    at: int | None = None
    ends_loop: bool = False  # for `run.stop()`; otherwise they flush


# The least that a timing covers.
WINDOW_STEPS = 5
WINDOW_S = 0.9


class Timing(Struct, frozen=True):
    """One rank's typical step over a window, in seconds. No two windows overlap."""

    serial: int
    rank: int
    step_s: float
    input_s: float
    forward_s: float
    backward_s: float
    other_s: float
    load: float = 0  # elements in its batches

    @property
    def own_s(self) -> float:
        """All but the waiting in collectives."""
        return self.input_s + self.forward_s + self.backward_s + self.other_s


class Sighting(Struct, frozen=True):
    """A stalled rank, as a thread of its own sees it."""

    rank: int
    collectives: tuple[tuple[str, int], ...]  # how many it has begun, by process group
    place: str


class Progress(Struct, frozen=True):
    """Of one trainer, or of all on a host."""

    step: int = 0
    step_s: float = 0
    snapshot_s: float = 0
    persist_every: int | None = None
    phase: str = ""
    stop_at: int | None = None  # the boundary after a call of `run.stop()`
    left: bool = False  # has left the `supervise` block
    halt_id: str = ""
    halt_at: int | None = None  # the boundary it holds at; None if it has not begun to train
    stage: Stage = "step"
    work: int = 0  # rises while a stalled rank visibly works
    sightings: tuple[Sighting, ...] = ()
    timing: Timing | None = None  # of a host's slowest rank
    at_prompt: bool = False  # a debugger waits for a person
    taken: tuple[SnapshotId, ...] | None = None  # the last few snapshots that no rank has missed
    begun: int = 0  # steps, by ranks that have not left the block of their own accord
    left_at: tuple[int, int] | None = None  # the step and rank of the first that has


ErrandKind = Literal["checkpoint", "stop", "stacks"]


class Errand(Struct, frozen=True):
    """What an operator asks of the coordinator, through any host of the job."""

    id: str
    kind: ErrandKind


class Findings(Struct, frozen=True):
    """What only the coordinator can know, for every host's status."""

    alerts: tuple[Cause, ...] = ()
    slowest: tuple[str, int, float] | None = None  # host, rank, and ratio to the other hosts
    spares: int = 0
    spells: tuple[Spell, ...] = ()  # for whoever coordinates next


class Keep(Struct, frozen=True):
    """Which snapshots must stay in memory: these three, and any newer that may yet complete."""

    complete: SnapshotId | None = None
    saving: SnapshotId | None = None
    void_through: SnapshotId | None = None
    sameness: Sameness = Sameness()  # travels along, as the next coordinator needs it too


class Report(Struct, frozen=True, tag=True):
    """From each host to the coordinator."""

    member: Member
    seq: int
    generation: int
    facts: HostFacts
    progress: Progress | None = None
    keep: Keep = Keep()
    leave: Cause | None = None
    eligible: bool = False  # agrees on the settings, and hears the coordinator
    cooling: bool = False
    reads_store: bool = True
    unreachable: tuple[str, ...] = ()
    gossip: Address | None = None
    hurry: bool = False  # `leave` does not wait for a boundary
    unfit: Unfit | None = None
    symptoms: str = ""
    ejection_paused: bool = False
    errand: Errand | None = None
    lost_touch: bool = False  # as any coordinator of this generation has said
    pardoned: bool = False  # an operator has undrained it since it was put out


class Directive(Struct, frozen=True, tag=True):
    """From the coordinator to each host."""

    generation: int
    keep: Keep = Keep()
    period: int | None = None
    halt: Halt | None = None
    stop: Literal["", "quit", "rescue"] = ""
    upload: UploadOrder | None = None
    note: str = ""
    abort: str = ""  # the job is over, and the store cannot record it
    resigned: bool = False  # the sender cannot use the store, so the next member is to lead
    gossip: Address | None = None
    stop_signal: str = ""  # set if the stop is planned, for trainers without hooks
    finished: bytes = b""  # see `ftd.core.leaving.Finishers`
    inspect: str = ""  # each new id asks for the trainers' stacks
    findings: Findings = Findings()
    answer: Stacks | None = None  # to this host's errand
    dismissed: bool = False  # an operator is stopping the job
    lost_touch: bool = False  # members were missing during the stop, though they may be back
    snapshot_at: int | None = None  # the step whose snapshot a due checkpoint waits for
    rescue_s: float = 0  # how long a rescue waits for a rank to finish its step
    overdue: Cause | None = None
    saving: bool = False  # as some host's facts say
    audit: Audit | None = None


class Push(Struct, frozen=True, tag=True):
    head: Record
    generation: Generation | None  # left out if the receiver has it


class Ping(Struct, frozen=True, tag=True):
    """Answered by the launcher itself, so that it works while a daemon is down."""


PeerMessage = Report | Directive | Push | Ping


class Exit(Struct, frozen=True):
    code: int
    message: str


class UnsavedSince(Struct, frozen=True):
    step: int  # the last that is saved
    at: float  # seconds after the launcher started


class Orders(Struct, frozen=True, tag=True):
    """What the daemon wants its launcher to be doing."""

    generation: int = -1
    trainers: Literal["run", "quit", "rescue"] = "quit"
    keep: Keep = Keep()
    upload: UploadOrder | None = None
    coordinating: bool = False
    note: str = ""
    exit: Exit | None = None
    checkup: int = 0  # each new number asks for a quick check of the host
    stop_signal: str = ""  # trainers without hooks get this, and time to save, before the kill
    watch: bool = False  # the job has stalled, so signs of work matter
    inspect: str = ""
    dismissed: bool = False
    rescue_s: float = 0
    overdue: Cause | None = None
    unsaved: UnsavedSince | None = None  # kept for the next daemon
    saving: bool = False  # on some host, so the signal waits on all
    audit: Audit | None = None


class Send(Struct, frozen=True, tag=True):
    to: Member
    message: PeerMessage


class Append(Struct, frozen=True, tag=True):
    after: int
    body: Body
    files: tuple[StoredFile, ...] = ()  # of a commit, whose manifest is written first


class Poll(Struct, frozen=True, tag=True):
    heartbeat: bool


class Contest(Struct, frozen=True, tag=True):
    """Post this claim, and read the others."""

    claim: Claim


class Received(Struct, frozen=True, tag=True):
    sender: str
    message: Report | Directive


class Probed(Struct, frozen=True, tag=True):
    nonce: str
    alive: bool  # False if the connection was refused; silence is no event


class Appended(Struct, frozen=True, tag=True):
    """The attempt is over. Its record, or the one that beat it, came first as a LedgerSeen."""

    error: str = ""
    hopeless: bool = False  # the commit's files are not all there


class Polled(Struct, frozen=True, tag=True):
    heartbeat: bytes | None = None
    error: str = ""


class Contested(Struct, frozen=True, tag=True):
    claims: tuple[Claim, ...] = ()
    error: str = ""


class LedgerSeen(Struct, frozen=True, tag=True):
    view: View


class Invocation(Struct, frozen=True):
    """What stays the same for the life of a launcher."""

    member: Member
    settings: Settings
    location: str
    first_seq: int  # an end recorded by then belongs to an earlier run
    start_from: "StartFrom | None" = None
    launch: Launch = Launch()


class StartFrom(Struct, frozen=True):
    snapshot: SnapshotId
    folder: str
    origin: str = ""


LauncherEvent = HostFacts | LedgerSeen | Received | Probed | Appended | Polled | Contested
LauncherOrder = Orders | Send | Append | Poll | Contest


class TrainerOrders(Struct, frozen=True, tag=True):
    period: int | None = None
    halt: Halt | None = None
    snapshot_at: int | None = None
    sameness: Sameness | None = None  # None from a daemon too old to compare ranks
