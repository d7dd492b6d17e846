"""Turns the `DataLoader` that a trainer would use into a data source."""

import math
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import (
    DataLoader,
)
from transformers import Trainer, default_data_collator
from transformers.trainer_pt_utils import find_batch_size

from trainer_hooks.data_source import is_data_source
from trainer_hooks.dataloaders import loader_options, sampled_dataset, sampler_of
from trainer_hooks.state import StateError
from trainer_hooks.training_data import TrainingData
from trainer_hooks.transformers.internals import TrainerInternals

# These only sort samples by length, to save padding.
_GROUPING_SAMPLERS = ("LengthGroupedSampler", "BatchRebalanceSampler")


class TrainerData(TrainingData):
    """A trainer's dataset, collator and batch size. Micro-batches are weighted as its loss is."""

    def __init__(self, trainer: Any, notices: list[str]) -> None:
        self._trainer, self._stock = trainer, TrainerInternals(trainer)
        self._tokens: dict[int, tuple[Any, Any]] = {}
        args, dataset = trainer.args, trainer.train_dataset
        if is_data_source(dataset):
            self.loader: Any = None
            self._samples = None
            super().__init__(dataset, None, 0)
            if trainer.global_batch not in (None, self.global_batch):
                raise StateError("train_dataset has a global batch already; leave out global_batch")
            if trainer.data_collator is not default_data_collator:
                notices.append(
                    "data_collator is not used for training; train_dataset has collate_fn="
                )
            return
        # Unprepared, it is not yet cut up for the present number of ranks.
        with patch.object(trainer.accelerator, "prepare", lambda loader: loader):
            self.loader = loader = trainer.get_train_dataloader()
        options = loader_options(loader)
        options["drop_last"] |= args.dataloader_drop_last
        dataset, shuffle = _order(loader, notices)
        self._samples = len(dataset) if isinstance(dataset, Sized) else None
        micro_batch = loader.batch_size or args.train_batch_size
        is_by_tokens = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        is_by_tokens &= trainer.loss_is_scaled_for_ga is not False
        global_batch, rank_batch = trainer.global_batch, micro_batch
        if trainer.accelerator.split_batches:
            global_batch = global_batch or micro_batch * args.gradient_accumulation_steps
            micro_batch = max(1, micro_batch // args.world_size)
        super().__init__(
            dataset,
            global_batch,
            rank_batch * args.gradient_accumulation_steps,
            micro_batch=micro_batch,
            seed=args.seed if args.data_seed is None else args.data_seed,
            shuffle=shuffle,
            count=self._count if is_by_tokens else None,
            **options,
        )
        if type(trainer).get_batch_samples is not Trainer.get_batch_samples:
            notices.append(
                f"{type(trainer).__name__}.get_batch_samples() is not called, as ftd forms the "
                "steps; to weight them your way, pass an ElasticLoader with count= as train_dataset"
            )

    @property
    def epoch_length(self) -> float | None:
        """An epoch in steps, of which a short last one is a fraction. None if it is unknown."""
        if self._samples is None:
            return self.steps_per_epoch
        steps = self._samples / (self.global_batch or 1)
        return max(1, math.floor(steps)) if self._options["drop_last"] else steps

    def micro_batches(self) -> Iterable[tuple[Any, float]]:
        self._tokens.clear()
        with counting_alone(self._trainer):
            return super().micro_batches()

    def tokens(self, batch: Any) -> Any:
        """Returns the labels in a micro-batch of this step, or None if the loss takes no count."""
        if id(batch) not in self._tokens:
            # The batch is kept so that its id is not used again.
            self._tokens[id(batch)] = batch, self._stock.tokens(batch, torch.device("cpu"))
        return self._tokens[id(batch)][1]

    def _count(self, batch: Any) -> float:
        tokens = self.tokens(batch)
        return (find_batch_size(batch) or 1) if tokens is None else float(tokens)


@contextmanager
def counting_alone(trainer: Any) -> Iterator[None]:
    """Makes the trainer count a micro-batch's own tokens, and scale no loss by the ranks."""
    args = trainer.args
    before, args.average_tokens_across_devices = args.average_tokens_across_devices, False
    try:
        yield
    finally:
        args.average_tokens_across_devices = before


def _order(loader: DataLoader[Any], notices: list[str]) -> tuple[Any, bool]:
    """Returns the samples that the loader draws from, and whether to shuffle them."""
    if (name := type(sampler_of(loader)).__name__) in _GROUPING_SAMPLERS:
        notices.append(f"{name} follows the number of ranks, so samples are shuffled, not grouped")
        return loader.dataset, True
    if loader.batch_sampler is None:
        raise StateError("the training DataLoader has batch_size=None; let it batch the samples")
    return sampled_dataset(loader)
