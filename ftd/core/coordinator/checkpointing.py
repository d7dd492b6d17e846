"""Sees to it that work reaches the store.

It sets the cadence of snapshots, asks for one when a checkpoint is due, and finds the reason when a
checkpoint is late. Without that request, a tight snapshot budget could put a checkpoint off for
ever.
"""

from collections.abc import Sequence

from ftd.core.checkpoint.cadence import snapshot_period
from ftd.core.checkpoint.completion import SnapshotCompletion, SnapshotRequest
from ftd.core.coordinator.ledger_writer import LedgerWriter
from ftd.core.detection.overdue import Due, UnsavedWork
from ftd.core.incidents import rank_span
from ftd.core.membership.roll_call import RollCall
from ftd.protocol.job.peers import Report
from ftd.protocol.job.progress import Progress
from ftd.protocol.records import View

HOSTS_NAMED = 4
RANKS_NAMED = 64


class Checkpointing:
    """Updates the snapshot period, the due checkpoint and the overdue warning on each turn."""

    def __init__(self, ledger_writer: LedgerWriter, unsaved: UnsavedWork, view: View) -> None:
        self.period: int | None = None
        self.due: Due | None = None
        self._ledger_writer, self._unsaved = ledger_writer, unsaved
        self.begin(view)

    def begin(self, view: View) -> None:
        assert view.generation is not None
        self.completion, self.request = SnapshotCompletion(view.generation), SnapshotRequest()

    def update(
        self, roll: RollCall, silent: Sequence[Report], stopping: bool, at_barrier: bool, now: float
    ) -> None:
        """`silent` are the members whose last reports are stale."""
        hosts = [report.progress for report in roll.present if report.progress]
        if hosts:
            self.period = snapshot_period(
                self.period,
                max(progress.step_s for progress in hosts),
                max(progress.snapshot_s for progress in hosts),
                roll.settings.snapshot_budget,
            )
        self.completion.adopt(report.retention for report in roll.present)
        hurry = (
            at_barrier or self.request.step is not None or any(progress.left for progress in hosts)
        )
        # Parked trainers' launchers still recycle slots, and the record on its way names one.
        if not self._ledger_writer.is_reconnecting:
            self.completion.update(roll.inventory, hosts, now, not stopping, hurry)

        due = self.due = self._unsaved.due(roll.view, roll.pace, now)
        if due is None or roll.view.state.saving:
            self.request = SnapshotRequest()
        elif roll.reached > max(roll.generation.start_step, due.step * due.by_cadence):
            wanted = not self._is_on_its_way(roll, hosts, due)
            self.request.update(wanted, roll.reached, roll.step_s, roll.idle_s)
        before = self._unsaved.warning
        self._unsaved.update_warning(
            due, lambda: self._why_late(roll, hosts, silent, stopping), now
        )
        if self._unsaved.warning and self._unsaved.warning != before:
            self._ledger_writer.warn(self._unsaved.warning)

    def _is_on_its_way(self, roll: RollCall, hosts: Sequence[Progress], due: Due) -> bool:
        """Whether a snapshot that serves the due checkpoint exists, or is being completed."""
        completion = self.completion
        if (copies := completion.savable(roll.inventory)) and copies.snapshot.step >= due.step:
            return True
        taken = {*roll.inventory, *(s for progress in hosts for s in progress.taken or ())}
        return any(s.step >= due.step and completion.is_pending(s) for s in taken)

    def _why_late(
        self, roll: RollCall, hosts: Sequence[Progress], silent: Sequence[Report], stopping: bool
    ) -> str:
        """Returns the likeliest reason that the checkpoint is overdue."""
        if self._ledger_writer.problem:
            return f"cannot save: {self._ledger_writer.problem}"
        heard = {r.member.name for r in roll.present} - {r.member.name for r in silent}
        if missing := [m.name for m in roll.generation.members if m.name not in heard]:
            return f"no report comes from host {', '.join(missing[:HOSTS_NAMED])}"
        if upload := self._ledger_writer.uploads.upload:
            stored = f"{len(upload.stored)} of {len(upload.names)} files"
            return f"the upload of step {upload.saving.snapshot.step} has only stored {stored}"
        if self._ledger_writer.uploads.pinned:
            return "the store has not answered"
        if stopping or roll.reached == roll.generation.start_step:
            return "the trainers are restarting, and no snapshot in memory has every rank's state"
        for snapshot in filter(self.completion.is_pending, sorted(roll.inventory)):
            rank_copies = roll.inventory[snapshot].rank_copies
            if ranks := [r for r in range(roll.generation.world_size) if r not in rank_copies]:
                span = rank_span(ranks[:RANKS_NAMED])
                return f"the snapshot of step {snapshot.step} lacks rank {span}"
        if phase := max((progress.phase for progress in hosts), default=""):
            return f"the script is in {phase}, and a snapshot needs a step boundary"
        if roll.idle_s > roll.pace.overdue(0) / 2:
            return f"no step has finished for {roll.idle_s:.0f} s, and a snapshot needs a boundary"
        return "each snapshot is missed by some rank, which had no free buffer in time"
