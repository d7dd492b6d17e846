"""The role of the first live member. All that it knows comes from the ledger and from reports."""

from collections.abc import Mapping
from functools import partial
from typing import Literal

from msgspec.structs import replace

from ftd.core import timing
from ftd.core.checkpoint.inventory import take_inventory
from ftd.core.coordinator.checkpointing import Checkpointing
from ftd.core.coordinator.failure_watch import FailureWatch
from ftd.core.coordinator.holders import Holders, as_kept
from ftd.core.coordinator.leaving import Finishers, stop_signal
from ftd.core.coordinator.ledger_writer import LedgerWriter
from ftd.core.coordinator.next_generation import needs_new_standby, next_generation
from ftd.core.coordinator.operator_requests import OperatorRequests
from ftd.core.coordinator.planned_changes import PlannedChanges
from ftd.core.coordinator.restart_policy import seems_to_progress
from ftd.core.detection.consistency import ConsistencyCheck
from ftd.core.detection.detectors import Detectors
from ftd.core.detection.overdue import UnsavedWork
from ftd.core.detection.progress import LocalTrainers
from ftd.core.incidents import counts_steps
from ftd.core.membership import suspects
from ftd.core.membership.liveness import Liveness
from ftd.core.membership.quorum import Quorum
from ftd.core.membership.roll_call import RollCall
from ftd.core.membership.selection import Arrivals
from ftd.core.timers import ConditionTimers
from ftd.core.timing import Pace
from ftd.protocol.job.launcher import Append, PostClaim
from ftd.protocol.job.peers import SHORT_OF_HOSTS, Directive, Report, Retention
from ftd.protocol.records import Address, Ended, Generation, Member, View


class Coordinator:
    def __init__(
        self,
        me: Member,
        view: View,
        liveness: Liveness,
        local: LocalTrainers,
        unsaved: UnsavedWork,
        now: float,
    ) -> None:
        self._me, self._liveness, self._local, self._unsaved = me, liveness, local, unsaved
        self.ledger_writer = LedgerWriter(local, now)
        self._arrivals = Arrivals()
        self._requests = OperatorRequests()
        self._checkpointing = Checkpointing(self.ledger_writer, unsaved, view)
        self._begin(view, now)

    def _begin(self, view: View, now: float) -> None:
        assert view.generation is not None
        self._generation = view.generation
        self._nonces = {member.nonce for member in view.generation.members}
        self._listening_since = now
        self._names = {member.name for member in view.generation.members}
        self._checkpointing.begin(view)
        self._completion = self._checkpointing.completion
        self._changes = PlannedChanges(self._me.nonce, self._arrivals, now)
        self._failures = FailureWatch()
        self._holders = Holders(self._liveness, now)
        self._rescue_s = self._exit_s = self._trained_s = 0.0
        self._benched: set[str] = set()  # the nonces of spares
        self._detectors = Detectors(self._me.nonce, view, now)
        self._consistency = ConsistencyCheck(view.generation, self.ledger_writer.notify)
        self.quorum: Quorum | None = None
        self._stop: Literal["", "quit", "rescue"] = ""
        self._stop_signal = ""
        self._lost_touch = self._saving = False
        self.finishers = Finishers(view.generation)
        self._timers = ConditionTimers()
        self._note = ""
        self.ledger_writer.begin()

    @property
    def is_changing(self) -> bool:
        """Whether it is waiting on the members, and so must know if they are alive."""
        return bool(self._stop or self._changes.barrier or self._failures)

    def adopt(self, directive: Directive | None) -> None:
        """What an earlier coordinator knew, and the ledger does not hold."""
        self.finishers.adopt(directive)
        if directive is not None:
            self._detectors.adopt(directive.findings)

    def paused(self, now: float) -> None:
        self._listening_since = now
        self._timers.clear()
        self._holders = Holders(self._liveness, now)
        self._changes.paused()
        self._detectors.paused(now)
        self.ledger_writer.begin()
        if self.quorum:
            self.quorum.restart_wait()

    def step(
        self, view: View, heard: Mapping[str, tuple[Report, float]], now: float
    ) -> list[Append | PostClaim]:
        if view.state.generation != self._generation.number:
            self._begin(view, now)
        self.ledger_writer.uploads.notice_commit(view)
        roll = self._call_roll(view, heard, now)
        silent = [
            r for r in roll.present if now - heard[r.member.nonce][1] >= timing.REPORT_STALE_S
        ]
        stopped = bool(self._stop) and self._have_all_stopped(roll)
        roll = self._consistency.review(roll, self._completion.complete, stopped, now)
        self._consistency.eject_culprits(partial(self._detectors.eject, roll))
        roll = self._detectors.review(roll, not silent, bool(self._stop), now)
        self._requests.update(roll, self._completion.complete, now)
        self.ledger_writer.notice = self._detectors.notice(view, now)
        self.ledger_writer.wanted_step = self._requests.wanted_step
        self._checkpointing.update(roll, silent, bool(self._stop), bool(self._changes.barrier), now)
        self._note = self.ledger_writer.note = ""
        effects: list[Append | PostClaim] = []
        closing_record = (
            self._run(roll, now) if self._generation.training else self._wait(roll, now)
        )
        if self._holders.awaited(roll, self._completion.complete, closing_record, now):
            closing_record, self._note = None, self._holders.note or self._note
        effects += self._post_claim(roll, heard, now)
        if self.quorum and self._is_deciding(roll):
            refused = all(map(self._liveness.refused, roll.lost))
            if not self.quorum.permits(len(roll.present), refused):
                if len(roll.present) + len(roll.lost) == len(self._nonces):
                    self._note = self._note or (
                        f"{len(roll.present)} of {len(self._nonces)} hosts answer; "
                        "checking in the store whether the others carry on"
                    )
                self.ledger_writer.needs_store(self.quorum.error, view, now)
                return effects
        savable = self._completion.savable(roll.inventory)
        effects += self.ledger_writer.write(
            roll, closing_record, savable, self._checkpointing.due, now
        )
        return effects

    def _is_deciding(self, roll: RollCall) -> bool:
        return bool(roll.lost and (self._stop or not self._generation.training))

    def _post_claim(
        self, roll: RollCall, heard: Mapping[str, tuple[Report, float]], now: float
    ) -> list[PostClaim]:
        """Members that do not report in a stall may be following another, who must learn of us."""
        size, deciding = len(roll.present), self._is_deciding(roll)
        stalled = self._local.is_stalled(now)
        split_for = self._timers.lasted("split", stalled and size < len(self._nonces), now)
        if stalled and not deciding:
            # A member that answers pings stays present for a while, though it cannot call us.
            size = sum(now - heard[r.member.nonce][1] < timing.REPORT_STALE_S for r in roll.present)
        if split_for < timing.REPORT_STALE_S and not deciding and size == len(roll.present):
            self.quorum = None
            return []
        self.quorum = self.quorum or Quorum(
            self._generation.number, self._me.nonce, len(self._nonces), now
        )
        # Those who report, but cannot be reached, have yet to choose another coordinator.
        reporting = sum(
            now - heard[member.nonce][1]
            < min(self._liveness.silence(member, now) - timing.REFRESH_S, timing.REPORT_STALE_S)
            for member in roll.lost
            if member.nonce in heard
        )
        if reporting > size or not deciding:
            self.quorum.put_off()
        return self.quorum.post_claim(size, now)

    def directives(self, gossip: Address | None) -> tuple[Directive, dict[str, Directive]]:
        """What most hosts are told, and by nonce what the others are."""
        upload = self.ledger_writer.uploads.upload
        completion, pinned = self._completion, self.ledger_writer.uploads.pinned
        common = Directive(
            generation=self._generation.number,
            retention=Retention(
                completion.complete, pinned, completion.void_through, self._consistency.known
            ),
            period=self._checkpointing.period,
            barrier=self._changes.barrier,
            stop=self._stop,
            gossip=gossip,
            note=self.ledger_writer.note
            or self._note
            or self._changes.note
            or self._detectors.note,
            abort=self.ledger_writer.abort,
            stop_signal=self._stop_signal,
            finished=self.finishers.encode(),
            inspect=self._detectors.inspection or self._requests.inspection,
            findings=self._detectors.findings,
            dismissed=self._requests.dismissed,
            lost_touch=self._lost_touch,
            snapshot_at=self._checkpointing.request.step,
            rescue_s=self._rescue_s,
            overdue=self._unsaved.warning,
            saving=self._saving,
            audit=self._consistency.audit,
        )
        orders = upload.orders if upload and not upload.abandoned else {}
        special = {nonce: replace(common, upload=order) for nonce, order in orders.items()}
        for nonce in self._detectors.distrusted if self._stop else ():
            special[nonce] = replace(special.get(nonce, common), stop="quit")
        for nonce, answer in self._requests.answers.items():
            special[nonce] = replace(special.get(nonce, common), answer=answer)
        for nonce in sorted(self._benched):
            special[nonce] = replace(special.get(nonce, common), note=suspects.BENCHED_NOTE)
        return common, special

    def _call_roll(
        self, view: View, heard: Mapping[str, tuple[Report, float]], now: float
    ) -> RollCall:
        generation = self._generation
        present, behind, lost = [], [], {}
        silent, long_ago = self._liveness.unanswered_since, now - timing.DAEMON_SILENCE_S
        pace = self._local.pace(view)._replace(longest_s=self._detectors.longest_s)
        overdue_s = self._timers.length("stopping", now) - pace.stop(self._rescue_s)
        overdue = overdue_s > 0
        for member in generation.members:
            last, heard_at = heard.get(member.nonce, (None, 0.0))
            report = last if last and last.generation == generation.number else None
            in_doubt = report is None or heard_at < long_ago or member.nonce in silent or overdue
            if in_doubt and (why := self._why_lost(view, member, report, heard_at, overdue_s, now)):
                lost[member] = why
            elif report is not None:
                present.append(report)
            elif last is not None:
                behind.append(last)
        spares = [
            report
            for nonce, (report, heard_at) in heard.items()
            if nonce not in self._nonces
            and now - heard_at < timing.REPORT_STALE_S
            and not self._liveness.is_gone(report.member, now)
        ]
        steps = [report.progress.step for report in present if report.progress]
        reached = max([generation.start_step, *steps])
        hooked = counts_steps(generation) or any(report.facts.attached for report in present)
        step_s, idle_s = self._local.step_s or generation.step_s, self._local.idle_for(now)
        if hooked:
            # The typical step wavers, and a host's wait must not start again for that.
            trained_s = max(self._trained_s, (reached - generation.start_step) * step_s)
            self._trained_s = trained_s
            progressed = reached > max(generation.restart_counts.high_water, generation.start_step)
        else:
            failures = [r.facts.failure for r in present if r.facts.failure]
            progressed = generation.training and seems_to_progress(
                view.state.settings, generation.restart_counts, failures, idle_s
            )
            trained_s = idle_s * progressed
        evidence = self._weigh_suspects(spares, trained_s, progressed, pace)
        hosts = [*present, *behind, *spares]
        return RollCall(
            view=view,
            generation=generation,
            present=present,
            behind=behind,
            lost=lost,
            spares=[
                replace(r, cooling=True) if r.member.nonce in self._benched else r for r in spares
            ],
            inventory=take_inventory(view, map(as_kept, hosts) if self._stop else hosts),
            reached=reached,
            progressed=progressed,
            hooked=hooked,
            planned=self._stop == "quit",
            step_s=step_s,
            idle_s=idle_s,
            starting_s=self._local.starting_s,
            trained_s=trained_s,
            pace=pace,
            suspects=evidence,
        )

    def _weigh_suspects(
        self, spares: list[Report], trained_s: float, progressed: bool, pace: Pace
    ) -> suspects.Suspects:
        cleared = {*(r.member.name for r in spares if r.cooldown_cleared), *self._detectors.cleared}
        known = tuple(s for s in self._generation.restart_counts.suspects if s.host not in cleared)
        known = suspects.serve(known, self._names, trained_s, progressed, pace)
        out = suspects.benched(known)
        self._benched = {r.member.nonce for r in spares if r.member.name in out and not r.leave}
        return known

    def _why_lost(
        self,
        view: View,
        member: Member,
        report: Report | None,
        heard_at: float,
        overdue_s: float,
        now: float,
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
        if (needed or self._changes.awaits_members) and quiet_for > timing.DAEMON_SILENCE_S:
            return "its daemon does not answer"
        grace = report.facts.shutdown_timeout or 0 if report else 0
        if overdue_s > grace and not (report and self._has_stopped(report)):
            return "its trainers did not stop"
        return ""

    def _has_stopped(self, report: Report) -> bool:
        facts = report.facts
        return facts.generation == self._generation.number and facts.trainers != "running"

    def _run(self, roll: RollCall, now: float) -> Generation | Ended | None:
        """One turn of a training generation. Returns the record that should end it, if any."""
        self.finishers.update(roll)
        self._failures.update(roll, now)
        if fault := self._fault(roll, now):
            self._stop = self._stop or "rescue"
        elif self._consistency.must_go_back:
            self._stop = self._stop or "quit"
        elif not self._stop and self._is_finished(roll):
            if self._consistency.audit:
                return None
            return Ended("finished", f"after step {roll.reached}" if roll.reached else "")
        elif not self._stop:
            self._stop = self._stop_for_failure(roll, now) or self._stop_for_change(roll, now)
            sudden = self._missing(roll) or any(report.hurry for report in roll.present)
            planned = self._stop == "quit" or (self._leaving(roll) and not sudden)
            self._stop_signal = stop_signal(roll.present) if self._stop and planned else ""
        if self._stop == "rescue" and not self._rescue_s:
            self._rescue_s = self._rescue_patience(roll)
        self._lost_touch |= bool(self._stop and self._missing(roll))
        self._saving = bool(self._stop_signal) and any(r.facts.saving for r in roll.present)
        self._timers.lasted("stopping", bool(self._stop), now)
        if not (self._stop and self._have_all_stopped(roll)) or self._consistency.is_undecided(
            roll
        ):
            return None
        self._exit_s = self._exit_s or self._timers.length("stopping", now)
        return fault or self._next_generation(roll, now)

    def _have_all_stopped(self, roll: RollCall) -> bool:
        everybody = len(roll.present) + len(roll.lost) == len(self._generation.members)
        # On a broken GPU, trainers may take minutes to die.
        awaited = [r for r in roll.present if not (r.leave and r.leave.kind == "unhealthy")]
        return everybody and all(map(self._has_stopped, awaited or roll.present))

    def _rescue_patience(self, roll: RollCall) -> float:
        if self._detectors.hang or self._changes.ran_out:
            return timing.HURRIED_RESCUE_S  # the ranks have had their time
        complete = self._completion.complete
        return roll.pace.rescue((roll.reached - (complete.step if complete else 0)) * roll.step_s)

    def _next_generation(self, roll: RollCall, now: float) -> Generation | Ended:
        detector_state, hang = (
            self._consistency.carry_over(self._detectors.detector_state(roll)),
            self._detectors.hang,
        )
        record = next_generation(
            roll, detector_state, hang, self._failures.late, self._consistency.causes
        )
        if isinstance(record, Ended):
            return record
        exit_s = self._exit_s if self._stop else self._generation.exit_s
        return replace(record, unsaved_s=self._unsaved.age(now), exit_s=exit_s)

    def _fault(self, roll: RollCall, now: float) -> Ended | None:
        """What no restart can mend."""
        if self._consistency.failure:
            return self._consistency.failure
        limit = roll.view.state.settings.max_checkpoint_age
        left = self._local.progress and self._local.progress.left
        if limit is not None and not left and self._unsaved.age(now) > limit:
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
        # A finished step proves every member alive, whatever the pings say.
        if self._missing(roll) and (self._failures or self._local.is_stalled(now)):
            return "rescue"
        if self._detectors.hang or any(report.hurry for report in roll.present):
            return "rescue"
        return "rescue" if self._failures.has_waited(roll, now) else ""

    def _stop_for_change(self, roll: RollCall, now: float) -> Literal["", "quit", "rescue"]:
        return self._changes.update(roll, self._leaving(roll), self._requests.wants_snapshot, now)

    def _wait(self, roll: RollCall, now: float) -> Generation | Ended | None:
        """One turn of a generation that has too few hosts to train."""
        if len(roll.present) + len(roll.lost) < len(self._generation.members):
            return None
        settings = roll.view.state.settings
        self._arrivals.update([*roll.present, *roll.spares], now)
        size = len(roll.next_members())
        if size == settings.nnodes[1] or (
            size and self._arrivals.settled(roll.pace.join_window, now)
        ):
            return self._next_generation(roll, now)
        if needs_new_standby(roll):
            return self._next_generation(roll, now)
        if all(report.facts.exiting for report in roll.present):
            return Ended("stopped", f"by {roll.present[0].facts.exiting}")
        here = [r.member.name for r in (*roll.present, *roll.spares) if r.leave is None]
        shortfall = f"{len(here)} of at least {settings.nnodes[0]} hosts are here"
        if settings.world_multiple > 1:
            shortfall += f", and ranks must number a multiple of {settings.world_multiple}"
        elif len(here) >= settings.nnodes[0]:
            shortfall += ", but some have yet to reach the others or to pass their check"
        if self._timers.lasted("waiting", True, now) > settings.join_timeout:
            return Ended("failed", f"after {settings.join_timeout:g} s, only {shortfall}")
        if not size and all(r.facts.warm for r in (*roll.present, *roll.spares)):
            self._note = f"{SHORT_OF_HOSTS}: {shortfall}"
            if settings.nnodes[0] == settings.nnodes[1] > 1:
                self._note += "; with --nnodes MIN:MAX, fewer hosts could train meanwhile"
        return None
