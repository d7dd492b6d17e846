"""One call of `fit()`: the restore, and the loop of steps and epochs.

An epoch's start belongs to its first step, and its validation and its end to its last. No boundary
falls inside them, so they take effect once, and always follow a step of the same process.
"""

from collections.abc import Iterator, Mapping, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from trainer_hooks.lightning.checkpoints import CheckpointFiles
from trainer_hooks.lightning.data import LightningData
from trainer_hooks.lightning.internals import FitLoop
from trainer_hooks.lightning.metrics import MonitoredMetrics
from trainer_hooks.lightning.progress import Progress
from trainer_hooks.lightning.step import Steps
from trainer_hooks.lightning.stopping import StopVote
from trainer_hooks.links.contact import find_contact
from trainer_hooks.run import Run, supervise
from trainer_hooks.state import StateError
from trainer_hooks.state.interface import listed


class Fitting:
    """Takes the place of Lightning's loops over epochs and batches. Validation stays its own."""

    def __init__(self, loop: FitLoop, options: Mapping[str, Any], notices: list[str]) -> None:
        """`options` are for `supervise`. `notices` are given once the launcher listens."""
        self._loop, self._trainer = loop, loop.trainer
        self._options, self._notices = options, notices
        self._epochs: Any = loop.epoch_progress
        self._batches: Any = loop.epoch_loop.batch_progress
        self._contact = find_contact()
        self._active: Run | None = None
        self._files: CheckpointFiles | None = None
        self._has_validated = self._has_ended_step = False

    def open_data(self) -> None:
        self._data = LightningData(self._trainer, self._loop.request_loader())
        self._loop.set_length(self._data.batches_per_epoch, self._data.shown())

    def saving(self, path: str) -> AbstractContextManager[None]:
        """Wraps the writing of one of Lightning's checkpoints."""
        if self._active is None:
            return nullcontext()
        try:
            if self._files is not None:
                self._files.saving(path)
        except OSError as error:
            self._active.notify("deferred", f"a restart may write a checkpoint twice: {error}")
            self._files = None
        return self._active.phase("checkpoint")

    def run(self) -> None:
        trainer, loop = self._trainer, self._loop
        was_measured = trainer.train_dataloader is not None
        loop.setup_data()
        if loop.skip:
            return
        torch.set_grad_enabled(True)
        self._follow_counters()
        self._metrics = MonitoredMetrics(trainer)
        self._stop = StopVote(trainer)
        self._progress = Progress(loop, self._metrics, self._stop)
        self._trained = self._optimizing()
        state = {"model": trainer.model, "loader": self._data, "trainer": self._progress}
        state |= self._trained | ({"scaler": trainer.scaler} if trainer.scaler else {})
        options = dict(self._options)
        options["allow_nonfinite"] = [*options["allow_nonfinite"], "trainer.*"]  # as a best score
        planned = self._data.global_batch, self._data.batches_per_epoch
        with supervise(state, **options) as self._run, self._supervised():
            if planned != (self._data.global_batch, self._data.batches_per_epoch):
                self._remeasure(was_measured, planned[0])
            self._start()
            self._train()
        # Outside, so that the last checkpoint lacks what this does, such as to take an average.
        loop.on_run_end()

    def _optimizing(self) -> dict[str, Any]:
        """Returns the entries for the optimizers and the schedulers."""
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        kinds = {"optimizer": self._trainer.optimizers, "scheduler": schedulers}
        return {
            name if len(objects) == 1 else f"{name}{number}": each
            for name, objects in kinds.items()
            for number, each in enumerate(objects)
        }

    @contextmanager
    def _supervised(self) -> Iterator[None]:
        """Makes validation and Lightning's checkpoints phases, while the block lasts."""
        validation = self._loop.epoch_loop.val_loop
        validate = validation.run

        def in_phase() -> Any:
            self._has_validated = True
            with self._run.phase("validation"):
                return validate()

        self._active = self._trainer.ftd_run = self._run
        self._files = CheckpointFiles(self._trainer, self._contact.job) if self._contact else None
        try:
            with patch.object(validation, "run", in_phase):
                yield
        finally:
            self._active = None

    # The start

    def _follow_counters(self) -> None:
        """Moves the data to where `ckpt_path`, or an earlier fit, has left Lightning's counters."""
        loop, epochs, batches = self._loop, self._epochs.current, self._batches
        loop.forget_restart()
        per_step, done = self._data.batches_per_step, batches.current.processed
        if not (epochs.ready or batches.total.ready):
            return
        is_over = epochs.processed >= epochs.ready or batches.is_last_batch
        is_over |= done >= loop.max_batches
        finished = epochs.ready if is_over else epochs.processed
        for counter in (self._epochs.total, epochs):
            _set(counter, finished)
            counter.ready = counter.started = finished + (not is_over)
        _set(batches.total, batches.total.processed)
        _set(batches.current, 0 if is_over else done - done % per_step)
        if self._trainer.lightning_module.automatic_optimization:
            loop.logged_step = self._trainer.global_step
        if finished > self._data.epoch:
            self._data.skip_to(finished)
        for _ in range(batches.current.ready // per_step):
            self._data.advance()

    def _remeasure(self, was_measured: bool, planned: int | None) -> None:
        """Follows a restore that has changed the global batch."""
        if was_measured:
            raise StateError(
                f"the checkpoint has a global batch of {self._data.global_batch}, but the script "
                f"has asked for the number of steps at {planned}, so its schedule may be wrong; "
                f"pass global_batch={self._data.global_batch} to ElasticTrainer"
            )
        self._loop.set_length(self._data.batches_per_epoch, self._data.shown())

    def _start(self) -> None:
        """Runs the hooks that start training, and after a restore undoes what they repeat."""
        run, loop, restored = self._run, self._loop, self._progress.restored
        if restored is not None:
            self._resume(restored)
        with run.phase("start"), run.replay("on_train_start") if restored else nullcontext():
            loop.on_run_start()
            if self._is_mid_epoch():
                self._metrics.epoch_resumes()
                self._follow_data()
                if restored:  # for what it sets up outside the state
                    loop.hook("on_train_epoch_start")
        if restored is not None:
            # A callback may have put its state aside until now, or started afresh.
            self._progress.load_scripted(restored)
        self._progress.restored = None
        for callback in self._progress.unsaved_callbacks():
            name, values = f"the callback {type(callback).__name__}", partial(vars, callback)
            run.warn_of_changes(name, values, "give it state_dict() and load_state_dict()")
        if self._trainer.is_global_zero:
            self._data.announce(run.notify)
            for text in (*self._notices, *self._caveats()):
                run.notify("deferred", text)

    def _resume(self, restored: Mapping[str, Any]) -> None:
        loop, progress, batches = self._loop, self._progress, self._batches.current
        if restored["datamodule"]:  # Lightning restores it before it asks for the loader
            self._data.replace(loop.request_loader())
            loop.set_length(self._data.batches_per_epoch, self._data.shown())
        if self._files is not None:
            self._files.resume()
        steps = batches.ready // restored["batches_per_step"]
        _set(batches, steps * self._data.batches_per_step)
        if dropped := progress.dropped_callbacks():
            self._run.notify("changed", f"the script no longer has the callback {listed(dropped)}")
        if progress.is_cut_short and not self._is_out_of_steps():
            progress.is_cut_short = False
            for counter in (self._epochs.total, self._epochs.current):
                counter.processed = counter.completed = counter.completed - 1
            self._notices.append(
                f"epoch {self._trainer.current_epoch} was cut short and now goes on, so the hooks "
                "for its end run again"
            )

    def _is_out_of_steps(self) -> bool:
        stop_at = self._contact.stop_at if self._contact else None
        is_stopped = stop_at is not None and self._run.step >= stop_at
        return is_stopped or 0 <= self._trainer.max_steps <= self._trainer.global_step

    def _caveats(self) -> Iterator[str]:
        trainer, data = self._trainer, self._data
        if not trainer.lightning_module.automatic_optimization:
            yield (
                "with manual optimization a rank's share of the global batch is one batch, which "
                "takes more memory as the job shrinks; bound that with --nnodes MIN:MAX"
            )
        limit = self._loop.max_batches
        if limit < (data.batches_per_epoch or float("inf")) and limit % data.batches_per_step:
            yield (
                f"the limit of {limit} batches ends inside a step, which still takes all of its "
                "samples; make limit_train_batches a multiple of accumulate_grad_batches"
            )
        loaders = trainer.val_dataloaders if self._metrics.names else None
        for loader in loaders if isinstance(loaders, list | tuple) else [loaders]:
            dataset = getattr(loader, "dataset", None)
            if isinstance(dataset, Sized) and len(dataset) % trainer.world_size:
                yield (
                    f"Lightning repeats some of the {len(dataset)} validation samples to fill all "
                    "ranks, so monitored values change a little with the job's size; avoid that "
                    "with a number that each size divides"
                )

    # Steps and epochs

    def _train(self) -> None:
        run, loop = self._run, self._loop
        steps = Steps(loop, run, self._data, self._metrics, self._stop)
        if self._is_mid_epoch():
            self._stop.hide()  # until the next step, which then ends the epoch
        else:
            self._stop.vote()
        while not loop.done and self._begin_step():
            self._run_step(steps)
        if not self._trainer.should_stop:
            run.begin_step(run.step)  # ends the loop
        self._progress.is_stopping = self._trainer.should_stop

    def _begin_step(self) -> bool:
        # Past its optimizer a step cannot be rescued, so one with a long end starts at a snapshot.
        if self._contact is not None and self._has_long_end():
            self._run.begin_step(self._run.step)
        return self._run.begin_step()

    def _has_long_end(self) -> bool:
        """Whether the next step ends an epoch or validates, as far as that is known ahead."""
        trainer, per_step = self._trainer, self._data.batches_per_step
        done = self._batches.current.ready if self._is_mid_epoch() else 0
        if (
            done + per_step >= self._loop.max_batches
            or trainer.global_step + 1 == trainer.max_steps
        ):
            return True
        if trainer.check_val_every_n_epoch is None:
            done = self._batches.total.ready
        interval = trainer.val_check_batch
        is_due = isinstance(interval, int) and done % interval + per_step >= interval
        return is_due and self._loop.is_validation_epoch()

    def _run_step(self, steps: Steps) -> None:
        loop, data, epoch = self._loop, self._data, self._data.epoch
        self._has_validated = self._has_ended_step = False
        if self._contact is None:
            loop.share_sigterm()
        else:
            self._progress.agree_on_time()
        was_mid_epoch = self._is_mid_epoch()
        if not was_mid_epoch:
            self._start_epoch()
        self._stop.vote()
        if self._batches.current.ready >= loop.max_batches:  # a resumed script has a lower limit
            self._batches.is_last_batch = True
        elif loop.epoch_loop.done:  # a stop, which leaves the step untaken and the data in place
            if was_mid_epoch:
                self._validate_at_stop()
            self._end_epoch()
            return
        else:
            steps.run(partial(self._reaches_end, epoch))
        if self._has_validated:
            self._stop.vote()
        self._stop.hide()
        if is_over := loop.epoch_loop.done:
            self._end_epoch()
        if self._contact is not None and (is_over or self._has_validated):
            self._metrics.keep_latest()
        self._end_step()
        if self._batches.is_last_batch and data.epoch == epoch:
            data.skip_to(epoch + 1)

    def _reaches_end(self, epoch: int) -> bool:
        if self._data.steps_per_epoch is None:  # a stream shows its end only by moving on
            self._end_step()
        return self._data.epoch > epoch

    def _validate_at_stop(self) -> None:
        """Lightning validates after the batch that asks to stop, but could not see that wish."""
        if self._loop.is_validation_epoch():
            self._trainer.validating = True
            self._loop.epoch_loop.val_loop.run()
            self._trainer.training = True

    def _end_step(self) -> None:
        if not self._has_ended_step:
            self._has_ended_step = True
            self._run.end_step()

    def _is_mid_epoch(self) -> bool:
        return bool(self._epochs.current.ready > self._epochs.current.completed)

    def _follow_data(self) -> None:
        """Sets the count of batches by the data, which `--fresh` or another batch size may move."""
        if (done := self._data.batches_done()) is not None:
            _set(self._batches.current, done)

    def _start_epoch(self) -> None:
        self._progress.is_cut_short = False
        self._epochs.increment_ready()
        with self._run.phase("epoch start"):
            self._loop.hook("on_train_epoch_start")
        self._data.epoch_begins()
        self._epochs.increment_started()
        self._loop.epoch_loop.reset()
        self._follow_data()
        if self._trainer.accumulate_grad_batches != self._data.batches_per_step:
            raise StateError(
                "accumulate_grad_batches has changed, but a job keeps one global batch; to raise "
                "it, end the job and run it again with another global_batch="
            )

    def _end_epoch(self) -> None:
        self._progress.is_cut_short = not self._batches.is_last_batch
        for kind, text in self._metrics.epoch_ends():
            if self._trainer.is_global_zero:
                self._run.notify(kind, text)
        with self._run.phase("epoch end"):
            self._loop.on_advance_end()
            self._stop.vote()
        if self._contact and (new := _replaced(self._trained, self._optimizing())):
            self._run.notify(
                "inexact",
                f"the script has replaced {listed(new)} during training, and a restart brings back "
                "the first; change it in place, or use SequentialLR",
            )


def _set(counter: Any, value: int) -> None:
    """Sets one of Lightning's counters, as if all that it counts had finished."""
    counter.ready = counter.started = counter.processed = counter.completed = value


def _replaced(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name, each in now.items() if then.get(name) is not each]
