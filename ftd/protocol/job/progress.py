"""Between a trainer and its daemon: progress goes up; the snapshot cadence and barriers down."""

from typing import Literal, get_args

from msgspec import Struct

from ftd.protocol.consistency import KnownDifferences
from ftd.protocol.job.in_place import Fitness, Park, Parked
from ftd.protocol.snapshots import SnapshotId
from ftd.protocol.wire_names import WIRE_NAMES

# In order of patience. A `first` step may compile; `phase` is also the time between loops.
Stage = Literal["step", "first", "start", "save", "phase", "left"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class StepBarrier(Struct, frozen=True):
    """Brings all ranks to one boundary: first they hold, then they finish the highest step."""

    id: str
    at: int | None = None
    ends_loop: bool = False  # for `run.stop()`; otherwise they flush
    parks: bool = False  # ranks report `Parked` there, for a change in place
    flushes: bool = True  # False where they only park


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


# A rank samples itself once its step has lasted for the longer of these.
STALLED_S, STALLED_STEPS = 1.0, 2
# Plain strings, so that a later release can add to them.
WAITS_FOR_NOTHING, WAITS_FOR_PEERS, WAITS_FOR_DEVICE = "nothing", "peers", "device"
WAITS_AT_BARRIER = "barrier"  # parked, or at the commit barrier: it has done its part


class StallSample(Struct, frozen=True):
    """Where a stalled rank is, as a side thread of its own sees it."""

    rank: int
    collectives: tuple[tuple[str, int], ...]  # how many it has begun, by process group
    place: str
    waits_for: str = ""  # empty until that is known


class Progress(Struct, frozen=True, rename=WIRE_NAMES):
    """Where one trainer is, or all the trainers of a host."""

    step: int = 0
    step_s: float = 0
    snapshot_s: float = 0
    persist_every: int | None = None
    phase: str = ""
    stop_at: int | None = None  # the boundary after a call of `run.stop()`
    left: bool = False  # has left the `supervise` block
    barrier_id: str = ""
    barrier_at: int | None = None  # the boundary it holds at; None if it has not begun to train
    stage: Stage = "step"
    work: int = 0  # rises while a stalled rank visibly works
    stall_samples: tuple[StallSample, ...] = ()
    timing: Timing | None = None  # of a host's slowest rank
    at_prompt: bool = False  # a debugger waits for a person
    taken: tuple[SnapshotId, ...] | None = None  # the last few snapshots that no rank has missed
    begun: int = 0  # steps, by ranks that have not left the block of their own accord
    left_at: tuple[int, int] | None = None  # the step and rank of the first that has
    resumed_at: int | None = None  # the step of the first call, if the script calls `heartbeat()`
    stride: int = 1  # steps from one such call to the next
    fitness: Fitness | None = None  # with `--in-place`
    parked: Parked | None = None

    @property
    def interval_s(self) -> float:
        """The typical time until `step` next changes."""
        return self.step_s * self.stride


class TrainerOrders(Struct, frozen=True, tag=True, rename=WIRE_NAMES):
    """What a trainer is to do at its coming step boundaries."""

    period: int | None = None
    barrier: StepBarrier | None = None
    snapshot_at: int | None = None
    known_differences: KnownDifferences | None = None  # None from a daemon too old to compare ranks
    serves_heartbeats: bool = False  # False from a daemon too old for `heartbeat()`
    park: Park | None = None
