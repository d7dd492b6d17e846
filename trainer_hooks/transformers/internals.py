"""Every private name of Transformers that is used. Any release of it may change these."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.trainer_utils import TrainOutput

# Running totals of the trainer's, from which it computes the mean loss and the speed.
_TOTALS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)


class TrainerInternals:
    """The parts of the stock loop, which a subclass of `Trainer` may have replaced."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.learning_rate: Callable[[], float] = trainer._get_learning_rate
        self.load_generators: Callable[[str | None], None] = trainer._load_rng_state
        self.track_input_tokens: Callable[[Any], None] = trainer._track_num_input_tokens
        self.builds_scheduler = bool(trainer.lr_scheduler is None or trainer._created_lr_scheduler)

    def prepare(
        self, steps: int, epochs: int, loader: Any, checkpoint: str | None, trial: Any
    ) -> torch.nn.Module:
        """Builds the state, optimizer and scheduler. Returns the model in its wrappers."""
        trainer = self._trainer
        trainer._init_training_state(steps, steps, epochs, checkpoint, trial)
        model: torch.nn.Module = trainer._prepare_for_training(steps, loader, checkpoint)[0]
        trainer._tr_loss = torch.zeros((), device=trainer.args.device)
        first_step = trainer.state.global_step
        self.totals = [0.0, first_step, first_step, trainer.state.num_input_tokens_seen]
        return model

    @property
    def totals(self) -> Sequence[float]:
        return [getattr(self._trainer, name) for name in _TOTALS]

    @totals.setter
    def totals(self, values: Sequence[float]) -> None:
        vars(self._trainer).update(zip(_TOTALS, values, strict=True))

    @property
    def unlogged_steps(self) -> int:
        return int(self._trainer.state.global_step - self._trainer._globalstep_last_logged)

    def tokens(self, batch: Any, device: torch.device) -> Any:
        """Returns how many labels the batch has, or None if the loss takes no such count."""
        return self._trainer._get_num_items_in_batch([batch], device)

    def clip_gradients(self, model: torch.nn.Module) -> Any:
        """Clips them if the arguments ask for that. Returns their norm."""
        trainer = self._trainer
        norm = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
        return trainer._get_grad_norm(model, grad_norm=norm)

    def evaluate_at_start(self, trial: Any, ignored_keys: list[str] | None) -> None:
        self._trainer._evaluate(trial, ignored_keys, skip_scheduler=True)

    def forget_evaluation_loaders(self) -> None:
        """Drops the loaders that are kept for their persistent workers, which then end."""
        kept = vars(self._trainer).pop("_eval_dataloaders", {}).values()
        prepared = self._trainer.accelerator._dataloaders
        prepared[:] = [loader for loader in prepared if loader not in kept]

    def log_evaluate_and_save(self, unlogged_loss: float, **arguments: Any) -> None:
        trainer = self._trainer
        trainer._maybe_log_save_evaluate(trainer._tr_loss.fill_(unlogged_loss), **arguments)

    def finish(self, unlogged_loss: float, trial: Any, samples: int, start: float) -> TrainOutput:
        self._trainer._tr_loss.fill_(unlogged_loss)
        output: TrainOutput = self._trainer._finalize_training(trial, samples, start)
        return output
