"""When trainers that work are stopped for a planned change: a host that leaves or joins."""

from collections.abc import Sequence
from typing import Literal

from ftd.core.coordinator.leaving import boundary_patience, start_up_patience
from ftd.core.coordinator.step_barrier import BarrierDriver
from ftd.core.membership.roll_call import RollCall
from ftd.core.membership.selection import Arrivals
from ftd.core.timers import ConditionTimers
from ftd.protocol.job.peers import Report
from ftd.protocol.job.progress import StepBarrier


class PlannedChanges:
    """For one generation."""

    def __init__(self, me: str, arrivals: Arrivals, now: float) -> None:
        self.note = ""
        self.ran_out = False  # no boundary came in time
        self._arrivals = arrivals
        self._barrier_driver = BarrierDriver(me, now)
        self._timers = ConditionTimers()

    @property
    def barrier(self) -> StepBarrier | None:
        return self._barrier_driver.barrier

    @property
    def awaits_members(self) -> bool:
        return "leaving" in self._timers or "parked" in self._timers

    def paused(self) -> None:
        self._timers.clear()

    def update(
        self, roll: RollCall, leaving: Sequence[Report], wants_snapshot: bool, now: float
    ) -> Literal["", "quit", "rescue"]:
        """Returns how the trainers are to stop, once they are."""
        members, number = roll.generation.members, roll.generation.number
        changing = self._is_growing(roll, now) or bool(leaving)
        if self._awaits_start_up(roll, leaving, changing, now):
            changing, leaving = False, ()
        leaving_for = self._timers.lasted("leaving", bool(leaving), now)
        progress = {report.member.nonce: report.progress for report in roll.present}
        finishing = any(report.facts.is_done(number) for report in roll.present)
        self._barrier_driver.update(
            (changing or wants_snapshot) and not finishing,
            [progress.get(member.nonce) for member in members],
            roll.pace.hold,
            now,
        )
        barrier, parked = self.barrier, False
        if barrier is not None and barrier.at is not None and not barrier.ends_loop:
            # Ranks with gradients pending go on to a later boundary.
            finals = (s for s in roll.inventory if s.final and s.generation == number)
            latest = max((s for s in finals if s.step >= barrier.at), default=None)
            flushed = roll.inventory[latest] if latest else None
            parked = flushed is not None
            if changing and flushed and flushed.whole and flushed.shared_copies == len(members):
                return "quit"
        if changing and self._barrier_driver.not_started:
            return "quit"
        self.ran_out = self._timers.lasted("parked", parked, now) > roll.pace.flush or (
            not parked and leaving_for > boundary_patience(leaving, roll.pace.flush)
        )
        return "rescue" if self.ran_out else ""

    def _is_growing(self, roll: RollCall, now: float) -> bool:
        self._arrivals.update(roll.spares, now)
        members = len(roll.generation.members)
        size = len(roll.next_members()) if roll.spares and len(roll.present) == members else 0
        return size > members and (
            size == roll.view.state.settings.nnodes[1]
            or self._arrivals.settled(roll.pace.join_window, now)
            or self.barrier is not None
        )

    def _awaits_start_up(
        self, roll: RollCall, leaving: Sequence[Report], changing: bool, now: float
    ) -> bool:
        """A join also waits for the first step, so that joins alone never keep a job from one."""
        facts = [report.facts for report in roll.present]
        if leaving:
            starting = not all(f.attached and f.generation == roll.generation.number for f in facts)
        else:
            starting = roll.reached == roll.generation.start_step
        starting &= roll.hooked or any(f.expects_hooks for f in facts)
        waited_s = self._timers.lasted("starting", changing and starting, now)
        awaits = 0 <= waited_s < start_up_patience(roll, leaving)
        self.note = "the change of hosts waits for the script's start-up to end" * awaits
        return awaits
