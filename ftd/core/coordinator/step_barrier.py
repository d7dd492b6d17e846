"""Brings every rank to one step boundary, without adding a collective to the step.

It takes two rounds. First each rank reports the next boundary that it has not passed, and holds
there. Then all are told the highest of those, and train on to it. No rank can be past that step, so
none is left alone in a collective. A rank's side is `ftd.core.checkpoint.boundary.BarrierHold`.
"""

from collections.abc import Sequence

from ftd.protocol.job.progress import Progress, StepBarrier


class BarrierDriver:
    """Runs the two rounds, for one generation."""

    def __init__(self, me: str, now: float) -> None:
        self.barrier: StepBarrier | None = None
        self.not_started = False  # some rank has yet to train, so a restart loses nothing
        self._me = me
        self._since = self._retry_at = now

    def insist(self, step: int, now: float) -> None:
        """Leads to a barrier at `step`, where ranks are saving on an earlier coordinator's word."""
        if self.barrier is None:
            self.barrier = StepBarrier(f"{self._me}@{now:.6f}")
        elif self.barrier.at is None:
            self.barrier = StepBarrier(self.barrier.id, step)

    def update(
        self, wanted: bool, hosts: Sequence[Progress | None], timeout_s: float, now: float
    ) -> None:
        """Raises, advances or drops `barrier`.

        `hosts` has each member's progress, if known. A first round that times out is dropped for as
        long again, so that one silent rank cannot hold the others for good.
        """
        stop_wanted = any(progress and progress.stop_at is not None for progress in hosts)
        # Once a rank has left its block, the job is about to finish, and is best left to.
        left = any(progress and progress.left for progress in hosts)
        if not stop_wanted and (left or not wanted):
            self.barrier, self.not_started = None, False
            return
        if self.barrier is None:
            if now >= self._retry_at:
                self.barrier, self._since = StepBarrier(f"{self._me}@{now:.6f}"), now
            return
        answers = [p for p in hosts if p and p.barrier_id == self.barrier.id]
        boundaries = [p.barrier_at for p in answers if p.barrier_at is not None]
        if len(boundaries) < len(answers) and not stop_wanted:
            self.not_started = True
        elif len(boundaries) == len(hosts):
            self.barrier = StepBarrier(self.barrier.id, max(boundaries), ends_loop=stop_wanted)
        elif self.barrier.at is None and now - self._since > timeout_s:
            self.barrier, self._retry_at = None, now + timeout_s
