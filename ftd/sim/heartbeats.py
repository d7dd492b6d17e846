"""Trainers whose script keeps its own checkpoints, and calls `heartbeat()`."""

from typing import Any

from ftd.core.checkpoint.boundary import BoundaryAction
from ftd.protocol.job.facts import OwnSave
from ftd.protocol.job.progress import Progress
from ftd.sim.buffers import SimBuffers
from ftd.sim.machine import Machine
from ftd.sim.trainers import HELD_POLL_S, SimTrainers
from ftd.sim.world import World


class HeartbeatTrainers(SimTrainers):
    """Steps like `SimTrainers`, but takes no snapshot, and saves and exits at a barrier."""

    def __init__(self, host: Machine, buffers: SimBuffers, world: World) -> None:
        super().__init__(host, buffers, world)
        assert self.script.own is not None
        self.own = self.script.own
        self.step = self._beat_at = self.own.step * self.own.resumes
        if len(world.trainers) == 1:
            world.start = world.reached = self.step
        self.progress = Progress(
            self.step, stage="first", resumed_at=self.step, stride=self.own.stride
        )
        self._window = self.step + 1, host.cluster.now
        self._told_at: int | None = None

    def report(self, urgent: bool = False, **changes: Any) -> None:
        """Reports the step of the last heartbeat, as the daemon learns of no other."""
        if self.step - self._beat_at >= self.own.stride:
            self._beat_at = self.step
        step, self.step = self.step, self._beat_at
        super().report(urgent, **changes)
        self.step = step

    def _reach_boundary(self) -> None:
        if self.own.every and self.step % self.own.every == 0 and self.step > self.world.start:
            self.own.step = self.step
        if self.step >= self.script.steps:
            self._run_epilogue()
        elif self.step != self._beat_at:
            self._begin_step()
        elif self._told_at is not None:
            self.host.tell(own_save=OwnSave(self._told_at, "ignored"))
            self._begin_step()
        else:
            self._arrive()

    def _arrive(self) -> None:
        action = self._hold.beat(self.step, self._cluster.now)
        was_held, self._is_held = self._is_held, action is None
        if action is BoundaryAction.GO:
            self._begin_step()
        elif action is BoundaryAction.FLUSH:
            self._save()
        elif not was_held:
            self.later(HELD_POLL_S, self._keep_polling)

    def _save(self) -> None:
        self._told_at = self.step
        self.report(urgent=True, stage="save")
        self.host.tell(own_save=OwnSave(self.step))
        if not self.own.obeys:
            self._begin_step()
        elif self.own.together or 0 in self.ranks:
            self.is_working = self.own.save_works
            self.later(self.own.save_s, self._end_save)
        else:
            self._exit_as_told()

    def _end_save(self) -> None:
        def commit() -> None:
            self.own.step = self.step
            self._exit_as_told()

        self.is_working = False
        if self.own.together:
            self._join(commit)
        else:
            commit()

    def _exit_as_told(self) -> None:
        self.flushed = True
        self.end()
        self.host.tell(own_save=OwnSave(self.step, "saved"), exited=self.ranks)

    def _can_rescue(self) -> bool:
        return False
