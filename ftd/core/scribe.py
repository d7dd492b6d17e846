"""Which record the coordinator writes next, and what it does when the store will not take it."""

from msgspec.structs import replace

from ftd.core import timing
from ftd.core.inventory import Stock
from ftd.core.ledger import is_committed
from ftd.core.local import LocalTrainers
from ftd.core.persistence import Persistence
from ftd.core.spells import Spells
from ftd.core.succession import RollCall
from ftd.protocol.job import Append, Appended, Progress
from ftd.protocol.records import Cause, Ended, Generation, Noticed, Resumed, View
from ftd.protocol.snapshots import SnapshotId

LAST_SAVE_OF_FAILED_JOB_S = 60.0


class Scribe:
    def __init__(self, local: LocalTrainers, now: float) -> None:
        self.persistence = Persistence(now)
        self.notice: Noticed | None = None  # until the ledger shows it
        self.wanted_step: int | None = None  # an operator waits for a checkpoint this recent
        self._local = local
        self._appending = False
        self._append_at = now
        self._store_error: tuple[str, float] | None = None  # with when errors began
        self.begin()

    def begin(self) -> None:
        """Starts its waits again, for a new generation or after a pause."""
        self._spells = Spells()
        self.note = self.abort = ""

    def storeless_for(self, now: float) -> float:
        if self._store_error:
            return now - self._store_error[1]
        return self._spells.length("store down", now)

    def appended(self, event: Appended, now: float) -> None:
        self._appending = False
        if event.hopeless and self.persistence.upload:
            self.persistence.upload.doomed = event.error
        elif event.error:
            self._append_at = now + timing.STORE_RETRY
            self._store_error = (event.error, self._store_error[1] if self._store_error else now)
        else:
            self._store_error = None

    def write(
        self,
        roll: RollCall,
        wish: Generation | Ended | None,
        complete: SnapshotId | None,
        now: float,
    ) -> list[Append]:
        """`wish` is the record that should end the generation, once it is time for one."""
        append = self._next_record(roll, wish, complete, now)
        error = self._store_error[0] if self._store_error else ""
        if error or self.persistence.problem:
            self.note = f"cannot save: {error or self.persistence.problem}"
        self.needs_store(error if wish is not None else "", roll.view, now)
        if append is None or self._appending or now < self._append_at:
            return []
        self._appending = True
        return [append]

    def _next_record(
        self,
        roll: RollCall,
        wish: Generation | Ended | None,
        complete: SnapshotId | None,
        now: float,
    ) -> Append | None:
        view, seq = roll.view, roll.view.head.seq
        wanted = self._worth_saving(roll, wish, complete, now)
        reports = {r.member.nonce: r for r in (*roll.present, *roll.behind, *roll.spares)}
        saving = self.persistence.step(view, reports, roll.stocks, wanted, self._appending, now)
        if isinstance(wish, Generation):
            return Append(seq, wish)
        if not view.state.resumed and self._local.first_step_after is not None:
            return Append(seq, Resumed(self._local.first_step_after))
        ending_for = self._spells.lasted("ending", wish is not None, now)
        if wish is None:
            return saving or (Append(seq, self.notice) if self.notice else None)
        wish = replace(wish, reached=roll.reached, idle_s=roll.idle_s)
        unsaved = wanted is not None and not is_committed(view.state, wanted.snapshot)
        if not (unsaved or saving or view.state.saving):
            return Append(seq, self._checked(roll, wish))
        failed = wish.outcome == "failed"
        patience = view.state.settings.store_timeout
        if failed:
            patience = min(patience, LAST_SAVE_OF_FAILED_JOB_S)
        if ending_for > patience and (self.persistence.problem or failed):
            reason = f"the last checkpoint could not be saved: {self.persistence.problem}"
            return Append(seq, wish if failed else Ended("failed", reason))
        return saving

    def _worth_saving(
        self,
        roll: RollCall,
        wish: Generation | Ended | None,
        complete: SnapshotId | None,
        now: float,
    ) -> Stock | None:
        state = roll.view.state
        if isinstance(wish, Ended) or not roll.generation.training:
            # A job that fell back and failed again must not bury the checkpoints it passed over.
            floor = max((c.snapshot.step for c in state.passed_over), default=-1)
            failed = isinstance(wish, Ended) and wish.outcome == "failed"
            usable = [
                stock
                for stock in roll.stocks.values()
                if stock.usable(None) and not (failed and stock.snapshot.step <= floor)
            ]
            return max(usable, key=lambda stock: stock.snapshot, default=None)
        stock = roll.stocks.get(complete) if complete else None
        progress = self._local.progress or Progress()
        if stock is None or not roll.view.state.resumed:
            return None
        due = self.persistence.is_due(roll.view, stock.snapshot, progress.persist_every, now)
        if self.wanted_step is not None and not is_committed(
            state, SnapshotId(self.wanted_step, -1)
        ):
            due |= stock.snapshot.step >= self.wanted_step
        due = due or (progress.left and stock.snapshot.final)
        return stock if due and stock.usable(None) else None

    def _checked(self, roll: RollCall, end: Ended) -> Ended:
        """A job has finished only if the state that its script left with is the one committed."""
        saved = [s for s in roll.stocks if s.final and s.generation == roll.generation.number]
        if end.outcome != "finished" or not saved or is_committed(roll.view.state, max(saved)):
            return end
        detail = "ranks left the loop at different steps; end it with run.stop()"
        return Ended("failed", "the last state was not saved", (Cause("uneven", detail=detail),))

    def needs_store(self, error: str, view: View, now: float) -> None:
        limit = view.state.settings.store_timeout
        if error:
            self.note = f"waiting for the store, with buffers kept: {error}"
        if self._spells.lasted("store down", bool(error), now) > limit:
            self.abort = f"the store has been unusable for {limit:g} s: {error}"
