"""Turns the `DataLoader` that a trainer would use into a data source."""

import math
from collections.abc import Iterable, Sized
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size

from trainer_hooks.data_source import is_data_source
from trainer_hooks.state import StateError
from trainer_hooks.training_data import TrainingData
from trainer_hooks.transformers.internals import TrainerInternals

_LOADER_OPTIONS = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
    "timeout",
)
# These only sort samples by length, to save padding.
_GROUPING_SAMPLERS = ("LengthGroupedSampler", "BatchRebalanceSampler")


class TrainerData(TrainingData):
    """A trainer's dataset, collator and batch size. Micro-batches are weighted as its loss is."""

    def __init__(self, trainer: Any, notices: list[str]) -> None:
        self._trainer, self._stock = trainer, TrainerInternals(trainer)
        self.step_length = 0  # in micro-batches
        args, dataset = trainer.args, trainer.train_dataset
        if is_data_source(dataset):
            self.loader: Any = None
            super().__init__(dataset, None, 0)
            if trainer.global_batch not in (None, self.global_batch):
                raise StateError("train_dataset has a global batch already; leave out global_batch")
            return
        # Unprepared, it is not yet cut up for the present number of ranks.
        with patch.object(trainer.accelerator, "prepare", lambda loader: loader):
            self.loader = loader = trainer.get_train_dataloader()
        order = _order(loader, notices)
        micro_batch = loader.batch_size or args.train_batch_size
        is_by_tokens = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        is_by_tokens &= trainer.loss_is_scaled_for_ga is not False
        global_batch, rank_batch = trainer.global_batch, micro_batch
        if trainer.accelerator.split_batches:
            global_batch = global_batch or micro_batch * args.gradient_accumulation_steps
            micro_batch = max(1, micro_batch // args.world_size)
        super().__init__(
            loader.dataset,
            global_batch,
            rank_batch * args.gradient_accumulation_steps,
            micro_batch=micro_batch,
            seed=args.seed if args.data_seed is None else args.data_seed,
            drop_last=loader.drop_last or args.dataloader_drop_last,
            count=self._count if is_by_tokens else None,
            **order,
            **{name: getattr(loader, name) for name in _LOADER_OPTIONS},
        )
        if type(trainer).get_batch_samples is not Trainer.get_batch_samples:
            notices.append(
                f"{type(trainer).__name__}.get_batch_samples() is not called, as ftd forms the "
                "steps; to weight them your way, pass an ElasticLoader with count= as train_dataset"
            )

    @property
    def epoch_length(self) -> float | None:
        """An epoch in steps, of which a short last one is a fraction. None if it is unknown."""
        if self.loader is None or not isinstance(self.loader.dataset, Sized):
            return self.steps_per_epoch
        steps = len(self.loader.dataset) / (self.global_batch or 1)
        return max(1, math.floor(steps)) if self._options["drop_last"] else steps

    def micro_batches(self) -> Iterable[tuple[Any, float]]:
        with counting_alone(self._trainer):
            batches = super().micro_batches()
            batches = batches if isinstance(batches, Sized) else list(batches)
        self.step_length = len(batches)
        return batches

    def _count(self, batch: Any) -> float:
        tokens = self._stock.tokens(batch, torch.device("cpu"))
        return (find_batch_size(batch) or 1) if tokens is None else float(torch.as_tensor(tokens))


def counting_alone(trainer: Any) -> AbstractContextManager[object]:
    """Makes the trainer count a micro-batch's own tokens, and scale no loss by the ranks."""
    return patch.object(trainer.args, "average_tokens_across_devices", False)


def _order(loader: Any, notices: list[str]) -> dict[str, bool]:
    """Returns the `shuffle` option that stands for the loader's sampler."""
    if not isinstance(loader, DataLoader):
        raise StateError(
            f"get_train_dataloader() returned a {type(loader).__name__}, whose position ftd cannot "
            "save; return a DataLoader, or pass an ElasticLoader or ElasticStream as train_dataset"
        )
    if isinstance(loader.dataset, IterableDataset) and loader.batch_size:
        return {"shuffle": False}
    batches = loader.batch_sampler
    sampler: Any = batches.sampler if type(batches) is BatchSampler else batches
    if type(sampler) is SequentialSampler:
        return {"shuffle": False}
    if type(sampler) is DistributedSampler:
        return {"shuffle": sampler.shuffle}
    is_random = type(sampler) is RandomSampler and not sampler.replacement
    if is_random and len(sampler) == len(sampler.data_source):
        return {"shuffle": True}
    name = type(sampler).__name__ if sampler is not None else "batch_size=None"
    if name not in _GROUPING_SAMPLERS:
        raise StateError(
            f"the training DataLoader has {name}, which ftd cannot resume or share out anew; to "
            "select or repeat samples pass a Subset as train_dataset, or else use an ElasticStream"
        )
    notices.append(f"{name} depends on the number of ranks, so samples are shuffled, not grouped")
    return {"shuffle": True}
