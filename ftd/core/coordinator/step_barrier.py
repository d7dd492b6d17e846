"""The coordinator's side of bringing every rank to one step boundary."""

from collections.abc import Sequence

from ftd.protocol.job.progress import Progress, StepBarrier


class BarrierDriver:
    """For one generation."""

    def __init__(self, me: str, now: float) -> None:
        self.barrier: StepBarrier | None = None
        self.not_started = False  # some rank has yet to train, so a restart loses nothing
        self._me = me
        self._since = self._retry_at = now

    def update(
        self, wanted: bool, hosts: Sequence[Progress | None], hold_s: float, now: float
    ) -> None:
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
        elif self.barrier.at is None and now - self._since > hold_s:
            self.barrier, self._retry_at = None, now + hold_s
