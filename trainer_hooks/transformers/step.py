"""One optimizer step of a trainer, over however many micro-batches this rank has in it."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

from trainer_hooks.state import StateError
from trainer_hooks.transformers.data import TrainerData, counting_alone
from trainer_hooks.transformers.internals import TrainerInternals
from trainer_hooks.transformers.progress import TrainerProgress


class Stepper:
    """Calls the trainer's `training_step`, optimizer and callbacks, in the stock order.

    Each micro-batch's loss is asked for as a mean of its own, and is then weighted. Giving it the
    step's token count instead would make any loss that ignores that count grow with the number of
    micro-batches, which a resize changes.
    """

    def __init__(
        self, trainer: Any, model: torch.nn.Module, data: TrainerData, progress: TrainerProgress
    ) -> None:
        self._trainer, self._model, self._data, self._progress = trainer, model, data, progress
        self._stock = TrainerInternals(trainer)
        self.grad_norm: Any = None
        self.started_at = time.time()  # as if the job had never been interrupted

    def step(self, batches: Iterable[tuple[Any, float]]) -> None:
        trainer, counters = self._trainer, self._progress.counters
        tell(trainer, "on_step_begin")
        trainer.current_gradient_accumulation_steps = 1
        losses: list[tuple[torch.Tensor, float]] = []
        flos = 0.0
        for number, (batch, weight) in enumerate(batches, start=1):
            is_last = number == self._data.step_length
            trainer.accelerator.sync_gradients = is_last
            mean = self._backward(batch, weight)
            if weight:
                losses.append((mean.detach(), weight))
                flos += float(trainer.floating_point_ops(batch))
            if trainer.args.include_num_input_tokens_seen != "no":
                self._stock.track_input_tokens(batch if weight else _emptied(batch))
            if not is_last:
                tell(trainer, "on_substep_end")
        # Before the optimizer: a step can be rescued only if no collective follows that.
        with self._adding_up(losses, flos):
            self.grad_norm = self._stock.clip_gradients(self._model)
        tell(trainer, "on_pre_optimizer_step")
        trainer.optimizer.step()
        tell(trainer, "on_optimizer_step")
        counters.learning_rate = self._stock.learning_rate()
        follows_metric = isinstance(trainer.lr_scheduler, ReduceLROnPlateau | GreedyLR)
        if not (follows_metric or trainer.accelerator.optimizer_step_was_skipped):
            trainer.lr_scheduler.step()
        self._model.zero_grad()

    def _backward(self, batch: Any, weight: float) -> torch.Tensor:
        """Runs a micro-batch forward and backward. Returns its mean loss."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        backward, was_called = accelerator.backward, False

        def weighted(loss: torch.Tensor, **options: Any) -> None:
            nonlocal was_called
            was_called = True
            backward(loss * weight, **options)

        # There, and not in compute_loss(), which a subclass may replace or never call.
        accelerator.backward = weighted
        try:
            with counting_alone(trainer):
                tokens = self._data.tokens(batch)
                if isinstance(tokens, torch.Tensor):
                    tokens = tokens.clamp(min=1).to(trainer.args.device, non_blocking=True)
                mean: torch.Tensor = trainer.training_step(self._model, batch, tokens)
        finally:
            accelerator.backward = backward
        if not was_called:
            raise StateError(
                f"{type(trainer).__name__}.training_step() must call self.accelerator.backward("
                "loss), where ftd weights each micro-batch"
            )
        return mean

    @contextmanager
    def _adding_up(self, losses: list[tuple[torch.Tensor, float]], flos: float) -> Iterator[None]:
        """Sums the ranks' counts while the block runs, so that all hold the same progress."""
        trainer, progress, counters = self._trainer, self._progress, self._progress.counters
        state, ranks, leads = trainer.state, trainer.args.world_size, not trainer.args.process_index
        loss = sum(mean.item() * weight for mean, weight in losses) / ranks
        totals = [
            loss,
            flos,
            leads * (time.time() - self.started_at),
            leads * progress.has_new_logs,
        ]
        if ranks == 1:
            yield
        else:
            summed = torch.tensor(totals, dtype=torch.float64, device=trainer.args.device)
            work = dist.all_reduce(summed, async_op=True)
            yield
            work.wait()
            totals = summed.tolist()
        mean, flos, counters.runtime_s, has_new_logs = totals
        if trainer.args.logging_nan_inf_filter and not math.isfinite(mean):
            mean = counters.unlogged_loss / (1 + self._stock.unlogged_steps)
        counters.unlogged_loss += mean
        state.total_flos += flos
        if has_new_logs:
            progress.share_logs()


def tell(trainer: Any, event: str) -> None:
    """Calls the callbacks."""
    handle = getattr(trainer.callback_handler, event)
    trainer.control = handle(trainer.args, trainer.state, trainer.control)


def _emptied(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a batch with no tokens. Counting them is a collective, so padding takes part."""
    return {k: v[:0] if isinstance(v, torch.Tensor) and v.ndim else v for k, v in batch.items()}
