"""When a job's next turn is due. The daemon and the simulator both follow this.

A turn is most of what a daemon costs, and each step brings a dozen messages that say only that it
went well. While all is calm they share turns; anything else gets one at once.
"""

import math
from collections.abc import Hashable

from msgspec.structs import replace

from ftd.core import timing
from ftd.core.job import Job
from ftd.protocol.job import (
    Directive,
    Findings,
    HostFacts,
    Keep,
    LauncherEvent,
    LedgerSeen,
    Progress,
    Received,
    Report,
)

TURNS_PER_STEP = 3  # a snapshot takes as many to be called complete on every host
LONGEST_STEP_S = timing.PAUSE  # slower jobs are paced alike, or a rest would look like a pause
_EACH_STEP = {
    **dict.fromkeys(("step", "step_s", "snapshot_s", "begun"), 0),
    "timing": None,
    "taken": None,
    "stage": "step",
}


def origin(event: LauncherEvent) -> tuple[Hashable, object]:
    """Who says it, and what. Each source's message replaces its last."""
    if isinstance(event, Received):
        return (hash(event.sender), type(event.message)), event.message
    return type(event), event


class Turns:
    def __init__(self, job: Job, now: float) -> None:
        self.due = now
        self._job = job
        self._gists: dict[Hashable, object] = {}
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
        if isinstance(message, LedgerSeen):
            self._gists.clear()  # of hosts that have gone
        gist = _gist(message)
        is_routine = gist is not None and self._gists.get(source) == gist
        self._gists[source] = gist
        if is_routine and (step_s := self._calm_step_s(now)):
            self.due = min(self.due, self._began + step_s / TURNS_PER_STEP)
        else:
            self.hurry()

    def _calm_step_s(self, now: float) -> float:
        """The time of a step while the job does nothing but train, and otherwise 0."""
        job = self._job
        progress, directive = job.local.progress, job.directive
        if not progress or not directive or directive.halt or directive.stop or progress.left:
            return 0
        if job.facts.trainers != "running" or job.facts.failure or job.local.is_stalled(now):
            return 0
        return min(job.local.step_s, LONGEST_STEP_S)


def _gist(message: object) -> object:
    """Without what every step changes. None for a message that is always news."""
    match message:
        case Progress():
            return replace(message, **_EACH_STEP)
        case HostFacts():
            return replace(message, holdings=())
        case Report(facts=facts, progress=progress):
            return replace(message, facts=_gist(facts), progress=_gist(progress), keep=Keep())
        case Directive():
            return replace(message, keep=Keep(), findings=Findings())
    return None
