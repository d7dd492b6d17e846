"""Trainers of a job with `--in-place`, which park and are handed over, and those that stand by."""

from functools import partial

from msgspec.structs import replace

from ftd.core.checkpoint.boundary import SnapshotNeed
from ftd.protocol.job.facts import FailureKind
from ftd.protocol.job.in_place import Fitness, Parked, StandBy, Standby
from ftd.protocol.job.progress import TrainerOrders
from ftd.sim.buffers import SimBuffers
from ftd.sim.clock import Action
from ftd.sim.machine import Machine
from ftd.sim.script import Ranks, Script
from ftd.sim.trainers import SimTrainers
from ftd.sim.violation import RESTORE, require
from ftd.sim.world import World

HAND_OVER_S = 0.005


def fitness_of(script: Script, ranks: Ranks) -> Fitness:
    """Returns the script's fitness, with what follows from how its state is laid out."""
    generation = ranks.generation
    size = generation.in_place.set_up_size if generation.in_place else generation.world_size
    fitness = replace(script.fitness(ranks), per_rank=script.per_rank)
    if not script.sharded:
        return fitness
    if script.block and size % script.block == 0:
        return replace(fitness, block=script.block)
    return replace(fitness, block=size, resizes=False)


class StandbyTrainers:
    """Do the script's set-up alone, and tell the daemon how that went."""

    def __init__(self, host: Machine, order: StandBy) -> None:
        assert host.view.generation is not None
        self.order, self.is_ready = order, False
        self.name, self.step, self.generation = host.name, 0, host.view.generation
        self.ranks = tuple(range(order.first_rank, order.first_rank + host.me.nproc))
        self._host, self._starts = host, 0
        self.start()

    def start(self) -> None:
        """Begins the set-up, also after a kill."""
        script, self.is_ready = self._host.cluster.script, False
        self._starts += 1
        self._host.tell(standby=Standby(self.order.since))
        self._host.later(script.start_s + script.extra_start_s(self), self._finish, self._starts)

    def _finish(self, start: int) -> None:
        if start != self._starts:
            return
        script, since = self._host.cluster.script, self.order.since
        if script.crashes_on_import(self) or script.lacks_data(self):
            self._host.tell(standby=Standby(since, problem="its set-up raised an error"))
        else:
            self.is_ready = True
            self._host.tell(standby=Standby(since, fitness_of(script, self)))

    def end(self) -> None:
        self._starts += 1
        self._host.tell(standby=None)


class ParkingTrainers(SimTrainers):
    """Ends each step with a commit barrier, and parks where `SimTrainers` would raise.

    One object stands for the processes in one generation. The next one takes over from it.
    """

    def __init__(self, host: Machine, buffers: SimBuffers, world: World) -> None:
        self._epoch = 0  # rises when they leave a step, which drops what was scheduled in it
        self._is_aborted = self._is_committing = self._is_saving = False
        self._in_collective = False
        super().__init__(host, buffers, world)

    @property
    def parked(self) -> Parked | None:
        """What they hold, if they have parked for good."""
        parked = self.progress.parked
        return parked if parked and not parked.held else None

    def later(self, delay: float, action: Action) -> None:
        super().later(delay, partial(self._unless_left, self._epoch, action))

    def _unless_left(self, epoch: int, action: Action) -> None:
        if epoch == self._epoch:
            action()

    # The hand-over

    def _start(self) -> None:
        if self.generation.in_place is None:
            return super()._start()
        self.is_working = False
        self.progress = replace(self.progress, fitness=fitness_of(self.script, self))
        return self.later(HAND_OVER_S, self._enter_block)

    def _load(self) -> tuple[FailureKind, str] | None:
        in_place = self.generation.in_place
        return None if in_place and not in_place.is_loaded_by(self.host.me) else super()._load()

    def hand_over(self, world: World) -> None:
        """Requires that they can be the trainers of the next generation, and leaves this one."""
        in_place, parked, fitness = world.generation.in_place, self.parked, self.progress.fitness
        assert in_place is not None
        who, first = f"in generation {world.generation.number}, {self.name}", self.ranks[0]
        require(parked and fitness, RESTORE, f"{who} is kept, though it has not parked")
        assert parked and fitness
        new_first = world.ranks[self.host.me.nonce].start
        fits = world.size % fitness.block == 0 and (
            fitness.resizes or world.size == self.world.size
        )
        fits &= (new_first - first) % fitness.block == 0
        fits &= fitness.follows_rank or bool(new_first) == bool(first)
        require(fits and not fitness.obstacle, RESTORE, f"{who} cannot follow the change")
        if in_place.reloads:
            require(in_place.step >= parked.earliest, RESTORE, f"{who} cannot go back so far")
        else:
            holds = parked.step == in_place.step and not parked.in_doubt
            is_same = world.generation.members == self.generation.members and not in_place.joiners
            holds &= is_same or not self.script.per_rank
            require(holds, RESTORE, f"{who} goes on from a state that it does not hold")
        self.alive = False
        self._buffers.give_back()

    # A step

    def _join(self, then: Action) -> None:
        if self._is_aborted and not self.hung:
            return self._leave_step()
        self._in_collective = not self.hung
        return super()._join(then)

    def _optimize(self) -> None:
        """Has the whole gradient, and enters the commit barrier."""
        self._is_committing = True
        self._join(self._commit)

    def _commit(self) -> None:
        if self.script.misses_commit(self):
            return self._leave_step()
        self._is_committing = self._in_collective = False
        return super()._optimize()

    def _finish_step(self) -> None:
        self.progress = replace(self.progress, fitness=fitness_of(self.script, self))
        super()._finish_step()

    def fail(
        self, kind: FailureKind, summary: str, os_error: bool = False, maybe_local: bool = False
    ) -> None:
        can_park = self.entered and not self.script.fitness(self).obstacle
        if kind == "follow_on" and can_park and self.script.attempts(self):
            self._leave_step(summary)
        else:
            super().fail(kind, summary, os_error, maybe_local)

    def _leave_step(self, error: str = "") -> None:
        self._abort()
        self.world.leave(self)
        in_doubt, self._is_committing, self._in_collective = self._is_committing, False, False
        self._has_flushed = False
        spoilt = not in_doubt and self.script.is_spoilt(self)
        self._park(
            replace(
                self._here(), step=None if spoilt else self.step, in_doubt=in_doubt, error=error
            )
        )

    def _abort(self) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            self.world.ended.append(self.host)

    # Parked

    def _here(self) -> Parked:
        digest = None if self.ranks == (0,) else self.script.digest(self)
        return Parked(self.step, earliest=self.script.earliest(self), digest=digest)

    def _park(self, parked: Parked) -> None:
        self._epoch += 1
        self._is_held = False
        self.report(urgent=True, parked=parked, stall_samples=())
        self.later(0, self._follow_park)

    def _enter_block(self) -> None:
        self._in_collective = False
        super()._enter_block()

    def obey(self, orders: TrainerOrders) -> None:
        is_able = self.alive and self.entered and not (self.failed or self.holds_gil)
        if orders.park and is_able and not self.progress.left:
            self._abort()
        super().obey(orders)
        if orders.park and is_able:
            self._act(self._follow_park if self.parked else self._interrupt)

    def _interrupt(self) -> None:
        if self._in_collective:
            self.fail("follow_on", "the collective was aborted")

    def _follow_park(self) -> None:
        park, parked = self.orders.park, self.parked
        if park is None or parked is None:
            return
        if parked.in_doubt and park.settle_at is not None:
            if park.settle_at > self.step:
                self._count_step()
            self._park(self._here())
        elif park.save and not parked.in_doubt and not self._is_saving:
            self._is_saving = True
            saved = partial(self.report, urgent=True, parked=replace(parked, saved=True))
            if self._has_flushed or parked.step is None:
                saved()
            else:
                self._snapshot(SnapshotNeed.MUST, True, saved)

    def _arrive(self) -> None:
        if self._is_aborted:
            self.flushed = self.progress.parked is not None
            return self._park(self._here())
        super()._arrive()
        barrier = self.orders.barrier
        is_there = self._is_held and barrier and barrier.parks and barrier.at == self.step
        if bool(is_there) != bool(self.progress.parked):
            self.report(urgent=True, parked=replace(self._here(), held=True) if is_there else None)
        return None

    def _can_rescue(self) -> bool:
        return super()._can_rescue() and not (self.parked and self.parked.step is None)
