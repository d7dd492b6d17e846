"""What follows a generation whose trainers have stopped: the next one, or the job's end."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ftd.core.culprits import find_fault
from ftd.core.inventory import choose_restore
from ftd.core.overdue import saved_step
from ftd.core.restarts import Verdict, judge
from ftd.core.roll import RollCall
from ftd.core.suspects import benched
from ftd.protocol.records import Cause, Ended, Generation, Member, Restore, Vigil
from ftd.protocol.snapshots import SnapshotId


def succeed(
    roll: RollCall, vigil: Vigil, hang: Cause | None, late: Collection[str], found: Sequence[Cause]
) -> Generation | Ended:
    """`late` names the hosts whose trainers failed well after the first.

    `found` is what the comparison of the ranks has against going on.
    """
    generation = roll.generation
    verdict = judge(roll, find_fault(roll, hang, late))
    ranks = generation.ranks()
    causes = [Cause("lost", m.name, tuple(ranks[m.nonce]), why) for m, why in roll.lost.items()]
    causes += (*verdict.causes, *found)
    if verdict.give_up:
        return Ended("failed", verdict.give_up, tuple(causes))

    members = roll.next_members(verdict.tally.suspects)
    out = set(benched(verdict.tally.suspects)) - {member.name for member in members}
    causes += [Cause("benched", m.name) for m in roll.staying() if members and m.name in out]
    known_bad = {s.host for s in verdict.tally.suspects if s.benched and s.proven}
    causes += [Cause("needed", member.name) for member in members if member.name in known_bad]
    restore, rolls_back = _restore_point(roll, verdict)
    if restore is None and any(cause.kind == "corrupt" for cause in causes):
        reason = "no older checkpoint is left; repair the store, or start again under a new id"
        return Ended("failed", reason, tuple(causes))
    if rolls_back and verdict.causes[0].kind != "corrupt":
        causes.append(Cause("distrusted", detail=f"step {generation.start_step}"))

    if restore and verdict.unfinished is not None and restore.snapshot.step > verdict.unfinished:
        first = verdict.causes[0]
        causes.append(Cause("skipped", first.host, first.ranks, f"step {verdict.unfinished}"))

    causes += _why_not_rescued(roll, restore.snapshot.step if restore else 0)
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
    # A loop that `break` ended would otherwise go on, after a fault in what follows the block.
    left_at = {r.progress.left_at and r.progress.left_at[0] for r in roll.present if r.progress}
    stops += [start] * (left_at == {start} and restore is not None and restore.snapshot.final)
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


def _why_not_rescued(roll: RollCall, start: int) -> list[Cause]:
    rescued = (stock for s, stock in roll.stocks.items() if s.final and s.step > start)
    reasons = (s.comparison for s in rescued if s.shared_copies and not s.layout.sharded)
    return [Cause("unrescued", detail=why) for why in reasons if isinstance(why, str)][:1]


def _restore_point(roll: RollCall, verdict: Verdict) -> tuple[Restore | None, bool]:
    view, current = roll.view, roll.generation.restore
    checkpoints = view.state.checkpoints
    if verdict.distrust_restore and current is not None:
        if verdict.causes[0].kind == "corrupt":
            older = choose_restore(view, roll.stocks, checkpoints, current.snapshot)
            return older, True
        loaded = any(report.facts.attached for report in roll.present)
        if loaded and roll.reached <= current.snapshot.step:
            # Memory holds only near relatives of the state that crashes.
            earlier = SnapshotId(current.snapshot.step, -1)
            if older := choose_restore(view, {}, checkpoints, earlier):
                return older, True
    limit = None
    if verdict.redo and verdict.unfinished is not None:
        limit = SnapshotId(max(verdict.unfinished, saved_step(view)) + 1, -1)
    return choose_restore(view, roll.stocks, checkpoints, limit), False


def _caretakers(roll: RollCall) -> list[Member]:
    """Who keeps the ledger while there are too few hosts to train."""
    heirs = [r.member for r in roll.candidates if r.eligible and r.leave is None]
    remaining = [r.member for r in roll.present if not r.facts.exiting]
    return roll.staying() or heirs[:1] or remaining or [r.member for r in roll.present]


def needs_new_caretakers(roll: RollCall) -> bool:
    return set(_caretakers(roll)) != set(roll.generation.members)
