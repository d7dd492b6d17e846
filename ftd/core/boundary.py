"""A rank's rules at a step boundary: whether it takes a snapshot, and whether it may go on.

The hooks and the simulator both call these.
"""

import enum

from ftd.protocol.job import Halt, TrainerOrders
from ftd.protocol.snapshots import SnapshotId

HOLD_WITHOUT_DAEMON_S = 10.0
# For the other hosts to seal an earlier snapshot, and for the coordinator to let go of one.
COMPLETION_S = 3.0
SLOWEST_COPY = 50e6  # bytes a second
MUST_SNAPSHOT_S = 900.0
TAKEN_LISTED = 4  # one more than a rank has slots


class Verdict(enum.Enum):
    GO = enum.auto()
    FLUSH = enum.auto()
    END_LOOP = enum.auto()


class Hold:
    """A rank's side of a halt."""

    def __init__(self, step: int, now: float) -> None:
        self.boundary = step  # the first that this rank has not passed
        self.stopping = False  # it has called `run.stop()`
        self._halt: Halt | None = None
        self._put_off = 0  # the flush, to this boundary
        self._orphaned_at: float | None = now  # since when there have been no orders

    def obey(self, halt: Halt | None) -> bool:
        """Returns whether the halt is new, and so is to be answered with `boundary`."""
        is_new = halt is not None and halt.id != (self._halt and self._halt.id)
        self._halt, self._orphaned_at = halt, None
        self._put_off = 0 if is_new else self._put_off
        return is_new

    def orphan(self, now: float) -> None:
        """The daemon has gone."""
        if self._orphaned_at is None:
            self._orphaned_at = now

    def arrive(self, step: int, flushed: bool, now: float, savable: bool = True) -> Verdict | None:
        """None for as long as the rank is held. All ranks must agree on what is `savable`."""
        verdict = self._verdict(step, flushed, now)
        if verdict is Verdict.FLUSH and not savable:
            verdict, self._put_off = Verdict.GO, step + 1
        if verdict is Verdict.GO:
            self.boundary = step + 1
        return verdict

    def _verdict(self, step: int, flushed: bool, now: float) -> Verdict | None:
        halt = self._halt
        if halt is not None and halt.at is not None:
            at = max(halt.at, self._put_off)
            if step < at:
                return Verdict.GO
            if step == at and halt.ends_loop:
                return Verdict.END_LOOP
            if step == at and not flushed and not self.stopping:
                return Verdict.FLUSH
        if self._orphaned_at is not None and now - self._orphaned_at > HOLD_WITHOUT_DAEMON_S:
            self._halt = None
            return Verdict.GO
        return None if halt is not None or self.stopping else Verdict.GO


class Need(enum.Enum):
    """How long a snapshot waits for a slot."""

    IF_FREE = enum.auto()
    SOON = enum.auto()
    MUST = enum.auto()

    def patience(self, size: int, longest_step_s: float, outgrown: bool) -> float:
        """Slots come free once the latest rank has reached an earlier boundary.

        `outgrown` is whether one is free but too small, so that a new one only has to be made.
        """
        if self is Need.IF_FREE and not outgrown:
            return 0
        least = MUST_SNAPSHOT_S if self is Need.MUST else COMPLETION_S
        return least + longest_step_s + size / SLOWEST_COPY


class Schedule:
    """Which boundaries of one generation a rank snapshots at, and which it did."""

    def __init__(self, start: int, snapshot_every: int | None, persist_every: int | None) -> None:
        self.taken: tuple[SnapshotId, ...] = ()
        self._start = self._passed = start
        self._snapshot_every, self._persist_every = snapshot_every, persist_every
        self._starved = False  # the last wait for a slot was in vain
        self._owed: Need | None = None

    def need(
        self, step: int, orders: TrainerOrders, ends_loop: bool = False, savable: bool = True
    ) -> Need | None:
        """A snapshot that falls due where nothing can be saved is taken at the next chance."""
        needs = filter(None, (self._owed, self._due(step, orders, ends_loop)))
        need = max(needs, key=lambda need: need.value, default=None)
        self._owed = None if savable else need
        return need if savable else None

    def _due(self, step: int, orders: TrainerOrders, ends_loop: bool) -> Need | None:
        if step <= self._passed:
            return None
        # Early, so that state which cannot be saved fails now, and so that buffers exist.
        if self._passed == self._start:
            return Need.MUST
        if step == orders.snapshot_at:
            return Need.SOON
        if any(n and step % n == 0 for n in (self._snapshot_every, self._persist_every)):
            return Need.IF_FREE if self._starved else Need.SOON
        is_regular = not self._snapshot_every and orders.period and step % orders.period == 0
        # Long work may follow a loop, with no boundary at which a host could flush.
        return Need.IF_FREE if is_regular or ends_loop else None

    def tried(self, snapshot: SnapshotId, taken: bool) -> None:
        self._passed, self._starved = snapshot.step, not taken
        if taken:
            self.taken = (*self.taken, snapshot)[-TAKEN_LISTED:]
