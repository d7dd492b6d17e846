"""One call of `train()`: the trainer's set-up, the restore, and the loop of steps and epochs.

What follows a step (logging, evaluation, saving, the end of an epoch) runs after the next boundary,
from flags that are in the state. A fault in an hour's evaluation then costs no step, and the
evaluation's effects happen once.

Under `--in-place`, the step and a plain log are attempts, which a fault undoes. An evaluation or a
save is not, as the script's metrics and Accelerate's loaders would keep part of it.
"""

import math
import sys
import time
from contextlib import nullcontext
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers.trainer_utils import TrainOutput

from ftd.protocol.console import say
from trainer_hooks.links.contact import find_contact
from trainer_hooks.run import Run, supervise
from trainer_hooks.state import StateError
from trainer_hooks.transformers.callbacks import CallbackStates, adapt_to_restarts
from trainer_hooks.transformers.data import TrainerData
from trainer_hooks.transformers.internals import TrainerInternals
from trainer_hooks.transformers.progress import TrainerProgress
from trainer_hooks.transformers.ranks import OWNER, Ranks
from trainer_hooks.transformers.step import Stepper, tell


class Training:
    """Takes the place of `Trainer`'s own loop, whose arithmetic assumes a fixed number of ranks."""

    def __init__(
        self, trainer: Any, checkpoint: str | None, trial: Any, ignored_keys: list[str] | None
    ) -> None:
        self.notices: list[str] = []  # to give once there is a launcher to tell
        self._trainer, self._checkpoint = trainer, checkpoint
        self._trial, self._ignored_keys = trial, ignored_keys
        if find_contact():
            adapt_to_restarts(trainer, self.notices)
        self._data = data = TrainerData(trainer, self.notices)
        self._stock = TrainerInternals(trainer)
        self._model = self._stock.prepare(*self._length(), data.loader, checkpoint, trial)
        self._model.zero_grad()
        self._progress, self._callbacks = TrainerProgress(trainer), CallbackStates(trainer)
        self._counters = self._progress.counters
        self._stepper = Stepper(trainer, self._model, data, self._progress)
        self._ranks = Ranks(trainer)
        self._told_epoch: int | None = None  # that the callbacks have seen begin, and not end

    def _length(self) -> tuple[int, int]:
        """Returns the job's steps and epochs."""
        args, epoch_steps = self._trainer.args, math.ceil(self._data.epoch_length or 0)
        if args.max_steps > 0:
            epochs = math.ceil(args.max_steps / epoch_steps) if epoch_steps else sys.maxsize
            return args.max_steps, epochs
        if not epoch_steps:
            raise StateError("the training data has no length; set max_steps in TrainingArguments")
        return math.ceil(args.num_train_epochs * epoch_steps), math.ceil(args.num_train_epochs)

    def _state(self, extra: dict[str, Any]) -> dict[str, Any]:
        trainer = self._trainer
        state = {
            "model": self._model,
            "optimizer": trainer.optimizer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "loader": self._data,
            "trainer": self._progress,
            "callbacks": self._callbacks,
        }
        if trainer.accelerator.scaler is not None:
            state["scaler"] = trainer.accelerator.scaler
        if getattr(trainer.args, "sync_ref_model", False) and "ref_model" not in extra:  # TRL's
            state["ref_model"] = trainer.ref_model
        if taken := sorted(state.keys() & extra.keys()):
            raise StateError(f"extra_state() names {taken[0]}, which is taken; use another name")
        return state | extra

    def run(self, extra_state: dict[str, Any], options: dict[str, Any]) -> TrainOutput:
        trainer = self._trainer
        with supervise(self._state(extra_state), **options).owned_by(OWNER) as run:
            trainer.ftd_run = run
            self._ranks.follow(run)
            self._begin(run)
            while self._begin_step(run):
                self._follow_step(run)
                if not run.spoilt:
                    if self._is_done:
                        break
                    with run.attempt():
                        self._step(run)
                run.end_step()
            else:
                self._follow_step(run)
            self._progress.share_logs()
        # Outside the block, so that the checkpoint keeps the last weights and not the best.
        args, epoch_length = trainer.args, self._data.epoch_length or 0
        steps = args.max_steps if args.max_steps > 0 else args.num_train_epochs * epoch_length
        samples = round(steps * (self._data.global_batch or 0))
        loss, start = self._counters.unlogged_loss, self._stepper.started_at
        return self._stock.finish(loss, self._trial, samples, start)

    def _begin_step(self, run: Run) -> bool:
        """Passes a boundary, where a recovery in place may change the ranks and the step."""
        has_begun = run.begin_step(run.step if self._has_run_out and not run.spoilt else None)
        self._ranks.follow(run)
        if self._counters.is_in_epoch and self._counters.epoch != self._told_epoch:
            with run.phase("epoch start"), run.replay("on_epoch_begin"):  # as after a restart
                self._tell_epoch_begins()
            self._data.epoch_begins()
        return has_begun

    def _tell_epoch_begins(self) -> None:
        self._told_epoch = self._counters.epoch
        tell(self._trainer, "on_epoch_begin")

    @property
    def _has_run_out(self) -> bool:
        state, is_by_epochs = self._trainer.state, self._trainer.args.max_steps <= 0
        has_epochs = is_by_epochs and self._data.epoch >= state.num_train_epochs
        return bool(has_epochs or state.global_step >= state.max_steps)

    @property
    def _is_done(self) -> bool:
        return bool(self._trainer.control.should_training_stop or self._has_run_out)

    def _begin(self, run: Run) -> None:
        """Starts the callbacks. After a restore that only sets them up, and changes no state."""
        trainer, is_restored = self._trainer, self._progress.is_restored
        for text in self.notices:
            if find_contact():
                run.notify("deferred", text)
            elif trainer.is_world_process_zero():
                say(text)
        trainer.global_batch = self._data.global_batch
        self._data.announce(run.notify)
        if self._checkpoint:
            self._catch_up_with_checkpoint(run)
        if is_restored and self._callbacks.has_stopped_early:
            run.notify(
                "deferred",
                f"a callback ended training at step {trainer.state.global_step}, so no more is "
                "trained; --fresh callbacks goes on",
            )
        self._stepper.started_at = time.time() - self._counters.runtime_s
        with run.replay("on_train_begin or on_epoch_begin") if is_restored else nullcontext():
            self._refit_schedule()
            tell(trainer, "on_train_begin")
            if self._counters.is_in_epoch:
                self._tell_epoch_begins()
        self._callbacks.watch_unsaved(run)

    def _refit_schedule(self) -> None:
        """Corrects the number of steps, if the checkpoint has brought another global batch."""
        trainer, state, scheduler = self._trainer, self._trainer.state, self._trainer.lr_scheduler
        steps, epochs = self._length()
        state.num_train_epochs = epochs
        if steps == state.max_steps:
            return
        state.max_steps = steps
        state.compute_steps(trainer.args, steps)
        # Other schedulers have their length in their state.
        if self._stock.builds_scheduler and isinstance(scheduler, LambdaLR):
            trainer.lr_scheduler = None
            trainer.create_scheduler(num_training_steps=steps)
            scheduler.lr_lambdas = trainer.lr_scheduler.lr_lambdas
            trainer.lr_scheduler = scheduler

    def _catch_up_with_checkpoint(self, run: Run) -> None:
        """Moves the data to where a checkpoint of Transformers' own was."""
        trainer, data, counters = self._trainer, self._data, self._counters
        steps, length = trainer.state.global_step, data.epoch_length
        if length:  # by its epoch, which means the same at any global batch
            counters.epoch = math.floor(trainer.state.epoch)
            within = round((trainer.state.epoch - counters.epoch) * length)
            if counters.epoch * math.ceil(length) + within != steps:
                run.notify(
                    "inexact",
                    f"{self._checkpoint} was trained at another global batch than "
                    f"{data.global_batch}, so the schedule changes; global_batch= keeps that one",
                )
            steps = within
        if counters.epoch:
            data.skip_to(counters.epoch)
        with run.phase("skipping data"):
            for _ in range(0 if trainer.args.ignore_data_skip else steps):
                data.advance()
                counters.epoch_steps = (counters.epoch_steps + 1) * (data.epoch == counters.epoch)
                counters.epoch = data.epoch
        self._stock.load_generators(self._checkpoint)
        if counters.epoch_steps:
            run.notify(
                "inexact",
                f"training goes on from {self._checkpoint}, within an epoch; unless ElasticTrainer "
                "saved that at this global batch, the rest of the epoch repeats some samples and "
                "misses others",
            )

    def _step(self, run: Run) -> None:
        trainer, counters = self._trainer, self._counters
        if not counters.is_in_epoch:
            counters.is_in_epoch = True
            with run.phase("epoch start"):
                self._tell_epoch_begins()
            self._data.epoch_begins()
        self._stepper.step(run.micro_batches(self._data))
        counters.epoch_steps += 1
        state = trainer.state
        state.global_step += 1
        whole = self._data.epoch_length or state.max_steps
        state.epoch = counters.epoch + min(1.0, counters.epoch_steps / whole)
        tell(trainer, "on_step_end")
        # It makes the CPU wait for the device, so only if a log can follow.
        if trainer.control.should_log or trainer.args.logging_strategy == "epoch":
            counters.grad_norm = float(self._stepper.grad_norm)

    def _follow_step(self, run: Run) -> None:
        """Does what is due after the last step, or before the first."""
        trainer, counters, data = self._trainer, self._counters, self._data
        if not counters.has_begun:
            counters.has_begun = True
            if trainer.args.eval_on_start:
                with run.phase("eval"):
                    self._stock.evaluate_at_start(self._trial, self._ignored_keys)
        self._log_evaluate_and_save(run)
        if run.spoilt:
            return
        is_cut_short = trainer.control.should_epoch_stop
        if counters.is_in_epoch and (data.epoch > counters.epoch or is_cut_short or self._is_done):
            counters.is_in_epoch, self._told_epoch = False, None
            with run.phase("epoch end"):
                tell(trainer, "on_epoch_end")
            self._log_evaluate_and_save(run)
            if is_cut_short and data.epoch == counters.epoch:
                data.skip_to(counters.epoch + 1)
        if data.epoch != counters.epoch:
            counters.epoch, counters.epoch_steps = data.epoch, 0
            self._told_epoch = data.epoch if counters.is_in_epoch else None  # after --fresh loader

    def _log_evaluate_and_save(self, run: Run) -> None:
        with run.attempt():
            self._callbacks.agree()
        counters, control = self._counters, self._trainer.control
        name = "eval" if control.should_evaluate else "save" if control.should_save else ""
        if run.spoilt or not (name or control.should_log):
            return
        with run.phase(name) if name else run.attempt():
            self._stock.log_evaluate_and_save(
                counters.unlogged_loss,
                grad_norm=counters.grad_norm,
                model=self._model,
                trial=self._trial,
                epoch=counters.epoch,
                ignore_keys_for_eval=self._ignored_keys,
                start_time=self._stepper.started_at,
                learning_rate=counters.learning_rate,
            )
        if run.spoilt:
            return
        if not self._stock.unlogged_steps:
            counters.unlogged_loss, counters.grad_norm = 0.0, None
        with run.attempt():
            self._callbacks.agree()
