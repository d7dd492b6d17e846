"""One optimizer step: a fixed number of Lightning's batches, over any number of micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainer_hooks.lightning.data import LightningData
from trainer_hooks.lightning.internals import FitLoop
from trainer_hooks.lightning.metrics import MonitoredMetrics
from trainer_hooks.lightning.stopping import StopVote
from trainer_hooks.run import Run
from trainer_hooks.state import StateError


class _MicroBatch(NamedTuple):
    batch: Any
    weight: float


class _EpochSkipped(Exception):
    """`on_train_batch_start` has returned -1."""


class Steps:
    """Runs steps. `training_step` sees each micro-batch, and `on_train_batch_end` each batch.

    That hook often moves an average of the weights, which must not depend on the job's size.
    """

    def __init__(
        self,
        loop: FitLoop,
        run: Run,
        data: LightningData,
        metrics: MonitoredMetrics,
        stop: StopVote,
    ) -> None:
        self._loop, self._run, self._data, self._metrics = loop, run, data, metrics
        self._trainer, self._progress = loop.trainer, loop.epoch_loop.batch_progress
        self._stop = stop
        self._pending: Iterator[tuple[Any, float]] = iter(())
        self._batches = 0  # in this step
        self._has_gradients = False
        self._watchers = _with_own_batch_end(self._trainer)

    def run(self, reaches_end: Callable[[], bool]) -> None:
        """Runs one step. After the optimizer, `reaches_end` tells if the data has run out."""
        left = self._loop.max_batches - self._progress.current.ready
        self._batches = count = int(min(self._data.batches_per_step, left))
        self._has_gradients = False
        self._metrics.step_begins()
        with closing(cast(Any, self._run.micro_batches())) as pairs:
            self._pending = chain(list(islice(pairs, 1)), pairs)  # which sets `step_length`
            length = self._data.step_length
            try:
                for number in range(count):
                    size = (number + 1) * length // count - number * length // count
                    self._run_batch(size, reaches_end if number == count - 1 else None)
            except _EpochSkipped:
                self._progress.is_last_batch = True
                self._trainer.lightning_module.zero_grad()
                self._update_schedulers()

    def _run_batch(self, size: int, reaches_end: Callable[[], bool] | None) -> None:
        """Runs a batch of `size` micro-batches. A step's last batch has `reaches_end`."""
        loop, progress = self._loop, self._progress
        index = progress.current.ready
        progress.is_last_batch = index + 1 >= loop.max_batches
        progress.increment_ready()
        taken = list(self._take(min(size, 1), index))
        progress.increment_started()
        outputs = None
        if taken:
            with self._trainer.profiler.profile("run_training_batch"):
                outputs = self._train(taken, size, index, is_last=reaches_end is not None)
        if reaches_end is not None and reaches_end():
            progress.is_last_batch = True
        progress.increment_processed()
        self._update_schedulers()
        if taken:
            real = [batch for batch, weight in taken if weight] or [taken[0].batch]
            batch = joined(real) if self._watchers else real[-1]
            loop.hook("on_train_batch_end", outputs, batch, index)
            loop.log_batch()
        elif self._watchers:
            self._run.notify(
                "inexact",
                "at this size a step has fewer micro-batches than accumulate_grad_batches, so "
                f"on_train_batch_end of {', '.join(self._watchers)} runs less often; let what "
                "it changes follow trainer.global_step",
            )
        progress.increment_completed()
        self._stop.hide()
        loop.finish_batch()

    def _update_schedulers(self) -> None:
        self._loop.epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._progress.is_last_batch:
            self._loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _take(self, count: int, index: int) -> Iterator[_MicroBatch]:
        """Yields the next micro-batches, each on the device and shown to the hooks."""
        for batch, weight in islice(self._pending, count):
            self._metrics.weight = weight
            batch = self._loop.start_micro_batch(batch)
            response = self._loop.hook("on_train_batch_start", batch, index)
            self._loop.strategy_hook("on_train_batch_start", batch, index)
            if response == -1:
                raise _EpochSkipped
            yield _MicroBatch(batch, weight)

    def _train(self, taken: list[_MicroBatch], size: int, index: int, is_last: bool) -> Any:
        """Trains on one batch, adding its other micro-batches to `taken`. Returns its outputs."""
        if not self._trainer.lightning_module.automatic_optimization:
            return self._train_manually(taken[0], size, index)
        outputs: dict[str, Any] = {}
        closure = partial(self._passes, taken, size, index, is_last, outputs)
        if is_last:
            self._loop.optimizer_step(
                index, partial(self._closure, closure, not self._has_gradients)
            )
        else:
            closure()
        return outputs

    def _closure(self, passes: Callable[[], Any], is_whole_step: bool) -> torch.Tensor | None:
        """What the optimizer calls, perhaps several times."""
        self._has_gradients = not is_whole_step
        loss: torch.Tensor | None = passes()
        if loss is not None and isinstance(self._trainer.optimizers[0], torch.optim.LBFGS):
            return self._trainer.strategy.reduce(loss.clone())  # type: ignore[no-any-return]
        return loss

    @torch.enable_grad()
    def _passes(
        self,
        taken: list[_MicroBatch],
        size: int,
        index: int,
        is_last: bool,
        outputs: dict[str, Any],
    ) -> torch.Tensor | None:
        """Runs each micro-batch forward and backward, fills `outputs`, and returns the loss."""
        loop = self._loop
        results: list[tuple[Any, float, torch.Tensor]] = []
        for number in range(size):
            if number == len(taken):  # only now, so that loading overlaps with training
                taken += self._take(1, index)
            batch, weight = taken[number]
            self._metrics.weight = weight
            result = loop.forward(batch, index)
            if not self._has_gradients:
                self._has_gradients = True
                loop.zero_grad(index)
            if result.closure_loss is not None:
                # Lightning has divided it by the batches of a whole step, even in a short one.
                loss = result.closure_loss * (weight * self._batches)
                loop.strategy_hook("backward", loss, self._trainer.optimizers[0])
                results.append((result, weight, loss.detach()))
        if is_last:
            next(self._pending, None)  # ends the time that counts as forward and backward
        if not results:
            return None
        real = [(result, weight) for result, weight, _ in results if weight] or [(results[0][0], 1)]
        outputs |= joined([result.extra for result, _ in real])
        total = sum(weight for _, weight in real)
        outputs["loss"] = _sum([result.loss * (weight / total) for result, weight in real])
        return _sum([loss for _, _, loss in results])

    def _train_manually(self, taken: _MicroBatch, size: int, index: int) -> Any:
        """Runs a `training_step` that steps its own optimizers, and weights each of its losses."""
        if size > 1:
            raise StateError(
                f"with manual optimization a step is one call of training_step, but the loader "
                f"has {size} micro-batches for it; give a DataLoader with a batch_size, or pass "
                "micro_batch=None"
            )
        strategy = self._trainer.strategy
        backward = strategy.backward

        def weighted(loss: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            return backward(loss * taken.weight, *arguments, **options)

        with patch.object(strategy, "backward", weighted):
            arguments = self._loop.step_arguments(taken.batch, index)
            return self._loop.epoch_loop.manual_optimization.run(arguments)


def _sum(values: list[torch.Tensor]) -> torch.Tensor:
    return sum(values[1:], values[0])


def _with_own_batch_end(trainer: Any) -> list[str]:
    """Returns the names of the script's classes that have an `on_train_batch_end`."""
    owners: list[tuple[Any, type]] = [(trainer.lightning_module, LightningModule)]
    owners += [(callback, Callback) for callback in trainer.callbacks]
    return [
        type(owner).__name__
        for owner, base in owners
        if is_overridden("on_train_batch_end", owner, base)
        and not owner.on_train_batch_end.__module__.startswith("lightning.")
    ]


def joined(parts: list[Any]) -> Any:
    """Joins micro-batches along their first dimension. What cannot be joined is the last one's."""
    last = parts[-1]
    if len(parts) == 1 or any(type(part) is not type(last) for part in parts):
        return last
    if isinstance(last, torch.Tensor):
        fits = last.ndim and all(p.ndim and p.shape[1:] == last.shape[1:] for p in parts)
        return torch.cat(parts) if fits else last
    if type(last) is dict and all(part.keys() == last.keys() for part in parts):
        return {key: joined([part[key] for part in parts]) for key in last}
    if type(last) in (list, tuple) and all(isinstance(item, str) for item in last):
        return type(last)(chain(*parts))
    if type(last) in (list, tuple) and all(len(part) == len(last) for part in parts):
        return type(last)(joined(list(column)) for column in zip(*parts, strict=True))
    return last
