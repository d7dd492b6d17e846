"""A rank's rules at a step boundary: whether it takes a snapshot, and whether it may go on.

A boundary is the moment between two steps, and the only one at which the state is consistent. The
hooks and the simulator both call these rules, so the simulator tests the real ones.
"""

import enum

from ftd.protocol.job.progress import StepBarrier, TrainerOrders
from ftd.protocol.snapshots import SnapshotId

HOLD_WITHOUT_DAEMON_S = 10.0
# For the other hosts to seal an earlier snapshot, and for the coordinator to let go of one.
COMPLETION_S = 3.0
SLOWEST_COPY = 50e6  # bytes a second
MUST_SNAPSHOT_S = 900.0
TAKEN_LISTED = 4  # one more than a rank has slots


class BoundaryAction(enum.Enum):
    """What a rank does at a boundary: go on, take a final snapshot, or end its loop."""

    GO = enum.auto()
    FLUSH = enum.auto()
    END_LOOP = enum.auto()


class BarrierHold:
    """Holds a rank at a boundary while a step barrier is up.

    The coordinator's side is `BarrierDriver`. A rank that loses its daemon is released after a
    while, since a daemon's death must not stop training.
    """

    def __init__(self, step: int, now: float) -> None:
        self.boundary = step  # the first that this rank has not passed
        self.stopping = False  # it has called `run.stop()`
        self._barrier: StepBarrier | None = None
        self._put_off = 0  # the flush, to this boundary
        self._orphaned_at: float | None = now  # since when there have been no orders

    def obey(self, barrier: StepBarrier | None) -> bool:
        """Returns whether the barrier is new, and so is to be answered with `boundary`."""
        is_new = barrier is not None and barrier.id != (self._barrier and self._barrier.id)
        self._barrier, self._orphaned_at = barrier, None
        self._put_off = 0 if is_new else self._put_off
        return is_new

    def orphan(self, now: float) -> None:
        """Notes that the connection to the daemon is lost."""
        if self._orphaned_at is None:
            self._orphaned_at = now

    def arrive(
        self, step: int, flushed: bool, now: float, savable: bool = True
    ) -> BoundaryAction | None:
        """Returns what to do at this boundary, or None for as long as the rank is held.

        If the state is not `savable`, the flush moves to the next boundary. All ranks must agree on
        that.
        """
        action = self._action(step, flushed, now)
        if action is BoundaryAction.FLUSH and not savable:
            action, self._put_off = BoundaryAction.GO, step + 1
        if action is BoundaryAction.GO:
            self.boundary = step + 1
        return action

    def beat(self, step: int, now: float) -> BoundaryAction | None:
        """Like `arrive`, for `heartbeat()`, whose steps may skip numbers.

        The flush is at the first step from the agreed one on. A rank that has missed it goes on, as
        it would save alone at any later step.
        """
        at = self._barrier.at if self._barrier else None
        if at is not None and self.boundary <= at <= step:
            self.boundary = step
            return BoundaryAction.FLUSH
        action = self._action(step, False, now) if at is None else BoundaryAction.GO
        if action is BoundaryAction.GO:
            self.boundary = step + 1
        return action

    def _action(self, step: int, flushed: bool, now: float) -> BoundaryAction | None:
        barrier = self._barrier
        if barrier is not None and barrier.at is not None:
            at = max(barrier.at, self._put_off)
            if step < at:
                return BoundaryAction.GO
            if step == at and barrier.ends_loop:
                return BoundaryAction.END_LOOP
            if step == at and not flushed and not self.stopping:
                return BoundaryAction.FLUSH
        if self._orphaned_at is not None and now - self._orphaned_at > HOLD_WITHOUT_DAEMON_S:
            self._barrier = None
            return BoundaryAction.GO
        return None if barrier is not None or self.stopping else BoundaryAction.GO


class SnapshotNeed(enum.Enum):
    """How much a snapshot matters, and so how long it waits for a free slot."""

    IF_FREE = enum.auto()
    SOON = enum.auto()
    MUST = enum.auto()

    def patience(self, size: int, longest_step_s: float, outgrown: bool) -> float:
        """Returns the seconds to wait for a slot.

        Slots come free once the slowest rank has reached an earlier boundary. `outgrown` is whether
        one is free but too small, so that a new one only has to be made.
        """
        if self is SnapshotNeed.IF_FREE and not outgrown:
            return 0
        least = MUST_SNAPSHOT_S if self is SnapshotNeed.MUST else COMPLETION_S
        return least + longest_step_s + size / SLOWEST_COPY


class SnapshotSchedule:
    """Chooses the boundaries at which a rank takes a snapshot, and lists the last ones taken.

    The choice depends only on the step and on the coordinator's orders, so ranks agree on it
    without a collective.
    """

    def __init__(self, start: int, snapshot_every: int | None, persist_every: int | None) -> None:
        self.taken: tuple[SnapshotId, ...] = ()
        self._start = self._passed = start
        self._snapshot_every, self._persist_every = snapshot_every, persist_every
        self._starved = False  # the last wait for a slot was in vain
        self._owed: SnapshotNeed | None = None

    def need(
        self, step: int, orders: TrainerOrders, ends_loop: bool = False, savable: bool = True
    ) -> SnapshotNeed | None:
        """Returns how much a snapshot is needed at this boundary, or None if none is due.

        One that falls due where nothing can be saved is taken at the next chance.
        """
        needs = filter(None, (self._owed, self._due(step, orders, ends_loop)))
        need = max(needs, key=lambda need: need.value, default=None)
        self._owed = None if savable else need
        return need if savable else None

    def _due(self, step: int, orders: TrainerOrders, ends_loop: bool) -> SnapshotNeed | None:
        if step <= self._passed:
            return None
        # Early, so that state which cannot be saved fails now, and so that buffers exist.
        if self._passed == self._start:
            return SnapshotNeed.MUST
        if step == orders.snapshot_at:
            return SnapshotNeed.SOON
        if any(n and step % n == 0 for n in (self._snapshot_every, self._persist_every)):
            return SnapshotNeed.IF_FREE if self._starved else SnapshotNeed.SOON
        is_regular = not self._snapshot_every and orders.period and step % orders.period == 0
        # Long work may follow a loop, with no boundary at which a host could flush.
        return SnapshotNeed.IF_FREE if is_regular or ends_loop else None

    def owe(self, need: SnapshotNeed) -> None:
        """Makes one fall due at the next boundary. All ranks must call it at the same one."""
        self._owed = self._owed or need

    def dropped(self, snapshot: SnapshotId) -> None:
        """Takes back one that could not be sealed, so that no checkpoint waits for it."""
        self.taken = tuple(taken for taken in self.taken if taken != snapshot)

    def tried(self, snapshot: SnapshotId, taken: bool) -> None:
        self._passed, self._starved = snapshot.step, not taken
        if taken:
            self.taken = (*self.taken, snapshot)[-TAKEN_LISTED:]
