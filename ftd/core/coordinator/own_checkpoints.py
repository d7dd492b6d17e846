"""A script that keeps its own checkpoints, and calls `heartbeat()`.

ftd sees neither its state nor its files. It knows the step at which the script was told to save,
when each rank has exited, and the step at which the script next begins.
"""

from collections.abc import Iterator, Sequence

from ftd.core.coordinator.leaving import boundary_patience
from ftd.core.incidents import plural
from ftd.core.membership.roll_call import RollCall
from ftd.core.timing import ConditionTimer
from ftd.protocol.job.peers import Report
from ftd.protocol.records import Cause, Member, OwnProgress, StageDuration

FROM_SCRATCH = 1  # the highest first step of a script that has loaded nothing


class OwnSaveWait:
    """Follows the ranks from the first `heartbeat()` that returns True, for one generation."""

    def __init__(self) -> None:
        self.step: int | None = None  # once some rank has been told to save
        self.done: set[Member] = set()  # losing one of these does not harm the save
        self.duration: StageDuration | None = None  # of a save that was cut off
        self.causes: tuple[Cause, ...] = ()  # if the save was cut off
        self._saving, self._quiet = ConditionTimer(), ConditionTimer()
        self._work = 0

    def paused(self) -> None:
        self._saving.reset()
        self._quiet.reset()

    def update(self, roll: RollCall, now: float) -> None:
        saves = roll.own_saves
        if self.step is None:
            self.step = min((save.step for save in saves.values()), default=None)
        if self.step is None or self.causes or self.is_over(roll):
            return
        self.done.update(member for member, save in saves.items() if save.state == "saved")
        work = sum(r.facts.work + (r.progress.work if r.progress else 0) for r in roll.present)
        if work != self._work:
            self._work = work
            self._quiet.reset()
        self._saving.update(True, now)
        self._quiet.update(True, now)

    def is_over(self, roll: RollCall) -> bool:
        """Whether every rank has exited, or has shown that it will not."""
        over = {member for member, save in roll.own_saves.items() if save.state != "saving"}
        over.update(r.member for r in roll.present if r.facts.is_done(roll.generation.number))
        return len(over | self.done) == len(roll.generation.members)

    def gives_up(self, roll: RollCall, leaving: Sequence[Report], now: float) -> bool:
        """Whether the save has had its time. If so, the next one gets longer."""
        took_s, quiet_s = self._saving.elapsed(now), self._quiet.elapsed(now)
        if quiet_s > roll.pace.flush:
            why = f"it showed no sign of work for {quiet_s:.0f} s"
        elif took_s > boundary_patience(leaving, float("inf")):
            why = "--shutdown-timeout is up"
        elif took_s > roll.pace.own_save:
            why = f"it took over {took_s:.0f} s"
        else:
            return False
        self.duration = StageDuration("save", 0, round(took_s))
        detail = f"the script's save at step {self.step} was cut off, as {why}"
        self.causes = (Cause("own_checkpoint", detail=detail),)
        return True

    def saved_step(self, roll: RollCall) -> int | None:
        """Returns the step at which every rank was told to save and then exited, if any."""
        saved = {member for member, save in roll.own_saves.items() if save.state == "saved"}
        return self.step if len(saved | self.done) == len(roll.generation.members) else None


def own_progress(roll: RollCall, saved_at: int | None) -> OwnProgress | None:
    """Returns how far the script has got, for the next generation to compare its start with."""
    before = roll.generation.own_progress
    if not roll.own_checkpoints:
        return None
    # Steps that were lost before count against the next generation that trains.
    if before and not roll.view.state.resumed and roll.reached <= before.step:
        return before
    if saved_at is not None:
        return OwnProgress(max(saved_at, roll.reached), saved=True)
    return OwnProgress(roll.reached)


def own_checkpoint_notices(roll: RollCall) -> Iterator[tuple[str, Cause]]:
    """Yields what may lose work or has no effect, each with a topic that has one notice."""
    start, before = roll.generation.resumed_at, roll.view.state.own_progress
    if start is None:
        return
    if before and start < before.step and not roll.view.state.resumed:
        if start <= FROM_SCRATCH:
            yield _notice(
                "start",
                f"the script began again at step {start} after reaching step {before.step}. Unless "
                "it had no checkpoint yet, it does not resume by itself, and may overwrite the one "
                "that it has; make it load its newest checkpoint at every start",
            )
        elif before.saved:
            yield _notice(
                "start",
                f"the script was told to save at step {before.step} but resumed at step {start}, "
                f"which loses {plural(before.step - start, 'step')}; check that it saves when "
                "heartbeat() returns True, to a place that every host can read",
            )
    for report in roll.present:
        host, first = report.member.name, report.progress and report.progress.resumed_at
        if first is not None and first != start:
            yield _notice(
                "hosts",
                f"the script resumed at step {first} on host {host} but at step {start} on "
                "another; all must load the same checkpoint, and give heartbeat() the same step",
            )
        if not report.facts.attached and roll.trained_s > roll.pace.quiet_step:
            yield _notice(
                "ranks",
                f"some rank on host {host} does not call heartbeat(); until every rank does, hangs "
                "are found late, and a change of hosts loses the steps since the last checkpoint",
            )
    settings = roll.settings
    options = {
        "--resume-from": settings.resume_from,
        "--fresh": settings.fresh,
        "--max-checkpoint-age": settings.max_checkpoint_age,
    }
    for option in filter(options.get, options):
        yield _notice(option, f"{option} has no effect, as the script keeps its own checkpoints")
    if any(save.state == "ignored" for save in roll.own_saves.values()):
        yield _notice(
            "ignored",
            "the script went on training after heartbeat() returned True, so it is stopped with a "
            "signal; make it save and exit there",
        )


def _notice(topic: str, detail: str) -> tuple[str, Cause]:
    return topic, Cause("own_checkpoint", detail=detail)
