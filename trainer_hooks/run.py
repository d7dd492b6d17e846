"""`supervise`, and the step loop that it gives a script."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch.distributed as dist

from trainer_hooks.data_source import DataSource, Supervision, is_data_source, missing_members
from trainer_hooks.internals import get_frame, is_unwinding
from trainer_hooks.links.contact import find_contact, place_of
from trainer_hooks.links.notices import NoticeSender
from trainer_hooks.loop.accumulation import accumulate
from trainer_hooks.loop.nccl import nccl_aborts
from trainer_hooks.loop.owner import LoopOwner
from trainer_hooks.loop.supervised import Regrouped, Supervised
from trainer_hooks.loop.tracker import LoopTracker
from trainer_hooks.loop.unsaved_values import UnsavedValues
from trainer_hooks.loop.unsupervised import Unsupervised
from trainer_hooks.state import Snapshotter, StateError

if TYPE_CHECKING:
    from trainer_hooks.loop.parking.supervisor import InPlace


def prepare_process(obstacle: str = "") -> None:
    """With `--in-place`, makes the process groups that the script has yet to make replaceable.

    With an `obstacle` they stay torch's own, and each recovery is a restart for that reason.
    """
    if (contact := find_contact()) and contact.in_place:
        from trainer_hooks.loop.parking.process import prepare

        world = prepare().world
        world.obstacle = obstacle or world.obstacle


def supervise(
    state: Mapping[str, Any],
    *,
    snapshot_every: int | None = None,
    persist_every: int | None = None,
    rescue: bool | None = None,
    allow_nonfinite: Sequence[str] = (),
) -> "Run":
    """A context manager that restores `state` on entry, and saves it as training goes.

    `state` holds dicts, and anything with `state_dict` and `load_state_dict`. `snapshot_every`
    and `persist_every`, in steps, override the automatic cadence. `rescue` saves the last finished
    step after a peer's death; it is on by default except on CUDA. `allow_nonfinite` lists
    patterns of keys, such as "ema.*", that may hold NaN or infinity.
    """
    for name, value in (("snapshot_every", snapshot_every), ("persist_every", persist_every)):
        if value is not None:
            check_count(name, value, least=1)
    return Run(state, snapshot_every, persist_every, rescue, allow_nonfinite)


class _Limit(NamedTuple):
    """Where a loop of steps ends."""

    total: int | None = None
    epochs: int | None = None
    source: DataSource | None = None  # that counts the epochs
    epoch: int = 0  # a source that is behind it first skips to it

    def is_reached(self, step: int) -> bool:
        if self.source is not None and self.epochs is not None and self.source.epoch >= self.epochs:
            return True
        return self.total is not None and step >= self.total


class Run:
    """The loops that a script trains in. `supervise` makes it.

    Between two steps is a boundary, where it calls `Supervised` or `Unsupervised`.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        snapshot_every: int | None,
        persist_every: int | None,
        rescue: bool | None,
        allow_nonfinite: Sequence[str],
    ) -> None:
        contact = find_contact()
        aborts = contact is not None and nccl_aborts(contact.in_place_nccl)
        self.notify = NoticeSender()  # says a thing once, on the console and in the history
        self._snapshotter = Snapshotter(
            state,
            place_of(contact),
            rescue=rescue if contact else False,
            allow_nonfinite=allow_nonfinite,
            notify=self.notify,
            no_rescue="NCCL aborts on errors" if aborts else "",
            in_place=bool(contact and contact.in_place),
        )
        self._state = dict(state)
        self._loaders = [entry for entry in state.values() if is_data_source(entry)]
        self._in_place: InPlace | None = None
        self._supervisor: Supervised | Unsupervised
        shared = self._snapshotter, self.notify, snapshot_every, persist_every
        if contact is None:
            self._supervisor = Unsupervised(self._snapshotter)
        elif contact.in_place:
            from trainer_hooks.loop.parking import supervisor

            self._supervisor = self._in_place = supervisor.InPlace(contact, *shared, self._loaders)
        else:
            self._supervisor = Supervised(contact, *shared)
        self._unsaved = UnsavedValues(self._snapshotter.inventory, self.notify)
        self._step = 0
        self._entered = self._in_step = self._stopped = self._step_raised = False
        self._is_stepping = False  # in a loop of `begin_step()` calls
        self._is_iterating = False  # in a loop over `steps()`

    @property
    def step(self) -> int:
        """Steps finished so far, over the whole life of the job."""
        return self._step

    @property
    def stopped(self) -> bool:
        """Whether `stop()` has ended the loop. The same on all ranks."""
        return self._stopped

    @property
    def rank(self) -> int:
        """This process's rank now. With `--in-place` it can change from one step to the next."""
        if self._in_place:
            self._in_place.fitness.has_read_rank = True
        return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))

    @property
    def world_size(self) -> int:
        """The number of ranks now."""
        is_joined = dist.is_initialized()
        return dist.get_world_size() if is_joined else int(os.environ.get("WORLD_SIZE", 1))

    @property
    def spoilt(self) -> bool:
        """Whether a fault has cut this step's `attempt()` short, so that the step runs again."""
        return self._in_place is not None and self._in_place.is_spoilt

    def attempt(self) -> AbstractContextManager[None]:
        """Goes around a step's forward and backward passes, its optimizer and its collectives.

        With `--in-place`, the block is left if a peer fails. The step is then undone, and runs
        again on the ranks that remain. Without `--in-place`, or outside a step, it does nothing.
        """
        return self._in_place.attempt() if self._in_place and self._in_step else nullcontext()

    def owned_by(self, owner: LoopOwner) -> Self:
        """For a framework's trainer, to call before it enters the block."""
        if self._in_place:
            self._in_place.fitness.owner = owner
        return self

    def __enter__(self) -> Self:
        try:
            self._step = self._supervisor.enter()
        except BaseException:
            self._snapshotter.close()
            raise
        is_saved = isinstance(self._supervisor, Supervised)
        self._loops = LoopTracker(self._snapshotter, self.notify, is_saved)
        if isinstance(self._supervisor, Supervised):
            notify, excused = partial(self.notify, "inexact"), self._supervisor.excused
            for loader in self._loaders:
                if report_to := getattr(type(loader), "report_to", None):
                    report_to(loader, Supervision(notify, self.phase, excused))
        self._entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._entered = False
        if isinstance(error, SystemExit) and error.code in (0, None):
            error, self._step_raised = None, True
        try:
            with ExitStack() as last_state:
                try:
                    if error is None:
                        self._settle_open_step()
                        self._loops.epoch_ends(was_left=True)
                        last_state.enter_context(self._loops.leaving())
                except StateError as unsavable:
                    self._supervisor.leave(self._step, unsavable)
                    raise
                self._supervisor.leave(self._step, error)
        finally:
            self._snapshotter.close()
            for loader in self._loaders:
                loader.close()

    def epochs(self, total: int) -> Iterator[int]:
        """Yields epoch numbers until `total` epochs are done, counted from the start of the job.

        An epoch is done when its whole body has run, so what the body does to the state before
        and after its `steps()` takes effect once, whatever fails.
        """
        self._require_entered("epochs()")
        check_count("the number of epochs", total, least=0)
        return self._epoch_loop(total, get_frame(1))

    def _epoch_loop(self, total: int, caller: FrameType) -> Iterator[int]:
        loops = self._loops
        if loops.epoch is not None:
            raise RuntimeError("one epochs() loop cannot run inside another")
        self._settle_open_step()
        loops.epochs_begin(self._loaders[0].epoch if len(self._loaders) == 1 else 0)
        while not self._stopped and (epoch := loops.position.epochs or 0) < total:
            # A flush or a stop between epochs comes before the next one's body has begun.
            if not loops.position.loop:
                if self._in_place:
                    self._in_place.loop_begins(self._step)
                self._cross_boundary(_Limit())
                self._supervisor.loop_left()
                if self._stopped:
                    break
            loops.epoch_begins(caller)
            try:
                yield epoch
            except GeneratorExit:
                raised = is_unwinding()
                loops.epoch_ends(was_left=True, raised=raised)
                if self._entered and not raised:
                    loops.broken_off()
                raise
            self._settle_open_step()
            loops.epoch_ends(was_left=self._stopped)
        loops.epochs_end()

    def steps(self, total: int | None = None, *, epochs: int | None = None) -> Iterator[int]:
        """Yields step numbers from `self.step` until `total` steps or `epochs` epochs are done.

        Both count from the start of the job. Inside `epochs()`, with neither, it yields what is
        left of the epoch. Each iteration begins and ends at a boundary, where the state may be
        saved.
        """
        self._require_entered("steps()")
        if total is None and epochs is None and self._loops.epoch is None:
            raise ValueError("steps() needs a number of steps, or epochs=, outside epochs()")
        return self._loop(get_frame(1), self._limit("steps()", total, epochs))

    def _loop(self, caller: FrameType, limit: _Limit) -> Iterator[int]:
        try:
            self._begin_loop(caller, limit)
            self._is_iterating = True
            while self._begin_step(limit):
                try:
                    yield self._step
                except GeneratorExit:
                    self._step_raised |= is_unwinding()
                    if self._entered and not self._step_raised:
                        self._require_whole_step()
                        self._loops.broken_off()
                    raise
                self._finish_step()
        finally:
            self._is_iterating = False
            self._supervisor.loop_left()

    def begin_step(self, total: int | None = None, *, epochs: int | None = None) -> bool:
        """Passes a boundary and begins step `self.step`, or returns False where `steps()` ends.

        With no count, outside `epochs()`, only `stop()` ends the loop. What the script does
        between `end_step()` and this call is saved as part of the step before.
        """
        self._require_entered("begin_step()")
        if self._in_step and (self._is_stepping or self._is_iterating):
            fix = "call end_step() first" if self._is_stepping else "steps() begins its own"
            raise RuntimeError(f"step {self._step} has begun already; {fix}")
        limit = self._limit("begin_step()", total, epochs)
        if not self._is_stepping:
            self._begin_loop(get_frame(1), limit)
        self._is_stepping = self._begin_step(limit)
        if not self._is_stepping:
            self._supervisor.loop_left()
        return self._is_stepping

    def end_step(self) -> None:
        """Counts the step that `begin_step()` began, and moves the data on."""
        if not (self._in_step and self._is_stepping):
            raise RuntimeError("call end_step() once after each begin_step() that returns True")
        self._finish_step()

    def _limit(self, user: str, total: int | None, epochs: int | None) -> _Limit:
        if total is None and epochs is None and (epoch := self._loops.epoch) is not None:
            return _Limit(None, epoch + 1, self._loader(f"{user} without a count"), epoch)
        for name, value in (("the number of steps", total), ("epochs", epochs)):
            if value is not None:
                check_count(name, value, least=0)
        return _Limit(total, epochs, None if epochs is None else self._loader("epochs="))

    def _begin_loop(self, caller: FrameType, limit: _Limit) -> None:
        if self._is_stepping:
            self._loops.broken_off()
        self._settle_open_step()
        if not self._stopped:
            self._loops.steps_begin(caller)
        if self._in_place:
            self._in_place.loop_begins(self._step)
        source = limit.source
        if source is not None and source.epoch < limit.epoch and source.skip_to(limit.epoch):
            self.notify(
                "deferred", "an epoch's steps were left early; its other samples are skipped"
            )

    def _begin_step(self, limit: _Limit) -> bool:
        if self._stopped:
            return False
        if not self._cross_boundary(limit):
            self._loops.steps_end(ran_out=not self._stopped)
            return False
        self._in_step, self._step_raised = True, False
        return True

    def _cross_boundary(self, limit: _Limit) -> bool:
        """Returns whether a step is to begin. A recovery in place may change which step that is."""
        while True:
            try:
                self._supervisor.reach_boundary(self._step)
                if limit.is_reached(self._step):
                    self._supervisor.loop_ended(self._step)
                    return False
                self._stopped = not self._supervisor.begin_step(self._step)
                return not self._stopped
            except Regrouped as regrouped:
                self._step = regrouped.step

    def _require_whole_step(self) -> None:
        if self._in_place:
            self._in_place.require_whole_step()

    def _finish_step(self) -> None:
        self._in_step = False
        if self.spoilt:
            return
        self._step += 1
        for loader in self._loaders:
            loader.advance()
        self._loops.step_ends()
        self._unsaved.step_ends()
        self._supervisor.end_step(self._step)

    def _settle_open_step(self) -> None:
        """Finishes a step that was left early, if its optimizer has stepped, or else drops it."""
        self._require_whole_step()
        stepped, was_open = self._snapshotter.updates.stepped, self._in_step
        self._in_step = self._is_stepping = False
        half_done = self._snapshotter.updates.unfinished or (stepped and self._step_raised)
        if was_open and half_done and isinstance(self._supervisor, Supervised):
            raise StateError(
                f"step {self._step} was cut short after its optimizer began, so the state cannot "
                "be saved; let exceptions leave the block, and end the loop with run.stop()"
            )
        if was_open and stepped:
            self._finish_step()

    def micro_batches(self, loader: DataSource | None = None) -> Iterator[tuple[Any, float]]:
        """This rank's share of the step's global batch, each with the weight for its mean loss."""
        if not self._in_step:
            raise RuntimeError(
                "call micro_batches() inside `for step in run.steps(...)`, or after begin_step()"
            )
        if loader is None:
            loader = self._loader("micro_batches()")
        elif not any(loader is known for known in self._loaders):
            raise ValueError("put the loader in the state, so that its position is saved")
        return self._supervisor.timed(self._accumulating(loader))

    def _accumulating(self, loader: DataSource) -> Iterator[tuple[Any, float]]:
        yield from accumulate(loader.micro_batches(), self._snapshotter.modules)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Marks long work that is not a hang, such as an evaluation."""
        with self._supervisor.phase(str(name)):
            yield

    @contextmanager
    def replay(self, name: str) -> Iterator[None]:
        """Undoes what the block does to the state, which has had that before the restore."""
        self._require_entered("replay()")
        with self._loops.replaying(name):
            yield

    def warn_of_changes(self, name: str, values: Callable[[], Mapping[str, Any]], fix: str) -> None:
        """Warns once if later steps change any of the `values` that is not in the state."""
        if isinstance(self._supervisor, Supervised):
            self._unsaved.watch(name, values, fix)

    def stop(self) -> None:
        """Ends the loop on all ranks at one boundary: this step's, or the next one's."""
        self._supervisor.stop()

    def _require_entered(self, user: str) -> None:
        if not self._entered:
            raise RuntimeError(f"call {user} inside `with supervise(state) as run:`")

    def _loader(self, user: str) -> DataSource:
        if len(self._loaders) == 1:
            return self._loaders[0]
        near_misses = [
            f"; {name} would be one if its class had {', '.join(missing)}"
            for name, entry in self._state.items()
            if hasattr(entry, "micro_batches") and (missing := missing_members(entry))
        ]
        raise ValueError(
            f"{user} needs one ElasticLoader, ElasticStream or other DataSource in the state, "
            f"which has {len(self._loaders)}{''.join(near_misses)}"
        )


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
