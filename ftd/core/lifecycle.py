"""A job's state machine: its phases, and every legal transition between them.

Every change of hosts, planned or not, takes one path: the trainers stop, the coordinator appends
a new generation to the ledger, and new trainers start.

The coordinator (`ftd.core.coordinator.coordinator`) works out a `Trigger` on every turn and passes
it to `Lifecycle.advance`, which asserts that the table allows it. A ledger record ends a
generation, and `Lifecycle.check_record` holds that to the table too.

A phase is never stored or sent. Each generation starts as FORMING or RUNNING, and so does a
coordinator that takes over: its first turns find the phase again from the hosts' reports. That is
why no host has to stay up.

`scripts/lifecycle_diagram.py` writes the diagram and the table of docs/concepts.md from this file.
"""

from enum import Enum, auto
from typing import Literal, NamedTuple

from ftd.core.timing import ConditionTimer
from ftd.protocol.job.peers import Directive
from ftd.protocol.records import Ended, Generation, View


class Phase(Enum):
    """Each value says what the job is doing in that phase."""

    FORMING = "Too few hosts are ready, so no trainers run."
    RUNNING = "The trainers start up and train."
    HOLDING = "Each rank reports its next step boundary, and waits there."
    FLUSHING = "Each rank goes on to the highest of those boundaries, and takes a snapshot."
    BACKOFF = "A trainer has failed. The others get time to fail too, which shows who is to blame."
    QUITTING = "The trainers stop, with nothing left to save."
    RESCUING = "Surviving trainers save the last finished step if they can, and then stop."
    ENDING = "Every trainer has finished, and the last checkpoint is being committed."
    FINISHED = "The last checkpoint is committed."
    FAILED = "Trying again cannot help."
    STOPPED = "All hosts were asked to leave. The same command resumes the job."


TRAINING = (Phase.RUNNING, Phase.HOLDING, Phase.FLUSHING)
# Hosts act on an order to stop at once, so only a new generation leaves these phases.
STOPPING = (Phase.QUITTING, Phase.RESCUING)
# These follow from the members' reports, so they end if the member that reported it is lost.
_TENTATIVE = (Phase.BACKOFF, Phase.ENDING)
_LIVE = (*TRAINING, *_TENTATIVE)


class Trigger(Enum):
    """Why the phase changes. `TRANSITIONS` describes each."""

    ENOUGH_HOSTS = auto()
    TOO_FEW_HOSTS = auto()
    BARRIER_RAISED = auto()
    STEP_AGREED = auto()
    NOTHING_PENDING = auto()
    FLUSHED = auto()
    NOT_STARTED = auto()
    RANKS_DIFFER = auto()
    FAILURE_REPORTED = auto()
    TRAINER_FAILED = auto()
    HOST_LOST = auto()
    HANG = auto()
    LEAVES_NOW = auto()
    NO_BOUNDARY = auto()
    UNRECOVERABLE = auto()
    TRAINERS_DONE = auto()
    LAST_COMMIT = auto()
    ALL_LEFT = auto()
    GAVE_UP = auto()


class Transition(NamedTuple):
    sources: tuple[Phase, ...]
    target: Phase
    reason: str


TRANSITIONS = {
    # A new generation
    Trigger.ENOUGH_HOSTS: Transition(
        (Phase.FORMING, *STOPPING),
        Phase.RUNNING,
        "No trainers are left running, and enough hosts are ready for a new generation.",
    ),
    Trigger.TOO_FEW_HOSTS: Transition(
        (Phase.FORMING, *STOPPING),
        Phase.FORMING,
        "No trainers are left running, and the job is below its minimum of hosts.",
    ),
    # A planned change
    Trigger.BARRIER_RAISED: Transition(
        (Phase.RUNNING, *_TENTATIVE),
        Phase.HOLDING,
        "A host is to leave or join, an operator wants a checkpoint, or a rank calls `run.stop()`.",
    ),
    Trigger.STEP_AGREED: Transition(
        (Phase.HOLDING, *_TENTATIVE),
        Phase.FLUSHING,
        "Every rank has reported its boundary.",
    ),
    Trigger.NOTHING_PENDING: Transition(
        (Phase.HOLDING, Phase.FLUSHING, *_TENTATIVE),
        Phase.RUNNING,
        "The requested snapshot is taken, the change is called off, or a rank did not answer in "
        "time. Or the host that reported a failure or its end is lost.",
    ),
    Trigger.FLUSHED: Transition(
        (Phase.HOLDING, Phase.FLUSHING, *_TENTATIVE),
        Phase.QUITTING,
        "Every host holds the snapshot of the agreed step, so the change loses no work.",
    ),
    Trigger.NOT_STARTED: Transition(
        _LIVE,
        Phase.QUITTING,
        "A host is to leave or join, and there is no state to flush: a rank has not started "
        "training, or the script has no hooks.",
    ),
    # A fault
    Trigger.RANKS_DIFFER: Transition(
        _LIVE,
        Phase.QUITTING,
        "Ranks differ in state that they took to be equal, so the job goes back to a snapshot.",
    ),
    Trigger.FAILURE_REPORTED: Transition(
        (*TRAINING, Phase.ENDING),
        Phase.BACKOFF,
        "A trainer failed on a suspect host, or failed again without the job getting further.",
    ),
    Trigger.TRAINER_FAILED: Transition(
        _LIVE,
        Phase.RESCUING,
        "A trainer failed, and any back-off is over.",
    ),
    Trigger.HOST_LOST: Transition(
        _LIVE,
        Phase.RESCUING,
        "A member does not answer, and the job has stalled or a trainer has failed.",
    ),
    Trigger.HANG: Transition(
        _LIVE,
        Phase.RESCUING,
        "No step has finished within the hang limit.",
    ),
    Trigger.LEAVES_NOW: Transition(
        _LIVE,
        Phase.RESCUING,
        "A host cannot wait for a boundary: its hardware failed, or its drain was forced.",
    ),
    Trigger.NO_BOUNDARY: Transition(
        _LIVE,
        Phase.RESCUING,
        "A planned change ran out of time before its flush was complete.",
    ),
    Trigger.UNRECOVERABLE: Transition(
        _LIVE,
        Phase.RESCUING,
        "A replica keeps going wrong, or `--max-checkpoint-age` has passed. The job will fail.",
    ),
    # The end
    Trigger.TRAINERS_DONE: Transition(
        (*TRAINING, Phase.BACKOFF),
        Phase.ENDING,
        "Every trainer has finished.",
    ),
    Trigger.LAST_COMMIT: Transition(
        (Phase.ENDING,),
        Phase.FINISHED,
        "The state that the script ended with is committed.",
    ),
    Trigger.ALL_LEFT: Transition(
        (Phase.FORMING,),
        Phase.STOPPED,
        "Every remaining host got a signal or `ftd stop`, and the state is committed.",
    ),
    Trigger.GAVE_UP: Transition(
        (Phase.FORMING, Phase.ENDING, *STOPPING),
        Phase.FAILED,
        "Restarts do not help, too few hosts came in time, or the last state could not be saved.",
    ),
}

_BY_OUTCOME = {
    "finished": Trigger.LAST_COMMIT,
    "stopped": Trigger.ALL_LEFT,
    "failed": Trigger.GAVE_UP,
}


class Lifecycle:
    """The phase of one generation, as its coordinator sees it."""

    def __init__(self, generation: Generation) -> None:
        self.trigger = _trigger_of(generation)  # that led to the present phase
        self.phase = TRANSITIONS[self.trigger].target
        self.stop_timer = ConditionTimer()

    @property
    def is_stopping(self) -> bool:
        return self.phase in STOPPING

    @property
    def stop_order(self) -> Literal["", "quit", "rescue"]:
        """How the launchers are told to stop their trainers, if at all."""
        if self.phase is Phase.QUITTING:
            return "quit"
        return "rescue" if self.phase is Phase.RESCUING else ""

    def advance(self, trigger: Trigger, now: float) -> None:
        """Enters the trigger's phase, or stays in it. Asserts that the table allows that."""
        if (target := TRANSITIONS[trigger].target) is not self.phase:
            self._assert_legal(trigger)
            self.phase, self.trigger = target, trigger
        self.stop_timer.update(self.is_stopping, now)

    def check_record(self, record: Generation | Ended) -> None:
        """Asserts that the record may end the generation in its present phase.

        The phase does not change yet, since another host's record may reach the ledger first.
        """
        self._assert_legal(_trigger_of(record))

    def _assert_legal(self, trigger: Trigger) -> None:
        assert self.phase in TRANSITIONS[trigger].sources, (
            f"{trigger.name} is illegal in the phase {self.phase.name}"
        )


def _trigger_of(record: Generation | Ended) -> Trigger:
    if isinstance(record, Ended):
        return _BY_OUTCOME[record.outcome]
    return Trigger.ENOUGH_HOSTS if record.training else Trigger.TOO_FEW_HOSTS


def status_phase(view: View, directive: Directive | None) -> str:
    """The phase that `ftd status` shows. Any host can tell it, so it is coarser than `Phase`."""
    if view.state.status not in ("new", "open"):
        return view.state.status
    if view.generation is None or not view.generation.training:
        return "forming"
    if directive and directive.stop:
        return "stopping"
    return "flushing" if directive and directive.barrier else "running"
