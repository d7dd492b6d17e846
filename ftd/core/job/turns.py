"""When a job's next turn is due. The daemon and the simulator both follow this.

A turn is most of what a daemon costs, and each step brings a dozen messages that say only that it
went well. While all is calm they share turns; anything else gets one at once.
"""

import math
from collections.abc import Hashable

from msgspec.structs import replace

from ftd.core import timing
from ftd.core.job.events import Event, TrainerReported
from ftd.core.job.job import Job
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.launcher import LedgerSeen, Received
from ftd.protocol.job.peers import Directive, Findings, Report, Retention
from ftd.protocol.job.progress import Progress

TURNS_PER_STEP = 3  # a snapshot takes as many to be called complete on every host
LONGEST_STEP_S = timing.PAUSE_S  # slower jobs are paced alike, or a rest would look like a pause
_EACH_STEP = {
    **dict.fromkeys(("step", "step_s", "snapshot_s", "begun", "stride"), 0),
    "timing": None,
    "taken": None,
    "stage": "step",
}


def origin(event: Event) -> tuple[Hashable, object]:
    """Returns an event's source and its message. Each source's message replaces its last."""
    if isinstance(event, Received):
        return (hash(event.sender), type(event.message)), event.message
    if isinstance(event, TrainerReported):
        return event.local_rank, event.progress
    return type(event), event


class Turns:
    """Keeps `due`, the time of the job's next turn."""

    def __init__(self, job: Job, now: float) -> None:
        self.due = now
        self._job = job
        self._stable: dict[Hashable, object] = {}
        self._began = now

    def begin(self, now: float) -> None:
        self.due, self._began = math.inf, now

    def end(self, now: float) -> None:
        job = self._job
        idle_s = min(self._calm_step_s(now) / 2, job.local.stalls_in(now))
        self.due = min(self.due, now + max(job.tick, idle_s))

    def hurry(self) -> None:
        self.due = -math.inf

    def heard(self, source: Hashable, message: object, now: float) -> None:
        """Brings the turn forward: at once for news, and a little for routine."""
        if isinstance(message, LedgerSeen):
            self._stable.clear()  # of hosts that have gone
        stable = _stable_fields(message)
        is_routine = stable is not None and self._stable.get(source) == stable
        self._stable[source] = stable
        if is_routine and (step_s := self._calm_step_s(now)):
            self.due = min(self.due, self._began + step_s / TURNS_PER_STEP)
        else:
            self.hurry()

    def _calm_step_s(self, now: float) -> float:
        """The time of a step while the job does nothing but train, and otherwise 0."""
        job = self._job
        progress, directive = job.local.progress, job.directive
        if not progress or not directive or directive.barrier or directive.stop or progress.left:
            return 0
        if directive.park or job.local.first_parked:
            return 0
        if job.facts.trainers != "running" or job.facts.failure or job.local.is_stalled(now):
            return 0
        return min(job.local.step_s, LONGEST_STEP_S)


def _stable_fields(message: object) -> object:
    """Returns the message without what every step changes, or None if it is always news."""
    match message:
        case Progress():
            return replace(message, **_EACH_STEP)
        case HostFacts():
            return replace(message, holdings=())
        case Report(facts=facts, progress=progress):
            return replace(
                message,
                facts=_stable_fields(facts),
                progress=_stable_fields(progress),
                retention=Retention(),
            )
        case Directive():
            return replace(message, retention=Retention(), findings=Findings())
    return None
