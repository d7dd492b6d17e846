"""The state that parked trainers go on from.

They *carry on* with what they hold, if that is what a restore would give them. Joiners are then
*admitted* with a snapshot of the same boundary. Otherwise all *reload* a snapshot.
"""

from ftd.core.checkpoint.inventory import SnapshotCopies, choose_restore
from ftd.core.coordinator.in_place.seating import Seating
from ftd.core.coordinator.in_place.standbys import set_up_size
from ftd.core.coordinator.in_place.survivors import Survivors
from ftd.core.coordinator.next_generation import InPlacePlan
from ftd.core.ledger import is_committed
from ftd.protocol.job.in_place import Fitness, Parked
from ftd.protocol.records import InPlace
from ftd.protocol.snapshots import SnapshotId


def settle_at(parked: Parked, fitness: Fitness) -> int:
    """Returns the boundary at which ranks in doubt are to park.

    It is that of the furthest other rank. If all are in doubt, all have the whole gradient, and
    finish the step, unless shards may need another collective for that.
    """
    if parked.sure_of is not None:
        return parked.sure_of
    return 0 if parked.step is None else parked.step + (fitness.block == 1)


def _were_compared(survivors: Survivors) -> bool:
    before = survivors.roll.generation.in_place
    return survivors.known.compared or bool(before and before.compared)


def keeps_state(survivors: Survivors, fitness: Fitness, seating: Seating, alike: bool) -> bool:
    """Whether kept processes that are at one boundary hold what a restore would give them.

    `alike` is whether their small values are equal.
    """
    return not _why_not_kept(survivors, fitness, seating, alike)


def _why_not_kept(survivors: Survivors, fitness: Fitness, seating: Seating, alike: bool) -> str:
    generation = survivors.roll.generation
    if seating == (generation.members, ()):
        return ""
    keeps_rank_0 = seating.keeps_rank_0(generation)
    harmless = ("random", "buffers") if keeps_rank_0 else ("random",)
    if not _were_compared(survivors):
        return "the ranks had yet to be compared"
    if differing := [s.entry for s in survivors.known.differing if s.kind not in harmless]:
        return f"the ranks differ in {differing[0]}"
    if fitness.per_rank or not alike:
        return "the ranks hold values of their own"
    if fitness.scripted and not keeps_rank_0:
        return "rank 0 alone may have changed an entry of the script's, such as a dict"
    # A joiner loads the generators of its rank, which a process that has moved would share.
    is_moved = seating.joiners and not seating.keeps_ranks(generation)
    return "the ranks have moved" if is_moved else ""


def has_all_ranks(survivors: Survivors, copies: SnapshotCopies | None) -> bool:
    """Whether every awaited rank has its file in the snapshot."""
    ranks = survivors.roll.generation.ranks()
    awaited = (rank for report in survivors.awaited for rank in ranks[report.member.nonce])
    return copies is not None and all(rank in copies.rank_copies for rank in awaited)


def plan_resumption(
    survivors: Survivors, parked: Parked, seating: Seating, keeps: bool, saved: SnapshotId | None
) -> InPlacePlan | str:
    """Returns how the next generation begins, or why the trainers have to restart.

    `keeps` is as `keeps_state` says. `saved` is a snapshot of the very boundary they are parked at.
    """
    roll, step = survivors.roll, parked.step
    generation, state = roll.generation, roll.view.state
    # A rank cannot go forward to a place in its script that it has not reached.
    reached = {
        snapshot: copies
        for snapshot, copies in roll.inventory.items()
        if step is not None
        or snapshot.generation != generation.number
        or has_all_ranks(survivors, copies)
    }
    limit = None if step is None else SnapshotId(step + 1, -1)
    if limit is not None and is_committed(state, limit):
        return f"a checkpoint is newer than step {step}, which the surviving ranks hold"
    restore = choose_restore(roll.view, reached, state.checkpoints, limit)
    can_admit = restore is not None and restore.snapshot == saved
    reloads = step is None or not keeps or (bool(seating.joiners) and not can_admit)
    if reloads or step is None:
        if restore is None:
            return "the ranks have to go back, and there is no snapshot yet"
        if (step := restore.snapshot.step) < parked.earliest:
            return (
                f"the ranks have to go back to step {step}, but its snapshot is from before the "
                "script's present epoch or loop"
            )
    in_place = InPlace(
        since=generation.set_up_in,
        set_up_size=set_up_size(generation),
        step=step,
        joiners=seating.joiners,
        reloads=reloads,
        compared=_were_compared(survivors),
    )
    why_back, fitness = "", survivors.fitness
    if seating.members and fitness and fitness.block > 1 and step < (parked.step or 0):
        why_back = _why_not_kept(survivors, fitness, seating, parked.alike)
        why_back = why_back or "a host that joins needs shards that only a snapshot has"
    return InPlacePlan(seating.members, restore, in_place, why_back)
