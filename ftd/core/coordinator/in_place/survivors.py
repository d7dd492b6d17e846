"""Whose processes could go on into the next generation, and what rules that out."""

from dataclasses import dataclass
from functools import cached_property

from ftd.core.detection.failure_blame import is_excused
from ftd.core.detection.hang_blame import hosts_of
from ftd.core.detection.parked import common_fitness, common_parked
from ftd.core.membership.roll_call import RollCall
from ftd.protocol.consistency import KnownDifferences
from ftd.protocol.job.facts import Failure
from ftd.protocol.job.in_place import Fitness, Parked
from ftd.protocol.job.peers import Report
from ftd.protocol.records import Cause

NO_FITNESS = "the trainers had yet to finish their first step"
_DEATHS = ("signal", "abort", "exit")


@dataclass(frozen=True)
class Survivors:
    """Sorts the members that are present, for one turn. A host is kept or dropped whole."""

    roll: RollCall
    hang: Cause | None
    known: KnownDifferences

    @cached_property
    def dropped(self) -> list[Report]:
        """The hosts whose trainers are dead, hung or not to be trusted. Nothing waits for them."""
        hang = self.hang
        hung = {hang.host, *hosts_of(self.roll, set(hang.ranks))} if hang else set()
        return [r for r in self.roll.present if r.member.name in hung or _drops_out(r)]

    @cached_property
    def awaited(self) -> list[Report]:
        """The hosts that are to park, leaving ones included."""
        dropped = {report.member.nonce for report in self.dropped}
        return [report for report in self.roll.present if report.member.nonce not in dropped]

    @property
    def are_all(self) -> bool:
        return len(self.awaited) == len(self.roll.generation.members)

    @cached_property
    def fitnesses(self) -> list[Fitness]:
        return [r.progress.fitness for r in self.awaited if r.progress and r.progress.fitness]

    @cached_property
    def fitness(self) -> Fitness | None:
        """What they can follow, once each has said."""
        is_known = self.awaited and len(self.fitnesses) == len(self.awaited)
        return common_fitness(self.fitnesses) if is_known else None

    @cached_property
    def unparked(self) -> list[Report]:
        """The awaited hosts that have yet to park for good."""
        return [r for r in self.awaited if (parked := parked_of(r)) is None or parked.held]

    @cached_property
    def parked(self) -> Parked | None:
        """What they hold, once all have parked for good and every member is accounted for."""
        if self.unparked or not self.awaited or not self.roll.is_complete:
            return None
        return common_parked([parked for r in self.awaited if (parked := parked_of(r))])

    @cached_property
    def cannot_park(self) -> str:
        """Why some awaited rank will never park, if that is so."""
        roll = self.roll
        if roll.own_checkpoints or not roll.hooked:
            return "the script has not entered supervise(), which --in-place needs"
        if obstacle := next((f.obstacle for f in self.fitnesses if f.obstacle), ""):
            return obstacle
        for report in self.awaited:
            if failure := _failure(report):
                fix = ", in a collective outside run.attempt() or in a restore"
                where = fix * (failure.kind == "follow_on")
                return f"rank {failure.rank} raised an error{where}"
        for report in roll.present:
            progress, facts = report.progress, report.facts
            has_exited = facts.generation == report.generation and facts.exited
            if has_exited or (progress and progress.left and not _failure(report)):
                return f"a rank of host {report.member.name} has left its supervise() block"
        return NO_FITNESS if any(map(self._is_starting, self.awaited)) else ""

    def _is_starting(self, report: Report) -> bool:
        """Whether a host lacks fitness for want of a first step, and not only of a message.

        Trainers repeat it to a new daemon, and to each generation that they are handed over to.
        """
        generation, progress = self.roll.generation, report.progress
        if generation.in_place or (progress and progress.fitness):
            return False
        has_stepped = progress is None or progress.step > generation.start_step
        return not (self.roll.view.state.resumed and has_stepped)

    @property
    def objection(self) -> str:
        """Why none of them can go on, whoever the next members are."""
        if self.cannot_park:
            return self.cannot_park
        if any(r.progress and r.progress.stop_at is not None for r in self.roll.present):
            return "the script has called run.stop()"
        if self.known.own_weights:
            return self.known.own_weights
        if self.roll.is_complete and all(report.leave for report in self.awaited):
            return "no host is left whose trainers could all go on"
        return ""


def parked_of(report: Report) -> Parked | None:
    return report.progress.parked if report.progress else None


def _failure(report: Report) -> Failure | None:
    return report.facts.failure if report.facts.generation == report.generation else None


def _drops_out(report: Report) -> bool:
    if report.leave and report.leave.kind == "unhealthy":
        return True
    if failure := _failure(report):
        return failure.kind in _DEATHS or is_excused(report.facts)
    facts = report.facts
    return report.stopping or (
        facts.generation == report.generation and facts.trainers == "stopped"
    )
