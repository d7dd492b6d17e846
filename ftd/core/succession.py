"""What follows a generation whose trainers have stopped: the next one, or the job's end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ftd.core.inventory import Stock, choose_restore
from ftd.core.membership import launch_order, pick
from ftd.core.restarts import Verdict, is_excused, judge
from ftd.protocol.job import Failure, Report
from ftd.protocol.records import Cause, Ended, Generation, Member, Restore, View, Vigil
from ftd.protocol.snapshots import SnapshotId

_WITHOUT_CULPRIT = ("hang", "abort", "follow_on")


@dataclass(frozen=True)
class RollCall:
    view: View
    generation: Generation
    present: Sequence[Report]  # members, in rank order
    behind: Sequence[Report]  # members that have yet to see this generation
    lost: Mapping[Member, str]  # with the evidence
    spares: Sequence[Report]
    stocks: dict[SnapshotId, Stock]
    reached: int
    progressed: bool
    hooked: bool  # otherwise `progressed` only says that the trainers lasted a while
    planned: bool  # the trainers were stopped for a change, not for a failure
    step_s: float
    idle_s: float
    starting_s: float  # what the first step took beyond a typical one

    @property
    def candidates(self) -> list[Report]:
        """A host that was put out must know it before its offer to join counts."""
        return [r for r in self.spares if r.generation == self.generation.number]

    def staying(self, without: str = "") -> list[Member]:
        return [r.member for r in self.present if r.leave is None and r.member.name != without]

    def next_members(self, without: str = "") -> list[Member]:
        settings = self.view.state.settings
        if self.generation.training:
            return pick(settings, self.staying(without), self.candidates)
        if self.generation.opens is None:
            warm = [r.member for r in self.present if r.leave is None and r.facts.warm]
            return pick(settings, warm, self.candidates)
        # Nobody has had a rank yet. The founder keeps a place, since it coordinates.
        founder = [r.member for r in self.present if r.leave is None]
        if not all(r.facts.warm for r in self.present if r.leave is None):
            return []
        return sorted(pick(settings, founder, self.candidates), key=launch_order)


def succeed(roll: RollCall, vigil: Vigil, hang: Cause | None = None) -> Generation | Ended:
    generation = roll.generation
    verdict = _verdict(roll, hang)
    ranks = generation.ranks()
    causes = [Cause("lost", m.name, tuple(ranks[m.nonce]), why) for m, why in roll.lost.items()]
    causes += verdict.causes
    if verdict.give_up:
        return Ended("failed", verdict.give_up, tuple(causes))

    members = roll.next_members()
    bench = verdict.bench or _unproven_joiner(roll, verdict)
    if bench and (others := roll.next_members(without=bench)):
        members = others
        causes.append(Cause("benched", bench))
    world_size = sum(member.nproc for member in members) or None
    restore, rolls_back = _restore_point(roll, verdict, world_size)
    if restore is None and any(cause.kind == "corrupt" for cause in causes):
        reason = "no older checkpoint is left; repair the store, or start again under a new id"
        return Ended("failed", reason, tuple(causes))
    if rolls_back and verdict.causes[0].kind != "corrupt":
        causes.append(Cause("distrusted", detail=f"step {generation.start_step}"))

    chosen = members or _caretakers(roll)
    causes += [
        replace(report.leave, ranks=tuple(ranks[report.member.nonce]))
        for report in roll.present
        if report.leave
    ]
    if members and generation.opens is not None:
        causes.append(Cause("formed"))
    elif members:
        causes += [Cause("joined", m.name) for m in members if m.nonce not in ranks]
    ports = {r.member.nonce: r.facts.master_port for r in (*roll.present, *roll.spares)}
    start = restore.snapshot.step if restore else 0
    stops = [generation.stop_at, *(r.progress.stop_at for r in roll.present if r.progress)]
    useful_s = (start - generation.start_step) * roll.step_s
    wasted_s = roll.starting_s + roll.idle_s + max(roll.reached - start, 0) * roll.step_s
    names = {member.name for member in members}
    return Generation(
        number=generation.number + 1,
        members=tuple(chosen),
        training=bool(members),
        causes=tuple(causes) or (Cause("interrupted"),),
        restore=restore,
        master_port=ports[chosen[0].nonce],
        rolls_back=rolls_back,
        # Steps lost with a host are new ground again.
        tally=replace(verdict.tally, high_water=start) if roll.lost else verdict.tally,
        stop_at=min((step for step in stops if step is not None), default=None),
        reached=max(roll.reached, start),
        step_s=roll.step_s,
        idle_s=roll.idle_s,
        vigil=replace(vigil, ejected=tuple(e for e in vigil.ejected if e.host not in names)),
        useful_s=max(generation.useful_s + useful_s, 0),
        wasted_s=0 if generation.opens else generation.wasted_s + wasted_s,
    )


def _verdict(roll: RollCall, hang: Cause | None) -> Verdict:
    current = [r for r in roll.present if r.facts.generation == roll.generation.number]
    # What fails on broken hardware says nothing about the script.
    failures = [
        (report.member, report.facts.failure)
        for report in current
        if report.facts.failure
        and not is_excused(report.facts)
        and not (report.leave and report.leave.kind == "unhealthy")
    ]
    disturbed = bool(roll.lost) or roll.planned or any(r.leave for r in roll.present)
    # A host that was missed, and is back, finds its collectives broken by the others' stop.
    disturbed |= any(report.lost_touch for report in current)
    cause = hang
    if hang is not None:
        failures = [(roll.generation.members[0], Failure("hang", 0, hang.detail))]
    if not disturbed and failures and all(f.kind in _WITHOUT_CULPRIT for _, f in failures):
        cause = _early_exit(current, hang) or hang
    verdict = judge(
        roll.view.state.settings,
        roll.generation.tally,
        failures,
        disturbed=disturbed,
        reached=roll.reached,
        progressed=roll.progressed,
        hooked=roll.hooked,
        lasted_s=roll.idle_s,
    )
    if cause is None:
        return verdict
    return verdict._replace(causes=(cause,), bench="", tally=replace(verdict.tally, suspect=""))


def _early_exit(reports: Sequence[Report], hang: Cause | None) -> Cause | None:
    """A rank that ended well by its own lights, and so left the others without their peer."""
    gone = [r for r in reports if r.facts.exited]
    if not gone:
        return None
    first = min(gone, key=lambda report: report.progress.step if report.progress else -1)
    stacks = hang.stacks if hang else ()
    return Cause("quit", first.member.name, first.facts.exited[:1], stacks=stacks)


def _unproven_joiner(roll: RollCall, verdict: Verdict) -> str:
    """If collectives have not worked since a host joined, that host is the thing to take away."""
    if roll.reached > roll.generation.start_step:
        return ""
    if [cause.kind for cause in verdict.causes] != ["collective"]:
        return ""
    return next((c.host for c in reversed(roll.generation.causes) if c.kind == "joined"), "")


def _restore_point(
    roll: RollCall, verdict: Verdict, world_size: int | None
) -> tuple[Restore | None, bool]:
    view, current = roll.view, roll.generation.restore
    checkpoints = view.state.checkpoints
    if verdict.distrust_restore and current is not None:
        if verdict.causes[0].kind == "corrupt":
            older = choose_restore(view, roll.stocks, checkpoints, world_size, current.snapshot)
            return older, True
        loaded = any(report.facts.attached for report in roll.present)
        if loaded and roll.reached <= current.snapshot.step:
            # Memory holds only near relatives of the state that crashes.
            earlier = SnapshotId(current.snapshot.step, -1)
            if older := choose_restore(view, {}, checkpoints, world_size, earlier):
                return older, True
    return choose_restore(view, roll.stocks, checkpoints, world_size), False


def _caretakers(roll: RollCall) -> list[Member]:
    """Who keeps the ledger while there are too few hosts to train."""
    heirs = [r.member for r in roll.candidates if r.eligible and r.leave is None]
    remaining = [r.member for r in roll.present if not r.facts.exiting]
    return roll.staying() or heirs[:1] or remaining or [r.member for r in roll.present]


def needs_new_caretakers(roll: RollCall) -> bool:
    return set(_caretakers(roll)) != set(roll.generation.members)
