"""Decides when a job that finishes no step has hung.

A long wait looks the same as a hang, and a wrong verdict costs a restart. So no limit is fixed.
Each stage of the script (a step, the first step, start-up, saving, a phase) has its own, learnt
from the longest that the stage has taken and still ended. There are two limits: a short one while
no rank shows a sign of work, and a long one while some rank does. Each hang at the same step raises
them, so a wait that is merely long gets through in the end.

`HangWatch.update` says how much time is left. `Detectors._watch_for_hang` declares the hang when
none is, and `hang_suspects.py` names the rank. `early_hangs.py` has the one case in which it does
not wait that long.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ftd.core.timing import QUIET_STEP_S, QUIET_STEPS, Pace
from ftd.protocol.job.peers import Report
from ftd.protocol.job.progress import STAGES, Stage
from ftd.protocol.records import Generation, JobState, StageDuration

_STARTING: tuple[Stage, ...] = ("start", "first")

RAISE_BY = 3  # for each hang at one step
# A second hang there costs its host its place, so first a wait that is merely long gets this.
SECOND_CHANCE_S = 120.0
WORKING_MARGIN = 3
# A run's first start-up cannot be told from a script without hooks, which is watched this long.
FIRST_START_WATCHED_S = 3600.0
STALLED_START_S = 30.0
_BLUR_S = 0.5  # by which two timings of one pause may differ


class HangLimits(NamedTuple):
    """How long a stage may go without a finished step."""

    quiet_s: float  # with no sign of work on any rank
    working_s: float


class _Rule(NamedTuple):
    """A stage's limits before it has learnt any, and the least that it can learn."""

    unlearnt_s: float
    least_s: float
    margin: float  # over the longest quiet time so far
    working_s: float


_RULES: dict[Stage, _Rule] = {
    "step": _Rule(QUIET_STEP_S, QUIET_STEP_S, 1.5, 1800),
    "first": _Rule(300, 30, 3, 3600),
    "start": _Rule(600, 60, 3, 3600),
    "save": _Rule(900, 900, 3, 3600),
    "phase": _Rule(1800, 600, 3, 6 * 3600),
}


def most_patient(stages: Iterable[Stage]) -> Stage:
    """Returns the stage with the longest limit, ignoring ranks that have left the block.

    Ranks wait for each other, so one rank's slow stage holds up all of them.
    """
    return max((s for s in stages if s != "left"), key=STAGES.index, default="left")


class HangWatch:
    """Times the present stall against its limits, and learns them, for one generation."""

    def __init__(self, generation: Generation, state: JobState, now: float) -> None:
        self._generation, self._settings = generation, state.settings
        self._durations = {
            duration.stage: duration for duration in generation.detector_state.durations
        }
        # These count once the first step has finished, if this watch saw it begin.
        self._starting = {} if state.resumed else {s: StageDuration(s, 0, 0) for s in _STARTING}
        self.stage: Stage = "start"
        self.limits = HangLimits(float("inf"), float("inf"))
        self._start = generation.start_step
        self._floor = self._reached = self._start  # the slowest and the fastest host
        self._work = 0
        self._counts_steps, self._first_start_s = generation.step_s > 0, 0.0
        self.outlasted = False  # what was last taken for a hang has come again, and has ended
        self.restart(now)

    @property
    def durations(self) -> tuple[StageDuration, ...]:
        return tuple(self._durations.values())

    @property
    def longest_s(self) -> float:
        return max((duration.total_s for duration in self._durations.values()), default=0)

    @property
    def longest_quiet_step_s(self) -> float:
        return self._durations["step"].quiet_s if "step" in self._durations else 0

    @property
    def knows_pace(self) -> bool:
        carried = self._generation.detector_state
        return carried.knows_pace or self._floor - self._start >= QUIET_STEPS

    @property
    def is_in_known_step(self) -> bool:
        """Whether all ranks are in an ordinary step, of a job that has shown what those take."""
        return self.stage == "step" and self._floor > self._start and self.knows_pace

    def adopt(self, durations: Iterable[StageDuration]) -> None:
        """Takes in durations, and keeps the longest of each stage."""
        for duration in durations:
            self._durations[duration.stage] = _longer(duration, self._durations.get(duration.stage))

    def start_at(self, step: int) -> None:
        """Takes the step at which a script has resumed by itself."""
        if step != self._start:
            self._start = self._floor = self._reached = step

    def restart(self, now: float) -> None:
        """Starts timing anew. Time that went unobserved is no hang, and teaches no limit."""
        self._began_at = self._worked_at = now
        # Unlike `_worked_at`, this stands when a host only reports a step that others have.
        self.still_since = now
        self._longest_quiet = 0.0

    def quiet_for(self, now: float) -> float:
        return now - self._worked_at

    def stalled_for(self, now: float) -> float:
        return now - self._began_at

    def update(self, reports: Sequence[Report], pace: Pace, now: float) -> float:
        """Returns the seconds left until the job counts as hung."""
        at_prompt = any(report.progress and report.progress.at_prompt for report in reports)
        # Parked ranks wait for the coordinator, which has deadlines of its own.
        if at_prompt or all(report.progress and report.progress.parked for report in reports):
            self.restart(now)
            return float("inf")
        steps = [report.progress.step for report in reports if report.progress]
        stage = most_patient(map(_stage, reports))
        floor, reached = min(steps, default=self._floor), max(steps, default=self._reached)
        work = sum(r.facts.work + (r.progress.work if r.progress else 0) for r in reports)
        # An early verdict goes by `still_since`, so its limit must be learnt on that clock.
        quiet_s = now - self.still_since if self._settings.in_place else self.quiet_for(now)
        self._longest_quiet = max(self._longest_quiet, quiet_s)
        has_moved = stage != self.stage or work != self._work or reached > self._reached
        still_since = now if has_moved else self.still_since
        if stage != self.stage or floor > self._floor:
            self._learn(floor, pace, now)
            self.restart(now)
        elif has_moved:
            self._worked_at = now
        self.still_since = still_since
        self.stage, self._floor, self._reached, self._work = stage, floor, reached, work
        if not self._counts_steps and any(report.facts.attached for report in reports):
            # The other hosts get as long as this one took to start, on top of their limit.
            self._counts_steps, self._first_start_s = True, self.stalled_for(now)
        if stage == "left" or not self._counts_steps or self._settings.hang_timeout == 0:
            return float("inf")
        self.limits = self._limits(stage, pace)
        return min(
            self.limits.quiet_s - self.quiet_for(now), self.limits.working_s - self.stalled_for(now)
        )

    def _learn(self, floor: int, pace: Pace, now: float) -> None:
        """Records the duration of the stage that has just ended by itself."""
        quiet_s = round(self._longest_quiet, 1 if self._settings.in_place else None)
        duration = StageDuration(self.stage, quiet_s, round(self.stalled_for(now)))
        carried = self._generation.detector_state
        if self._reached == carried.hang_step and self.stage != "start" and floor > self._floor:
            usual_s = self._usual_first_s if self.stage == "first" else 0
            beyond_s = duration.quiet_s - max(usual_s, pace.step_s)
            self.outlasted |= beyond_s >= max(QUIET_STEP_S, pace.step_s)
        if carried.early_limit_s and self.stage in ("step", "first") and floor > self._floor:
            # A new process's first step is long for reasons of its own.
            is_comparable = self.stage == "step" or self._is_warm
            self.outlasted |= is_comparable and quiet_s >= carried.early_limit_s - _BLUR_S
        if self.stage in self._starting:
            self._starting[self.stage] = _longer(duration, self._starting[self.stage])
        elif self.stage not in _STARTING:
            self.adopt([duration])
        if floor > self._start and self._starting:
            first, usual_s = self._starting["first"], self._usual_first_s
            self.adopt(self._starting.values())
            # The step that was taken for a hang has ended after all, and its like will come again.
            if self._start == self._generation.detector_state.hang_step:
                self.adopt([StageDuration("step", max(first.quiet_s - usual_s, 0), first.total_s)])
            self._starting = {}

    @property
    def _is_warm(self) -> bool:
        """Whether every rank has finished steps in the process that it has now."""
        in_place = self._generation.in_place
        return in_place is not None and not in_place.joiners

    @property
    def _usual_first_s(self) -> float:
        """How long this generation's first step may be quiet only for being the first."""
        known = self._durations.get("first")
        return known.quiet_s if known and not self._is_warm else 0

    def _limits(self, stage: Stage, pace: Pace) -> HangLimits:
        rule, learnt = _RULES[stage], self._durations.get(stage)
        override, carried = self._settings.hang_timeout, self._generation.detector_state
        if override is not None and stage == "step":
            return HangLimits(override, override)
        raised = RAISE_BY**carried.hangs if self._reached == carried.hang_step else 1
        step_limit = override or max(pace.quiet_step, SECOND_CHANCE_S / RAISE_BY * (raised > 1))
        own_s = max(rule.least_s, rule.margin * learnt.quiet_s) if learnt else rule.unlearnt_s
        quiet_s = max(
            own_s * (raised if stage == carried.hang_stage else 1),
            step_limit * raised,
            rule.unlearnt_s + 2 * self._first_start_s if stage == "start" and not learnt else 0,
            # A restore waits for the store.
            self._settings.store_timeout + rule.least_s if stage == "save" else 0,
        )
        working_s = max(rule.working_s * raised, WORKING_MARGIN * learnt.total_s if learnt else 0)
        return HangLimits(quiet_s, max(working_s, WORKING_MARGIN * quiet_s))


def _longer(duration: StageDuration, known: StageDuration | None) -> StageDuration:
    known = known or duration
    return StageDuration(
        duration.stage, max(duration.quiet_s, known.quiet_s), max(duration.total_s, known.total_s)
    )


def _stage(report: Report) -> Stage:
    """Returns the stage that a host's trainers are in."""
    if report.facts.is_done(report.generation):
        return "left"
    # The launcher has it from the training thread, so also from a rank that holds the GIL.
    stages = (report.progress.stage if report.progress else None, report.facts.stage)
    return most_patient(filter(None, stages)) if any(stages) else "start"
