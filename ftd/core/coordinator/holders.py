"""The hosts that hold the state to go on from, and how long a decision waits for them."""

from msgspec.structs import replace

from ftd.core import timing
from ftd.core.checkpoint.slots import must_keep
from ftd.core.incidents import plural
from ftd.core.ledger import is_committed
from ftd.core.membership.liveness import Liveness
from ftd.core.membership.roll_call import RollCall
from ftd.core.timers import ConditionTimers
from ftd.protocol.job.peers import Report
from ftd.protocol.records import Ended, Generation
from ftd.protocol.snapshots import SnapshotId


def as_kept(report: Report) -> Report:
    """Without what the host may yet recycle, which is no restore point to count on."""
    facts = report.facts
    if facts.trainers != "running":
        return report
    kept = (h for h in facts.holdings if must_keep(h.snapshot, report.retention, report.generation))
    return replace(report, facts=replace(facts, holdings=tuple(kept)))


class Holders:
    """For one generation, or since a pause."""

    def __init__(self, liveness: Liveness, now: float) -> None:
        self.note = ""
        self._liveness, self._listening_since = liveness, now
        self._timers = ConditionTimers()

    def awaited(
        self,
        roll: RollCall,
        complete: SnapshotId | None,
        closing_record: Generation | Ended | None,
        now: float,
    ) -> bool:
        """Whether `closing_record`, the record that would end the generation, has to wait."""
        self.note = self._stalled(roll, complete, closing_record, now)
        return bool(self.note) or self._are_unheard(roll, complete, now)

    def _are_unheard(self, roll: RollCall, complete: SnapshotId | None, now: float) -> bool:
        """Hosts that left with part of the restore point need a moment to find the coordinator."""
        restore = roll.generation.restore
        if restore is None or restore.snapshot != complete:
            return False
        known = {m.nonce for m in (*roll.generation.members, *(r.member for r in roll.spares))}
        return (
            now - self._listening_since < timing.REPORT_STALE_S
            and not is_committed(roll.view.state, restore.snapshot)
            and any(holder.nonce not in known for holder in restore.holders)
        )

    def _stalled(
        self,
        roll: RollCall,
        complete: SnapshotId | None,
        closing_record: Generation | Ended | None,
        now: float,
    ) -> str:
        """A silent member may only have stalled, and what it alone holds is worth a wait."""
        silent, steps = [m.name for m in roll.lost if not self._liveness.refused(m)], 0
        if (
            silent
            and complete
            and isinstance(closing_record, Generation)
            and not closing_record.rolls_back
        ):
            steps = complete.step - closing_record.start_step
        waited_s = self._timers.lasted("stalled", steps > 0, now)
        if not 0 <= waited_s < roll.pace.holder(steps * roll.step_s, roll.view.state.resumed):
            return ""
        return f"waiting for host {silent[0]}, which alone holds {plural(steps, 'step')}"
