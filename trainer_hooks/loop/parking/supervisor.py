"""Parks a trainer at a boundary, and takes it into the next generation in the same process."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NoReturn

from msgspec.structs import replace

from ftd.core.checkpoint.boundary import BoundaryAction, SnapshotNeed
from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.failures import MAX_SUMMARY
from ftd.protocol.framing import Disconnected, decoder_for
from ftd.protocol.job.in_place import Fitness, Parked
from ftd.protocol.job.progress import TrainerOrders
from ftd.protocol.trace import trace
from ftd.protocol.trainer import (
    Contact,
    Leased,
    Raised,
    Readable,
    Recorded,
    RestorePoint,
    Resume,
    StandsBy,
)
from trainer_hooks.data_source import DataSource, regroup
from trainer_hooks.in_place.set_up.set_up import CannotJoin
from trainer_hooks.in_place.wrappers.wrappers import CannotFollow, Wrappers
from trainer_hooks.links.contact import find_contact, place_of
from trainer_hooks.links.notices import NoticeSender
from trainer_hooks.links.restore_source import LauncherSource
from trainer_hooks.loop.parking.attempts import Attempts
from trainer_hooks.loop.parking.fitness import FitnessWatch
from trainer_hooks.loop.parking.process import prepare
from trainer_hooks.loop.supervised import Regrouped, Supervised
from trainer_hooks.monitoring.stopwatch import WAITING
from trainer_hooks.state import Snapshotter, StateError
from trainer_hooks.state.entries.origin import Origin
from trainer_hooks.state.interface import EpochPreamble

# DDP reorders its buckets, with a collective, in the step after a reducer's first.
SETTLING_STEPS = 2
ORDERED = "the job's hosts are changing"
OUTSIDE_ATTEMPT = "a collective failed outside a step's `with run.attempt():`"
OWN_DATA = (
    "the ranks have changed in place, and the state has no ElasticLoader; if the script picks its "
    "data by a rank or a size from its set-up, use run.rank and run.world_size at each step"
)
SPOILT = (
    "a step that a fault has spoilt runs again, and what the script logged for it the first time "
    "is void; after the attempt() block, `run.spoilt` tells, and collectives give NaN"
)


class InPlace(Supervised):
    """A `Supervised` that outlives its generation. It raises `Regrouped` as it enters the next.

    A parked rank waits with no deadline of its own: the coordinator has one, after which the
    launcher ends the trainer as for any restart.
    """

    def __init__(
        self,
        contact: Contact,
        snapshotter: Snapshotter,
        notices: NoticeSender,
        snapshot_every: int | None,
        persist_every: int | None,
        loaders: Sequence[DataSource],
    ) -> None:
        super().__init__(contact, snapshotter, notices, snapshot_every, persist_every)
        self._loaders, self._process = loaders, prepare()
        self._world = self._process.world
        self._wrappers = Wrappers(snapshotter.inventory)
        self.fitness = FitnessWatch(self._process, self._wrappers, snapshotter, loaders)
        self._step = self._renewed_at = self._earliest = 0
        self._saved_at: int | None = None  # by a final snapshot of this generation
        self._reported: Fitness | None = None
        self._has_stepped = self._is_parked = False
        self._is_joining = contact.stands_by
        self._resume: Resume | None = None  # while it is being carried out

    @property
    def is_spoilt(self) -> bool:
        return self._attempts.is_spoilt

    # Entering and leaving

    def enter(self) -> int:
        self._attempts = Attempts(self._world, self._pass_barrier)
        self._snapshotter.updates.on_begin.append(self._attempts.commit)
        if self._is_joining:
            self._stand_by()
        else:
            self._process.set_up.ends(self._snapshotter.inventory)
        self._step = self._renewed_at = super().enter()
        self._report_fitness()
        return self._step

    def _stand_by(self) -> None:
        """Tells the launcher that the set-up is done, and waits to be given a rank."""
        contact = self._contact
        try:
            self._process.set_up.ends(self._snapshotter.inventory)
            fitness = self.fitness.survey()
            self._prepare_to_join()
        except CannotJoin as reason:
            fitness = Fitness(str(reason))
        fitness = replace(fitness, no_joins=fitness.obstacle or fitness.no_joins)
        with closing(BlockingChannel.connect(f"\0{contact.launcher_socket}")) as channel:
            channel.send(StandsBy(contact.generation, contact.local_rank, fitness))
            try:
                resume = channel.receive(Resume)
            except Disconnected:  # the job is over, or this host has left it
                os._exit(0)
            self._take_rank(resume, channel.descriptor() if resume.serves_store else None)
        # The others are at a boundary, and past whatever the script does on its way there.
        self._world.is_alone = self.fitness.has_attempted = True

    def _prepare_to_join(self) -> None:
        """Does now what is slow the first time, as the whole job will wait for this process."""
        self._snapshotter.survey_early(self._contact.started_at)
        for kind in (RestorePoint, Readable, Leased, TrainerOrders, Origin, EpochPreamble):
            decoder_for(kind)

    def leave(self, step: int, error: BaseException | None) -> None:
        try:
            super().leave(step, error)
        finally:
            self._attempts.forget()
            self._attempts.close()

    def _report(self, error: BaseException, step: int | None = None) -> bool:
        """Blames nobody for an error that follows from a fault, and says why it takes a restart."""
        # What a process that is running cannot load, a new one may.
        if isinstance(error, CannotJoin | CannotFollow) or (
            self._resume and isinstance(error, StateError)
        ):
            return self._ask_for_restart(str(error))
        if self.is_spoilt or self._world.has_junk:
            return self._ask_for_restart(f"the script raised {error!r:.200} in a spoilt step")
        if self._world.failure and self._reported and not self._reported.obstacle:
            self._set_fitness(replace(self._reported, obstacle=self._outside_attempt))
            self._daemon.send_now()
        return super()._report(error, step)

    @property
    def _outside_attempt(self) -> str:
        return owner.outside_attempt if (owner := self.fitness.owner) else OUTSIDE_ATTEMPT

    def _ask_for_restart(self, reason: str) -> bool:
        self._set_fitness(Fitness(reason))
        self._daemon.send_now()
        return self._channel.try_send(Raised("follow_on", reason, ""))

    def _give_up(self, reason: str) -> NoReturn:
        """Waits for the restart without returning to the script."""
        self._is_parked = True
        self._ask_for_restart(reason)
        while True:
            threading.Event().wait()

    def require_whole_step(self) -> None:
        """Call it where the script has left its loop, which then cannot run a spoilt step again."""
        if self.is_spoilt:
            self._give_up("the script left its loop in a spoilt step")

    # Within a step

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self.fitness.has_attempted = True
        if self._world.obstacle:
            yield
            return
        with self._attempts.attempt():
            yield
        if self.is_spoilt:
            self._snapshotter.drop_gradients()
            self._notices("deferred", owner.spoilt if (owner := self.fitness.owner) else SPOILT)

    def timed(self, batches: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, float]]:
        return self._attempts.guarded(super().timed(batches))

    def _pass_barrier(self) -> bool:
        """Returns whether to apply the gradient. If the barrier fails, the coordinator knows."""
        part = self._stopwatch.switch(WAITING)
        try:
            if self._world.commit(self._wrappers.token() ^ self._step):
                return True
        finally:
            self._stopwatch.resume(part)
        if self._world.has_junk:
            return False
        self._is_parked = True
        self._tell_parked(Parked(self._step, in_doubt=True))
        self._daemon.wait_for(lambda: self._settles_at() is not None or self._launcher.resume)
        if (self._settles_at() or 0) <= self._step:
            return False
        self._is_parked = False
        self._tell_parked(None)
        return True

    def _settles_at(self) -> int | None:
        return self._daemon.park.settle_at if self._daemon.park else None

    def stop(self) -> None:
        if not self.is_spoilt:  # the step's next run will ask again, if it has reason to
            super().stop()

    def end_step(self, step: int) -> None:
        self._wrappers.step_ends()
        if not self._has_stepped:
            self._has_stepped, set_up = True, self._process.set_up
            set_up.first_step_ends()
            surveyed = self.fitness.survey()
            if not (surveyed.obstacle or surveyed.no_joins):
                self._channel.try_send(Recorded(set_up.encode()))
                if set_up.caveat:
                    self._notices("deferred", set_up.caveat)
        self._report_fitness()
        if step == self._earliest and self._reported and self._reported.block > 1:
            self._schedule.owe(SnapshotNeed.IF_FREE)  # shards have no other way back in this loop
        super().end_step(step)

    def _report_fitness(self) -> None:
        fitness = self.fitness.current(self._daemon.orders.known_differences)
        if fitness is None or fitness == self._reported:
            return
        self._set_fitness(fitness)
        if fitness.obstacle:
            self._notices("restarted", fitness.obstacle)
        elif fitness.no_joins:
            self._notices("deferred", f"a host that joins restarts the job, as {fitness.no_joins}")

    def _set_fitness(self, fitness: Fitness) -> None:
        self._reported = fitness
        self._daemon.report(urgent=True, fitness=fitness)

    # At a boundary

    def loop_begins(self, step: int) -> None:
        """A snapshot of this step may be from before the loop, where the script cannot go back."""
        self._earliest = step + (not self._is_joining)

    def reach_boundary(self, step: int) -> None:
        self._step = step
        if self.is_spoilt:
            self._park(self._undo())
        super().reach_boundary(step)

    def _undo(self) -> bool:
        """Takes the spoilt step back. Returns whether the state is this boundary's again."""
        is_undone = self._snapshotter.undo()
        if not (is_undone and self._savable):
            why = "gradients were pending" if is_undone else self._snapshotter.why_not_undone
            self._notices("deferred", f"a fault sends the job back to a snapshot, as {why}")
        return is_undone and self._savable

    def _has_unsaved_steps(self, step: int) -> bool:
        return self._has_stepped or self._is_joining or super()._has_unsaved_steps(step)

    def begin_step(self, step: int) -> bool:
        if self._is_joining:
            self._is_joining = self._world.is_alone = False
        if self._must_park():
            self._park_after_step()
        return super().begin_step(step)

    def _park_after_step(self) -> NoReturn:
        self._abort()
        self._require_real_results()
        self._park(self._savable)

    def _require_real_results(self) -> None:
        """On NCCL, an aborted collective outside `attempt()` has raised nothing."""
        if not self._world.confirm():
            self._give_up(self._outside_attempt)

    def _snapshot(self, step: int, need: SnapshotNeed, final: bool = False) -> None:
        if not self._is_parked:
            self._require_real_results()
        super()._snapshot(step, need, final)

    def _must_park(self) -> bool:
        return bool(self._daemon.park or self._launcher.resume or self._world.failure)

    def _wait_at_barrier(self, step: int) -> BoundaryAction:
        """Also parks there, if the barrier is for a change in place or a fault comes meanwhile."""
        is_there, parked = False, None
        while not self._must_park():
            orders = self._daemon.orders
            if is_there and (barrier := orders.barrier) and barrier.at is not None:
                if barrier.flushes:
                    self._save_final(SnapshotNeed.MUST)
                parked = replace(self._parked(), held=True) if barrier.parks else None
                self._tell_parked(parked)
            action = self._daemon.arrive(
                step,
                is_there,
                self._savable,
                unless=lambda: self._daemon.orders is not orders or self._must_park(),  # noqa: B023
            )
            if action is BoundaryAction.FLUSH:
                is_there = True
                trace("arrived")
            elif action is not None:
                if parked:
                    self._tell_parked(None)
                return action
        self._park_after_step()

    def _save_final(self, need: SnapshotNeed) -> None:
        if self._saved_at != self._step:
            self._snapshot(self._step, need, final=True)
            self._saved_at = self._step
            trace("saved")

    def _parked(self, is_intact: bool = True) -> Parked:
        epochs, loop, visit = self._snapshotter.inventory.position
        is_saved, compares = self._saved_at == self._step, is_intact and self._contact.rank > 0
        return Parked(
            step=self._step if is_intact else None,
            position=(-1 if epochs is None else epochs, loop, visit),
            earliest=min(self._earliest, self._step) if is_saved else self._earliest,
            digest=self._snapshotter.small_digest() if compares else None,
            saved=is_saved,
        )

    def _tell_parked(self, parked: Parked | None) -> None:
        if parked and self._world.failure != ORDERED:
            parked = replace(parked, error=self._world.failure[:MAX_SUMMARY])
        self._daemon.report(urgent=True, parked=parked)

    def _is_stuck(self, waited_s: float) -> bool:
        return self._is_parked or super()._is_stuck(waited_s)

    def _abort(self) -> None:
        """Frees the training thread from its collectives. Called on a side thread."""
        self._world.abort(ORDERED)

    def _park(self, is_intact: bool) -> NoReturn:
        """Waits for the next generation, and enters it."""
        self._abort()
        self._is_parked = True
        self._tell_parked(parked := self._parked(is_intact))
        trace("parked")
        daemon, launcher = self._daemon, self._launcher
        daemon.wait_for(lambda: launcher.resume or (daemon.park and daemon.park.save))
        if not launcher.resume:
            if is_intact:
                self._save_final(SnapshotNeed.SOON)
                parked = self._parked()
            self._tell_parked(replace(parked, saved=True))
            daemon.wait_for(lambda: launcher.resume)
        assert launcher.resume is not None
        self._go_on(*launcher.resume, parked)
        raise Regrouped(self._step)

    def _go_on(self, resume: Resume, listener: int | None, parked: Parked) -> None:
        inventory = self._snapshotter.inventory
        position = inventory.position
        self._detach()
        self._attempts.forget()
        self._take_rank(resume, listener)
        self._attach()
        self._is_parked, self._saved_at, self._savable, self._reported = False, None, True, None
        if resume.loads:
            is_same_loop = resume.step >= self._earliest and inventory.position[:2] == position[:2]
            if not (is_same_loop or inventory.position == position):
                self._give_up(f"the snapshot of step {resume.step} is from an earlier loop")
        elif parked.step != resume.step:
            self._give_up(f"a rank had left the boundary of step {resume.step}")
        if not self._loaders:
            self._notices("inexact", OWN_DATA)
        self._step = resume.step
        self._gradients.close()
        self._track_gradients()  # afresh, as what it learns must be the same on all ranks
        self._report_fitness()
        self._enter_stage("first")

    def _take_rank(self, resume: Resume, listener: int | None) -> None:
        """Makes the process one of the new generation's. Its communicators follow meanwhile."""
        trace("resumed")
        os.environ.update(resume.environment)
        contact = find_contact()
        assert contact is not None
        contact = self._contact = replace(contact, started_at=self._contact.started_at)
        store = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._world.connect(contact.rank, contact.world_size, store, listener)
        self._resume = resume

    def _load(self, point: RestorePoint) -> None:
        """Fits the state to the new ranks, and then loads the snapshot, if there is one."""
        if (resume := self._resume) is None:
            super()._load(point)
            return
        renews = resume.admits or resume.loads or resume.step - self._renewed_at < SETTLING_STEPS
        self._renewed_at = resume.step if renews else self._renewed_at
        self._snapshotter.drop_gradients()
        self._wrappers.follow(renews)
        self._snapshotter.move(place_of(self._contact))
        trace("followed")
        self._stopwatch.move(self._contact.rank)
        if self._is_joining:
            super()._load(point)
        elif point.layout is not None:
            self._snapshotter.restore(LauncherSource(self._channel, point, point.layout))
        for loader in self._loaders:
            regroup(loader)
        self._resume = None
        trace("regrouped")
