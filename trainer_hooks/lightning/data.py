"""Turns the `DataLoader` that a script gives to Lightning into a data source."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
)

from trainer_hooks.data_source import Supervision, is_data_source
from trainer_hooks.dataloaders import loader_options, sampled_dataset
from trainer_hooks.loader import ElasticLoader
from trainer_hooks.state import StateError
from trainer_hooks.training_data import TrainingData


class LightningData(TrainingData):
    """A script's training data, counted in Lightning's batches.

    A step is `accumulate_grad_batches` batches at every size, whatever its micro-batches. So an
    epoch's length, `batch_idx` and `val_check_interval` keep their meaning when the job changes.
    """

    def __init__(self, trainer: Any, loader: Any) -> None:
        self._trainer = trainer
        self.batches_per_step: int = trainer.accumulate_grad_batches
        self._supervision: Supervision | None = None
        self._read(loader)

    def _read(self, loader: Any) -> None:
        trainer, self.loader = self._trainer, loader
        if is_data_source(loader):
            super().__init__(loader, None, 0)
            if trainer.global_batch not in (None, self.global_batch):
                raise StateError("the loader has a global batch already; leave out global_batch")
            return
        options = loader_options(loader)
        dataset, shuffle = sampled_dataset(loader)
        size = loader.batch_size or 1
        if not loader.batch_size:
            options["collate_fn"] = _ReadyMade(loader.collate_fn)
        if isinstance(trainer.strategy, ModelParallelStrategy):
            options["group"] = trainer.strategy.device_mesh["data_parallel"]
        is_split = trainer.lightning_module.automatic_optimization or not loader.batch_size
        super().__init__(
            dataset,
            trainer.global_batch,
            size * self.batches_per_step,
            micro_batch=size if is_split else None,
            seed=trainer.strategy.broadcast(_seed(loader)),
            shuffle=shuffle and not trainer.overfit_batches,
            **options,
        )

    def replace(self, loader: Any) -> None:
        """Goes on from the same position in another loader."""
        state = self.state_dict()
        self.close()
        self._read(loader)
        self.load_state_dict(state)
        if self._supervision is not None:
            self.report_to(self._supervision)

    def report_to(self, supervision: Supervision) -> None:
        self._supervision = supervision
        super().report_to(supervision)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # The script never chose this seed for its data, and may draw another at each start.
        seed = state.get("position", {}).get("seed") if self._options else None
        if seed not in (None, self._options.get("seed")) and self.global_batch:
            self._options["seed"] = seed
            self.source.close()
            self.source = self._open(self.global_batch)
        super().load_state_dict(state)

    @property
    def batches_per_epoch(self) -> int | None:
        """None if the length is unknown. A short last step has fewer batches, as in Lightning."""
        steps, size = self.steps_per_epoch, self.global_batch
        dataset = getattr(self.source, "dataset", self._dataset)
        if not size or is_data_source(dataset) or not isinstance(dataset, Sized):
            return steps and steps * self.batches_per_step
        if steps is None and self._options.get("drop_last"):
            steps = len(dataset) // size
        batches = math.ceil(len(dataset) * self.batches_per_step / size)
        return batches if steps is None else min(batches, steps * self.batches_per_step)

    def batches_done(self) -> int | None:
        """Returns how far into its epoch the data is, or None if the source cannot tell."""
        if not isinstance(source := self.source, ElasticLoader):
            return None
        left = (len(source.dataset) - source.state_dict()["cursor"]) / source.global_batch
        has_short_step = source.steps_per_epoch * source.global_batch >= len(source.dataset)
        steps_left = math.ceil(left) if has_short_step else math.floor(left)
        return (source.steps_per_epoch - steps_left) * self.batches_per_step

    def shown(self) -> Any:
        """Returns what the script sees as `trainer.train_dataloader`."""
        length = self.batches_per_epoch
        return self.loader if length is None else _WithLength(self.loader, length)


class _WithLength:
    """A loader whose length is the number of batches that Lightning counts in an epoch."""

    def __init__(self, loader: Any, length: int) -> None:
        self._loader, self._length = loader, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "state_dict":  # it is never read, so has no position
            raise AttributeError(name)
        return getattr(self._loader, name)


@dataclass(frozen=True)
class _ReadyMade:
    """Collates for `batch_size=None`, where each item of the dataset is a batch."""

    convert: Callable[[Any], Any]

    def __call__(self, items: list[Any]) -> Any:
        [item] = items
        return self.convert(item)


def _seed(loader: DataLoader[Any]) -> int:
    if isinstance(loader.sampler, DistributedSampler):
        return loader.sampler.seed
    if loader.generator is not None:
        return int(loader.generator.initial_seed()) % 2**63
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))  # as `seed_everything` leaves it
