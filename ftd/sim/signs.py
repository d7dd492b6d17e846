"""What one host's trainers show the detectors: timings, and where they are when stalled."""

from typing import TYPE_CHECKING

from ftd.protocol.job.progress import WINDOW_S, WINDOW_STEPS, StallSample, Timing
from ftd.protocol.records import StackGroup

if TYPE_CHECKING:
    from ftd.sim.trainers import Trainers

STALLED_S = 1.0
STALLED_STEPS = 2
LOOK_S = 0.5
IN_COLLECTIVE = "train.py:30 in all_reduce"
IN_OWN_CODE = "train.py:20 in forward"


class Signs:
    def __init__(self, trainers: "Trainers") -> None:
        self._trainers, self._cluster = trainers, trainers.host.cluster
        self._timing: Timing | None = None
        self._window = trainers.step + 1, self._cluster.now  # a first step is never timed
        self._moved_at = self._cluster.now

    def step_finished(self) -> Timing | None:
        trainers, now = self._trainers, self._cluster.now
        self._moved_at = now
        if trainers.step - self._window[0] >= WINDOW_STEPS and now - self._window[1] >= WINDOW_S:
            self._window = trainers.step, now
            serial = self._timing.serial + 1 if self._timing else 1
            parts = [trainers.own_s * share for share in (0.1, 0.3, 0.55, 0.05)]
            self._timing = Timing(serial, trainers.ranks[0], trainers.world.step_s, *parts)
        return self._timing

    def watch(self) -> None:
        """The thread that reports on a stalled rank."""
        trainers = self._trainers
        if trainers.holds_gil or trainers.progress.left:
            return
        patience = max(STALLED_S, STALLED_STEPS * trainers.progress.step_s)
        due_in = self._moved_at + patience - self._cluster.now
        if due_in <= 0:
            seen = StallSample(trainers.ranks[0], (("0", trainers.collectives),), self._place())
            work = trainers.progress.work + trainers.is_working
            if (work, (seen,)) != (trainers.progress.work, trainers.progress.stall_samples):
                trainers.report(work=work, stall_samples=(seen,))
        trainers.later(max(due_in, LOOK_S), self.watch)

    def _place(self) -> str:
        return IN_COLLECTIVE if self._trainers.world.has(self._trainers) else IN_OWN_CODE

    def stacks(self) -> tuple[StackGroup, ...]:
        return (StackGroup(self._trainers.ranks, (self._place(),)),) if self._trainers.alive else ()
