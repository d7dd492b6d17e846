"""Stops working trainers for a host that leaves or joins, without losing a step.

A step barrier brings all ranks to one boundary, where they flush a snapshot. Only when every host
holds that snapshot are the trainers told to quit. A script that calls `heartbeat()` saves by itself
at that boundary, and is waited for instead. For a change in place the ranks park there, and flush
only if somebody has to load.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from ftd.core.coordinator.in_place.outlook import Outlook
from ftd.core.coordinator.in_place.survivors import parked_of
from ftd.core.coordinator.leaving import boundary_patience, start_up_patience
from ftd.core.coordinator.own_checkpoints import OwnSaveWait
from ftd.core.coordinator.step_barrier import BarrierDriver
from ftd.core.lifecycle import Transition
from ftd.core.membership.roll_call import RollCall
from ftd.core.membership.selection import Arrivals
from ftd.core.timing import ConditionTimer
from ftd.protocol.job.peers import Report
from ftd.protocol.job.progress import StepBarrier


class PlannedChanges:
    """Raises the step barrier when one is wanted, and times each wait, for one generation."""

    def __init__(self, me: str, arrivals: Arrivals, now: float) -> None:
        self.note = ""
        self.own_save = OwnSaveWait()
        self._arrivals = arrivals
        self._parks, self._flushes = False, True
        self._barrier_driver = BarrierDriver(me, now)
        self._starting = ConditionTimer()  # a change waits for the script's start-up
        self._leaving = ConditionTimer()  # a host waits to leave
        self._flushed = ConditionTimer()  # some rank has flushed, and waits for the rest

    @property
    def barrier(self) -> StepBarrier | None:
        barrier = self._barrier_driver.barrier
        if barrier is None or barrier.ends_loop or not self._parks:
            return barrier
        return replace(barrier, parks=True, flushes=self._flushes)

    @property
    def awaits_members(self) -> bool:
        """Whether a change is held up until every member has answered."""
        return self._leaving.running or self._flushed.running or self.own_save.step is not None

    def paused(self) -> None:
        for timer in (self._starting, self._leaving, self._flushed):
            timer.reset()
        self.own_save.paused()

    def update(
        self,
        roll: RollCall,
        leaving: Sequence[Report],
        wants_snapshot: bool,
        outlook: Outlook,
        now: float,
    ) -> Transition | None:
        """Returns the transition that stops or parks the trainers, or None while they go on."""
        members, number = roll.generation.members, roll.generation.number
        is_agreed = self.barrier is not None and self.barrier.at is not None
        if self.own_save.step is not None or (roll.own_checkpoints and is_agreed):
            return self._await_own_save(roll, leaving, now)
        changing = self._is_growing(roll, now) or bool(leaving) or outlook.parks
        if self._awaits_start_up(roll, leaving, changing, now) or outlook.waits:
            changing, leaving = False, ()
        self._parks, self._flushes = changing and outlook.parks, outlook.flushes or wants_snapshot
        self._leaving.update(bool(leaving), now)
        progress = {report.member.nonce: report.progress for report in roll.present}
        finishing = any(report.facts.is_done(number) for report in roll.present)
        self._barrier_driver.update(
            (changing or wants_snapshot) and not finishing,
            [progress.get(member.nonce) for member in members],
            roll.pace.barrier_timeout,
            now,
        )
        barrier, flushed = self.barrier, None
        if barrier is not None and barrier.at is not None and not barrier.ends_loop:
            # Ranks with gradients pending go on to a later boundary.
            finals = (s for s in roll.inventory if s.final and s.generation == number)
            latest = max((s for s in finals if s.step >= barrier.at), default=None)
            flushed = roll.inventory[latest] if latest else None
            is_flushed = flushed and flushed.whole and flushed.shared_copies == len(members)
            if changing and is_flushed and not barrier.parks:
                return Transition.FLUSHED
            is_held = barrier.parks and all(map(parked_of, roll.present))
            if is_held and (is_flushed or not barrier.flushes):
                return Transition.ALL_HELD
        # Trainers that are being handed over hold steps that no snapshot has.
        if changing and self._barrier_driver.not_started and not roll.generation.in_place:
            return Transition.NOT_STARTED
        self._flushed.update(flushed is not None, now)
        if flushed is not None:
            is_late = self._flushed.elapsed(now) > roll.pace.flush
        else:
            is_late = self._leaving.elapsed(now) > boundary_patience(leaving, roll.pace.flush)
        return Transition.NO_BOUNDARY if is_late else None

    def _await_own_save(
        self, roll: RollCall, leaving: Sequence[Report], now: float
    ) -> Transition | None:
        """Keeps the barrier up until the script has saved, even if the change is called off.

        Some rank may have been told to save already, and would wait for the others for ever.
        """
        self._leaving.update(bool(leaving), now)
        if (step := self.own_save.step) is None:
            is_late = self._leaving.elapsed(now) > boundary_patience(leaving, roll.pace.flush)
            return Transition.NO_BOUNDARY if is_late else None
        self.note = f"waiting for the script to save at step {step} and exit"
        if self.barrier is None or self.barrier.at is None:
            self._barrier_driver.insist(step, now)
            return None
        if self.own_save.is_over(roll):
            return Transition.FLUSHED
        return Transition.NO_BOUNDARY if self.own_save.gives_up(roll, leaving, now) else None

    def _is_growing(self, roll: RollCall, now: float) -> bool:
        """Whether spares would make the job larger, and no more are about to arrive."""
        self._arrivals.update(roll.spares, now)
        members = len(roll.generation.members)
        size = len(roll.next_members()) if roll.spares and len(roll.present) == members else 0
        return size > members and (
            size == roll.settings.nnodes[1]
            or self._arrivals.settled(roll.pace.join_window, now)
            or self.barrier is not None
        )

    def _awaits_start_up(
        self, roll: RollCall, leaving: Sequence[Report], changing: bool, now: float
    ) -> bool:
        """Whether the change waits for the script's start-up, which a kill may leave half done.

        A join also waits for the first step, so that joins alone never keep a job from training.
        """
        facts = [report.facts for report in roll.present]
        if leaving:
            starting = not all(f.attached and f.generation == roll.generation.number for f in facts)
        else:
            starting = roll.reached == roll.generation.start_step
        starting &= roll.hooked or any(f.expects_hooks for f in facts)
        self._starting.update(changing and starting, now)
        awaits = (
            changing and starting and self._starting.elapsed(now) < start_up_patience(roll, leaving)
        )
        self.note = "the change of hosts waits for the script's start-up to end" * (
            awaits and roll.generation.in_place is None
        )
        return awaits
