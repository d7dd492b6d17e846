"""The coordinator's side of what operators ask of a job: a checkpoint, a stop, or the stacks."""

from ftd.core import timing
from ftd.core.blame import gathered_stacks, has_answered
from ftd.core.ledger import is_committed
from ftd.core.roll import RollCall
from ftd.protocol.job import Errand, Stacks
from ftd.protocol.snapshots import SnapshotId

MAX_GROUPS = 256


class Errands:
    def __init__(self) -> None:
        self.answers: dict[str, Stacks] = {}  # by the nonce of the host that asked
        self.dismissed = self.wants_snapshot = False
        self.wanted_step: int | None = None
        self._begun: dict[str, tuple[int, float]] = {}  # the step and time, by errand
        self.inspection = ""

    def update(self, roll: RollCall, complete: SnapshotId | None, now: float) -> None:
        asked = {r.member.nonce: r.errand for r in (*roll.present, *roll.spares) if r.errand}
        self.answers = {
            nonce: answer
            for nonce, answer in self.answers.items()
            if nonce in asked and asked[nonce].id == answer.id
        }
        pending = {nonce: errand for nonce, errand in asked.items() if nonce not in self.answers}
        self._begun = {e.id: self._begun.get(e.id, (roll.reached, now)) for e in pending.values()}
        self.inspection = next((e.id for e in pending.values() if e.kind == "stacks"), "")
        self.wanted_step, self.wants_snapshot = None, False
        for nonce, errand in pending.items():
            if (answer := self._pursue(errand, roll, complete, now)) is not None:
                self.answers[nonce] = answer

    def _pursue(
        self, errand: Errand, roll: RollCall, complete: SnapshotId | None, now: float
    ) -> Stacks | None:
        step, since = self._begun[errand.id]
        if errand.kind == "stop":
            self.dismissed = True
            return Stacks(errand.id)
        if errand.kind == "stacks":
            answered = all(has_answered(report, self.inspection) for report in roll.present)
            if not answered and now - since < timing.INSPECT:
                return None
            groups = gathered_stacks(roll.present, self.inspection)
            return Stacks(errand.id, tuple(groups[:MAX_GROUPS]))
        if is_committed(roll.view.state, SnapshotId(step, -1)):
            # The host that asked tells of the checkpoint, so it must have seen the record.
            askers = (r for r in (*roll.present, *roll.spares) if r.errand == errand)
            return Stacks(errand.id) if all(r.seq == roll.view.head.seq for r in askers) else None
        self.wanted_step = max(self.wanted_step or 0, step)
        self.wants_snapshot |= roll.hooked and (complete is None or complete.step < step)
        return None
