"""When a job's next turn is due.

A turn is most of what a daemon costs, and each step brings a dozen messages that say only that it
went well. While all is calm they share turns; anything else gets one at once.
"""

from collections.abc import Hashable
from contextlib import AbstractContextManager

import trio
from msgspec.structs import replace

from ftd.core import timing
from ftd.core.job import Job
from ftd.protocol.job import Directive, Findings, HostFacts, Keep, Progress, Report

TURNS_PER_STEP = 3  # a snapshot takes as many to be called complete on every host
LONGEST_STEP_S = timing.PAUSE  # slower jobs are paced alike, or a rest would look like a pause


class Pacer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._gists: dict[Hashable, object] = {}
        self._rest = trio.CancelScope()
        self._began = trio.current_time()

    def begin_turn(self) -> float:
        self._rest, self._began = trio.CancelScope(), trio.current_time()
        return self._began

    def rest(self) -> AbstractContextManager[object]:
        """Cancelled when the next turn is due."""
        now, job = trio.current_time(), self._job
        idle_s = min(self._calm_step_s(now) / 2, job.local.stalls_in(now))
        self._due(now + max(job.tick, idle_s))
        return self._rest

    def hurry(self) -> None:
        self._rest.cancel()

    def heard(self, source: Hashable, message: object, now: float) -> None:
        gist = _gist(message)
        is_routine = gist is not None and self._gists.get(source) == gist
        self._gists[source] = gist
        if is_routine and (step_s := self._calm_step_s(now)):
            self._due(self._began + step_s / TURNS_PER_STEP)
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

    def forget(self) -> None:
        self._gists.clear()

    def _due(self, when: float) -> None:
        if when < self._rest.deadline:
            self._rest.deadline = when


def _gist(message: object) -> object:
    """Without what every step changes. None for a message that is always news."""
    match message:
        case Progress():
            return replace(message, step=0, step_s=0, snapshot_s=0, timing=None, stage="step")
        case HostFacts():
            return replace(message, holdings=())
        case Report(facts=facts, progress=progress):
            return replace(message, facts=_gist(facts), progress=_gist(progress), keep=Keep())
        case Directive():
            return replace(message, keep=Keep(), findings=Findings())
    return None
