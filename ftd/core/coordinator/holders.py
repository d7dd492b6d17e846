"""Delays a decision for hosts that hold state which the job would otherwise lose.

Waiting costs time, and not waiting costs the steps that only those hosts hold. So the wait is about
as long as the work at stake.
"""

from msgspec.structs import replace

from ftd.core import timing
from ftd.core.checkpoint.slots import must_keep
from ftd.core.incidents import plural
from ftd.core.ledger import is_committed
from ftd.core.membership.liveness import Liveness
from ftd.core.membership.roll_call import RollCall
from ftd.core.timing import ConditionTimer
from ftd.protocol.job.peers import Report
from ftd.protocol.records import Ended, Generation
from ftd.protocol.snapshots import SnapshotId


def without_recyclable(report: Report) -> Report:
    """Returns the report without the snapshots whose slots the host may yet reuse.

    Those could be gone by the time that the next generation reads them.
    """
    facts = report.facts
    if facts.trainers != "running":
        return report
    kept = (h for h in facts.holdings if must_keep(h.snapshot, report.retention, report.generation))
    return replace(report, facts=replace(facts, holdings=tuple(kept)))


class HolderWait:
    """Times that wait, within one generation and since the last pause of this host."""

    def __init__(self, liveness: Liveness, now: float) -> None:
        self.note = ""
        self._liveness, self._listening_since = liveness, now
        self._timer = ConditionTimer()

    def delays(
        self,
        roll: RollCall,
        complete: SnapshotId | None,
        record: Generation | Ended | None,
        now: float,
    ) -> bool:
        """Whether `record`, which would close the generation, has to wait."""
        self.note = self._await_silent(roll, complete, record, now)
        return bool(self.note) or self._are_unheard(roll, complete, now)

    def _are_unheard(self, roll: RollCall, complete: SnapshotId | None, now: float) -> bool:
        """Whether hosts that left with part of the restore point may still be about to report."""
        restore = roll.generation.restore
        if restore is None or restore.snapshot != complete:
            return False
        known = {m.nonce for m in (*roll.generation.members, *(r.member for r in roll.spares))}
        return (
            now - self._listening_since < timing.REPORT_STALE_S
            and not is_committed(roll.view.state, restore.snapshot)
            and any(holder.nonce not in known for holder in restore.holders)
        )

    def _await_silent(
        self,
        roll: RollCall,
        complete: SnapshotId | None,
        record: Generation | Ended | None,
        now: float,
    ) -> str:
        """Returns a note while it waits for a silent member with newer state, and otherwise "".

        A member whose port does not refuse may only be paused.
        """
        silent, steps = [m.name for m in roll.lost if not self._liveness.refused(m)], 0
        if silent and complete and isinstance(record, Generation) and not record.rolls_back:
            steps = complete.step - record.start_step
        self._timer.update(steps > 0, now)
        limit_s = roll.pace.holder(steps * roll.step_s, roll.view.state.resumed)
        if steps <= 0 or self._timer.elapsed(now) >= limit_s:
            return ""
        return f"waiting for host {silent[0]}, which alone holds {plural(steps, 'step')}"
