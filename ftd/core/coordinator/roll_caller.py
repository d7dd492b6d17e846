"""Takes the roll at the start of each of the coordinator's turns, and decides who is lost."""

from msgspec.structs import replace

from ftd.core import timing
from ftd.core.checkpoint.inventory import take_inventory
from ftd.core.coordinator.exit_watch import NOT_STOPPED, ExitWatch
from ftd.core.coordinator.holders import without_recyclable
from ftd.core.coordinator.restart_policy import seems_to_progress
from ftd.core.detection.detectors import Detectors
from ftd.core.detection.progress import LocalTrainers
from ftd.core.detection.prospects import admits_in_place
from ftd.core.incidents import counts_steps
from ftd.core.lifecycle import Lifecycle
from ftd.core.membership import suspects
from ftd.core.membership.liveness import Liveness
from ftd.core.membership.peers import LastReports
from ftd.core.membership.roll_call import RollCall
from ftd.core.timing import Pace
from ftd.protocol.job.peers import Report
from ftd.protocol.records import Generation, Member, View


class RollCaller:
    """Turns the hosts' last reports into a `RollCall`, for one generation."""

    def __init__(
        self,
        me: Member,
        generation: Generation,
        lifecycle: Lifecycle,
        liveness: Liveness,
        local: LocalTrainers,
        detectors: Detectors,
        now: float,
    ) -> None:
        self.listening_since = now  # earlier silence says nothing about a member
        self.benched: set[str] = set()  # the nonces of spares that sit out
        self.exits = ExitWatch(generation.number)
        self._me, self._generation, self._lifecycle = me, generation, lifecycle
        self._liveness, self._local, self._detectors = liveness, local, detectors
        self._nonces = {member.nonce for member in generation.members}
        self._names = {member.name for member in generation.members}
        self._trained_s = 0.0

    def call(
        self, view: View, heard: LastReports, needs_all: bool, rescue_s: float, now: float
    ) -> RollCall:
        """`needs_all` is whether some decision is waiting for every member's daemon."""
        generation, lifecycle = self._generation, self._lifecycle
        pace = self._local.pace(view)._replace(longest_s=self._detectors.hang_watch.longest_s)
        stopping_s = lifecycle.stop_timer.elapsed(now)
        is_overdue = stopping_s > pace.stop(rescue_s)
        present, behind, lost = self._sort_members(view, heard, needs_all, is_overdue, now)
        if admits_in_place(view, present):
            pace = pace._replace(in_place_s=view.state.in_place_s)
        if lifecycle.is_stopping:
            present = self.exits.update(present, stopping_s, pace, rescue_s)
        spares = [
            report
            for nonce, (report, heard_at) in heard.items()
            if nonce not in self._nonces
            and now - heard_at < timing.REPORT_STALE_S
            and not self._liveness.is_gone(report.member, now)
        ]
        steps = [report.progress.step for report in present if report.progress]
        attached = any(report.facts.attached for report in present)
        generation = self._generation = _as_resumed(generation, present)
        own_checkpoints = generation.resumed_at is not None or bool(
            generation.own_progress and not any(steps)
        )
        reached = max([generation.start_step, *steps])
        hooked = counts_steps(generation) or attached or own_checkpoints
        step_s, idle_s = self._local.step_s or generation.step_s, self._local.idle_for(now)
        if hooked:
            # The typical step wavers, and a benched host's wait must not start again for that.
            trained_s = max(self._trained_s, (reached - generation.start_step) * step_s)
            self._trained_s = trained_s
            progressed = reached > max(generation.restart_counts.high_water, generation.start_step)
        else:
            failures = [r.facts.failure for r in present if r.facts.failure]
            progressed = generation.training and seems_to_progress(
                view.state.settings, generation.restart_counts, failures, idle_s
            )
            trained_s = idle_s * progressed
        evidence = self._update_suspects(spares, trained_s, progressed, pace)
        hosts = [*present, *behind, *spares]
        return RollCall(
            view=view,
            generation=generation,
            present=present,
            behind=behind,
            lost=lost,
            spares=[
                replace(r, cooling=True) if r.member.nonce in self.benched else r for r in spares
            ],
            inventory=take_inventory(
                view, map(without_recyclable, hosts) if lifecycle.is_halted else hosts
            ),
            reached=reached,
            progressed=progressed,
            hooked=hooked,
            planned=lifecycle.is_planned,
            step_s=step_s,
            idle_s=idle_s,
            starting_s=self._local.starting_s,
            trained_s=trained_s,
            pace=pace,
            suspects=evidence,
            own_checkpoints=own_checkpoints,
        )

    def _sort_members(
        self, view: View, heard: LastReports, needs_all: bool, is_overdue: bool, now: float
    ) -> tuple[list[Report], list[Report], dict[Member, str]]:
        """Returns those present, those behind and those lost. One that is unheard is in none."""
        present, behind, lost = [], [], {}
        silent, long_ago = self._liveness.unanswered_since, now - timing.DAEMON_SILENCE_S
        for member in self._generation.members:
            last, heard_at = heard.get(member.nonce, (None, 0.0))
            report = last if last and last.generation == self._generation.number else None
            # A shortcut for large jobs, in which nearly every member is plainly there.
            in_doubt = report is None or heard_at < long_ago or member.nonce in silent
            if in_doubt and (
                why := self._why_lost(view, member, report, heard_at, needs_all, is_overdue, now)
            ):
                lost[member] = why
            elif report is not None:
                present.append(report)
            elif last is not None:
                behind.append(last)
        return present, behind, lost

    def _why_lost(
        self,
        view: View,
        member: Member,
        report: Report | None,
        heard_at: float,
        needs_all: bool,
        is_overdue: bool,
        now: float,
    ) -> str:
        """Returns the evidence that the member is lost, or "" if it is not."""
        if member == self._me:
            return ""
        if self._liveness.refused(member):
            return "its launcher is gone"
        if self._liveness.is_gone(member, now):
            return "it stopped answering"
        # Trainers outlive a daemon, so its silence counts only while something waits for it.
        never_began = report is None and not view.state.resumed
        is_idle = self._lifecycle.is_halted or not self._generation.training or self._local.done
        quiet_for = now - max(heard_at if report else 0, self.listening_since)
        if (needs_all or is_idle or never_began) and quiet_for > timing.DAEMON_SILENCE_S:
            return "its daemon does not answer"
        return NOT_STOPPED if is_overdue and report is None else ""

    def _update_suspects(
        self, spares: list[Report], trained_s: float, progressed: bool, pace: Pace
    ) -> suspects.Suspects:
        """Drops the evidence against cleared hosts, and counts this generation's training."""
        cleared = {*(r.member.name for r in spares if r.cooldown_cleared), *self._detectors.cleared}
        known = tuple(s for s in self._generation.restart_counts.suspects if s.host not in cleared)
        known = suspects.after_training(known, self._names, trained_s, progressed, pace)
        out = suspects.benched(known)
        self.benched = {r.member.nonce for r in spares if r.member.name in out and not r.leave}
        return known


def _as_resumed(generation: Generation, present: list[Report]) -> Generation:
    """Returns the generation with the step at which its script has resumed by itself, if it has."""
    if generation.resumed_at is None:
        for report in present:
            if report.progress and report.progress.resumed_at is not None:
                return replace(generation, resumed_at=report.progress.resumed_at)
    return generation
