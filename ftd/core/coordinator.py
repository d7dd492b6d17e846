"""The role of the first live member. All that it knows comes from the ledger and from reports."""

from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from ftd.core import timing
from ftd.core.cadence import snapshot_period
from ftd.core.claims import Quorum
from ftd.core.detectors import Detectors
from ftd.core.errands import Errands
from ftd.core.halting import Halting
from ftd.core.inventory import take_stock
from ftd.core.leaving import Finishers, boundary_patience, stop_signal
from ftd.core.ledger import is_committed
from ftd.core.liveness import Liveness
from ftd.core.local import LocalTrainers
from ftd.core.membership import Arrivals
from ftd.core.restarts import back_off
from ftd.core.scribe import Scribe
from ftd.core.snapshots import Completion
from ftd.core.spells import Spells
from ftd.core.succession import RollCall, needs_new_caretakers, succeed
from ftd.protocol.job import SHORT_OF_HOSTS, Append, Contest, Directive, Keep, Report
from ftd.protocol.records import Address, Ended, Generation, Member, View
from ftd.protocol.snapshots import SnapshotId

# A script without hooks reports no steps, so only its lifetime can count as progress.
UNHOOKED_PROGRESS_S = 60.0


class Coordinator:
    def __init__(
        self, me: Member, view: View, liveness: Liveness, local: LocalTrainers, now: float
    ) -> None:
        self._me, self._liveness, self._local = me, liveness, local
        self.scribe = Scribe(local, now)
        self._arrivals = Arrivals()
        self._errands = Errands()
        self._period: int | None = None
        self._begin(view, now)

    def _begin(self, view: View, now: float) -> None:
        assert view.generation is not None
        self._generation = view.generation
        self._nonces = {member.nonce for member in view.generation.members}
        self._began_at = self._listening_since = now
        self._completion = Completion(view.generation)
        self._halting = Halting(self._me.nonce, now)
        self._detectors = Detectors(self._me.nonce, view, now)
        self.quorum: Quorum | None = None
        self._stop: Literal["", "quit", "rescue"] = ""
        self._stop_signal = ""
        self._lost_touch = False
        self.finishers = Finishers(view.generation)
        self._spells = Spells()
        self._note = ""
        self.scribe.begin()

    @property
    def is_changing(self) -> bool:
        """Whether it is waiting on the members, and so must know if they are alive."""
        return bool(self._stop or self._halting.halt or "broken" in self._spells)

    def adopt(self, directive: Directive | None) -> None:
        """What an earlier coordinator knew, and the ledger does not hold."""
        self.finishers.adopt(directive)
        if directive is not None:
            self._detectors.adopt(directive.findings)

    def paused(self, now: float) -> None:
        self._listening_since = now
        self._spells.clear()
        self._detectors.paused(now)
        self.scribe.begin()
        if self.quorum:
            self.quorum.restart_wait()

    def step(
        self, view: View, heard: Mapping[str, tuple[Report, float]], now: float
    ) -> list[Append | Contest]:
        if view.state.generation != self._generation.number:
            self._begin(view, now)
        self.scribe.persistence.notice_commit(view, now)
        roll = self._call_roll(view, heard, now)
        in_touch = all(now - heard[r.member.nonce][1] < timing.STALE for r in roll.present)
        roll = self._detectors.review(roll, in_touch, bool(self._stop), now)
        self._errands.update(roll, self._completion.complete, now)
        self.scribe.notice = self._detectors.notice(view, now)
        self.scribe.wanted_step = self._errands.wanted_step
        self._completion.adopt(report.keep for report in roll.present)
        ending = self._halting.halt is not None or any(
            report.progress and report.progress.left for report in roll.present
        )
        self._completion.update(roll.stocks, roll.reached, now, not self._stop, hurry=ending)
        self._note = self.scribe.note = ""
        effects: list[Append | Contest] = []
        wish = self._run(roll, now) if self._generation.training else self._wait(roll, now)
        if self._awaits_holders(roll, now):
            wish = None
        effects += self._contest(roll, heard, now)
        if self.quorum and self._is_deciding(roll):
            refused = all(map(self._liveness.refused, roll.lost))
            if not self.quorum.permits(len(roll.present), refused):
                if len(roll.present) + len(roll.lost) == len(self._nonces):
                    self._note = self._note or (
                        f"{len(roll.present)} of {len(self._nonces)} hosts answer; "
                        "checking in the store whether the others carry on"
                    )
                self.scribe.needs_store(self.quorum.error, view, now)
                return effects
        effects += self.scribe.write(roll, wish, self._completion.complete, now)
        return effects

    def _is_deciding(self, roll: RollCall) -> bool:
        return bool(roll.lost and (self._stop or not self._generation.training))

    def _contest(
        self, roll: RollCall, heard: Mapping[str, tuple[Report, float]], now: float
    ) -> list[Contest]:
        """Members that do not report in a stall may be following another, who must learn of us."""
        size, deciding = len(roll.present), self._is_deciding(roll)
        stalled = self._local.is_stalled(now)
        split_for = self._spells.lasted("split", stalled and size < len(self._nonces), now)
        if stalled and not deciding:
            # A member that answers pings stays present for a while, though it cannot call us.
            size = sum(now - heard[r.member.nonce][1] < timing.STALE for r in roll.present)
        if split_for < timing.STALE and not deciding and size == len(roll.present):
            self.quorum = None
            return []
        self.quorum = self.quorum or Quorum(
            self._generation.number, self._me.nonce, len(self._nonces), now
        )
        # Those who report, but cannot be reached, have yet to choose another coordinator.
        reporting = sum(
            now - heard[member.nonce][1]
            < min(self._liveness.silence(member, now) - timing.REFRESH, timing.STALE)
            for member in roll.lost
            if member.nonce in heard
        )
        if reporting > size or not deciding:
            self.quorum.put_off()
        return self.quorum.contest(size, now)

    def directives(self, gossip: Address | None) -> tuple[Directive, dict[str, Directive]]:
        """What most hosts are told, and by nonce what the others are."""
        upload = self.scribe.persistence.upload
        completion = self._completion
        common = Directive(
            generation=self._generation.number,
            keep=Keep(completion.complete, self.scribe.persistence.pinned, completion.void_through),
            period=self._period,
            halt=self._halting.halt,
            stop=self._stop,
            gossip=gossip,
            note=self.scribe.note or self._note or self._detectors.note,
            abort=self.scribe.abort,
            stop_signal=self._stop_signal,
            finished=self.finishers.encode(),
            inspect=self._detectors.inspection or self._errands.inspection,
            findings=self._detectors.findings,
            dismissed=self._errands.dismissed,
            lost_touch=self._lost_touch,
        )
        orders = upload.orders if upload and not upload.doomed else {}
        special = {nonce: replace(common, upload=order) for nonce, order in orders.items()}
        for nonce in self._detectors.distrusted if self._stop else ():
            special[nonce] = replace(special.get(nonce, common), stop="quit")
        for nonce, answer in self._errands.answers.items():
            special[nonce] = replace(special.get(nonce, common), answer=answer)
        return common, special

    def _call_roll(
        self, view: View, heard: Mapping[str, tuple[Report, float]], now: float
    ) -> RollCall:
        generation = self._generation
        present, behind, lost = [], [], {}
        silent, long_ago = self._liveness.unanswered_since, now - timing.MUTE
        overdue = self._spells.length("stopping", now) > timing.STOP
        for member in generation.members:
            last, heard_at = heard.get(member.nonce, (None, 0.0))
            report = last if last and last.generation == generation.number else None
            in_doubt = report is None or heard_at < long_ago or member.nonce in silent or overdue
            if in_doubt and (why := self._why_lost(view, member, report, heard_at, now)):
                lost[member] = why
            elif report is not None:
                present.append(report)
            elif last is not None:
                behind.append(last)
        spares = [
            report
            for nonce, (report, heard_at) in heard.items()
            if nonce not in self._nonces
            and now - heard_at < timing.STALE
            and not self._liveness.is_gone(report.member, now)
        ]
        steps = [report.progress.step for report in present if report.progress]
        reached = max([generation.start_step, *steps])
        hooked = any(report.facts.attached for report in present)
        return RollCall(
            view=view,
            generation=generation,
            present=present,
            behind=behind,
            lost=lost,
            spares=spares,
            stocks=take_stock(view.state, [*present, *behind, *spares]),
            reached=reached,
            progressed=reached > max(generation.tally.high_water, generation.start_step)
            if hooked
            else now - self._began_at > UNHOOKED_PROGRESS_S,
            hooked=hooked,
            planned=self._stop == "quit",
            step_s=self._local.step_s or generation.step_s,
            idle_s=self._local.idle_for(now),
            starting_s=self._local.starting_s,
        )

    def _why_lost(
        self, view: View, member: Member, report: Report | None, heard_at: float, now: float
    ) -> str:
        if member == self._me:
            return ""
        if self._liveness.refused(member):
            return "its launcher is gone"
        if self._liveness.is_gone(member, now):
            return "it stopped answering"
        never_began = report is None and not view.state.resumed
        needed = self._stop or not self._generation.training or self._local.done or never_began
        needed = needed or (self.quorum is not None and self.quorum.has_rival)
        quiet_for = now - max(heard_at if report else 0, self._listening_since)
        if (
            needed or "leaving" in self._spells or "parked" in self._spells
        ) and quiet_for > timing.MUTE:
            return "its daemon does not answer"
        overdue = self._spells.length("stopping", now) - timing.STOP
        grace = report.facts.shutdown_timeout or 0 if report else 0
        if overdue > grace and not (report and self._has_stopped(report)):
            return "its trainers did not stop"
        return ""

    def _awaits_holders(self, roll: RollCall, now: float) -> bool:
        """Hosts that left with part of the restore point need a moment to find this one."""
        restore = self._generation.restore
        if restore is None or restore.snapshot != self._completion.complete:
            return False
        known = {m.nonce for m in (*self._generation.members, *(r.member for r in roll.spares))}
        return (
            now - self._listening_since < timing.STALE
            and not is_committed(roll.view.state, restore.snapshot)
            and any(holder.nonce not in known for holder in restore.holders)
        )

    def _has_stopped(self, report: Report) -> bool:
        facts = report.facts
        return facts.generation == self._generation.number and facts.trainers != "running"

    def _run(self, roll: RollCall, now: float) -> Generation | Ended | None:
        """One turn of a training generation. Returns the record that should end it, if any."""
        self._update_period(roll)
        self.finishers.update(roll)
        if fault := self._fault(roll, now):
            self._stop = self._stop or "rescue"
        elif not self._stop and self._is_finished(roll):
            return Ended("finished", f"after step {roll.reached}" if roll.reached else "")
        elif not self._stop:
            self._stop = self._stop_for_failure(roll, now) or self._stop_for_change(roll, now)
            sudden = self._missing(roll) or any(report.hurry for report in roll.present)
            planned = self._stop == "quit" or (self._leaving(roll) and not sudden)
            self._stop_signal = stop_signal(roll.present) if self._stop and planned else ""
        self._lost_touch |= bool(self._stop and self._missing(roll))
        self._spells.lasted("stopping", bool(self._stop), now)
        everybody = len(roll.present) + len(roll.lost) == len(self._generation.members)
        # On a broken GPU, trainers may take minutes to die.
        awaited = [r for r in roll.present if not (r.leave and r.leave.kind == "unhealthy")]
        if not (self._stop and everybody and all(map(self._has_stopped, awaited or roll.present))):
            return None
        return fault or self._succeed(roll)

    def _succeed(self, roll: RollCall) -> Generation | Ended:
        return succeed(roll, self._detectors.vigil(roll), self._detectors.hang)

    def _update_period(self, roll: RollCall) -> None:
        if hosts := [report.progress for report in roll.present if report.progress]:
            self._period = snapshot_period(
                self._period,
                max(progress.step_s for progress in hosts),
                max(progress.snapshot_s for progress in hosts),
                roll.view.state.settings.snapshot_budget,
            )

    def _fault(self, roll: RollCall, now: float) -> Ended | None:
        """What no restart can mend."""
        for stock in roll.stocks.values():
            if stock.dissenter:
                return Ended(
                    "failed",
                    f"the state on {stock.dissenter.name} has other keys or shapes than on "
                    f"{stock.holders[0][0].name}; wrap what differs between ranks in PerRank",
                )
        limit = roll.view.state.settings.max_checkpoint_age
        left = self._local.progress and self._local.progress.left
        if limit is not None and not left and now - self.scribe.persistence.committed_at > limit:
            return Ended("failed", f"no checkpoint was committed for {limit:g} s")
        return None

    def _is_finished(self, roll: RollCall) -> bool:
        done = [r for r in roll.present if r.facts.is_done(self._generation.number)]
        return len(done) == len(self._generation.members) or self.finishers.everybody

    def _missing(self, roll: RollCall) -> list[Member]:
        return [member for member in roll.lost if member not in self.finishers]

    def _leaving(self, roll: RollCall) -> list[Report]:
        return [r for r in roll.present if r.leave and r.member not in self.finishers]

    def _stop_for_failure(self, roll: RollCall, now: float) -> Literal["", "rescue"]:
        facts = [r.facts for r in roll.present if r.facts.generation == self._generation.number]
        failed = any(f.failure or f.trainers == "stopped" for f in facts)
        # A finished step proves every member alive, whatever the pings say.
        if self._missing(roll) and (failed or self._local.is_stalled(now)):
            return "rescue"
        if self._detectors.hang or any(report.hurry for report in roll.present):
            return "rescue"
        broken_for = self._spells.lasted("broken", failed, now)
        return "rescue" if broken_for >= back_off(self._generation.tally, roll.progressed) else ""

    def _stop_for_change(self, roll: RollCall, now: float) -> Literal["", "quit", "rescue"]:
        members = self._generation.members
        self._arrivals.update(roll.spares, now)
        leaving = self._leaving(roll)
        leaving_for = self._spells.lasted("leaving", bool(leaving), now)
        size = len(roll.next_members()) if roll.spares and len(roll.present) == len(members) else 0
        full = size == roll.view.state.settings.nnodes[1]
        growing = size > len(members) and (
            full or self._arrivals.settled(now) or self._halting.halt is not None
        )
        progress = {report.member.nonce: report.progress for report in roll.present}
        finishing = any(r.facts.is_done(self._generation.number) for r in roll.present)
        changing = leaving_for >= 0 or growing
        self._halting.update(
            (changing or self._errands.wants_snapshot) and not finishing,
            [progress.get(member.nonce) for member in members],
            now,
        )
        halt = self._halting.halt
        parked = False
        if halt is not None and halt.at is not None and not halt.ends_loop:
            flushed = roll.stocks.get(SnapshotId(halt.at, self._generation.number, final=True))
            parked = flushed is not None
            if changing and flushed and flushed.whole and flushed.shared_copies == len(members):
                return "quit"
        if changing and self._halting.not_started:
            return "quit"
        if self._spells.lasted("parked", parked, now) > timing.FLUSH:
            return "rescue"
        return "rescue" if not parked and leaving_for > boundary_patience(leaving) else ""

    def _wait(self, roll: RollCall, now: float) -> Generation | Ended | None:
        """One turn of a generation that has too few hosts to train."""
        if len(roll.present) + len(roll.lost) < len(self._generation.members):
            return None
        settings = roll.view.state.settings
        self._arrivals.update([*roll.present, *roll.spares], now)
        size = len(roll.next_members())
        if size == settings.nnodes[1] or (size and self._arrivals.settled(now)):
            return self._succeed(roll)
        if needs_new_caretakers(roll):
            return self._succeed(roll)
        if all(report.facts.exiting for report in roll.present):
            return Ended("stopped", f"by {roll.present[0].facts.exiting}")
        here = [r.member.name for r in (*roll.present, *roll.spares) if r.leave is None]
        shortfall = f"{len(here)} of at least {settings.nnodes[0]} hosts are here"
        if settings.world_multiple > 1:
            shortfall += f", and ranks must number a multiple of {settings.world_multiple}"
        elif len(here) >= settings.nnodes[0]:
            shortfall += ", but some have yet to reach the others or to pass their check"
        if self._spells.lasted("waiting", True, now) > settings.join_timeout:
            return Ended("failed", f"after {settings.join_timeout:g} s, only {shortfall}")
        if not size and all(r.facts.warm for r in (*roll.present, *roll.spares)):
            self._note = f"{SHORT_OF_HOSTS}: {shortfall}"
            if settings.nnodes[0] == settings.nnodes[1] > 1:
                self._note += "; with --nnodes MIN:MAX, fewer hosts could train meanwhile"
        return None
