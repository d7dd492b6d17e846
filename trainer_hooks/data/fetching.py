"""Reads a micro-batch from a dataset, with randomness that depends only on what is read."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from trainer_hooks.data.randomness import reseed, trainers_generators_preserved
from trainer_hooks.data.sampling import BatchRequest


class SeededFetcher(Dataset[Any]):
    """A dataset whose keys are requests and whose items are collated micro-batches."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], seed: int) -> None:
        self.dataset = dataset
        self._collate = collate
        self._seed = seed
        # None until the dataset's `__getitems__` is seen to draw a random number.
        self._splits_bulk_reads: bool | None = None

    def __getitem__(self, request: BatchRequest) -> Any:
        with trainers_generators_preserved():
            epoch, indices = request
            if getattr(self.dataset, "__getitems__", None):
                samples = self._read_bulk(epoch, indices)
            else:
                samples = [self.dataset[index] for index in self._seeding_each(epoch, indices)]
            self._reseed(b"collate", epoch, indices[0])
            return self._collate(samples)

    def _read_bulk(self, epoch: int, indices: list[int]) -> Any:
        """Reads with one `__getitems__` call, or sample by sample if that draws random numbers.

        One call is faster, and even `Subset` has the method, but it cannot be seeded for each
        sample.
        """
        read = self.dataset.__getitems__
        if self._splits_bulk_reads is None:
            self._reseed(b"bulk", epoch, indices[0])
            samples = read(indices)
            draws_after_read = _draw_from_each()
            self._reseed(b"bulk", epoch, indices[0])
            if draws_after_read == _draw_from_each():
                return samples
            # A method that returns a ready-made batch cannot be split into samples.
            single = read(indices[:1])
            self._splits_bulk_reads = isinstance(single, list) and len(single) == 1
        if self._splits_bulk_reads:
            return [read([index])[0] for index in self._seeding_each(epoch, indices)]
        self._reseed(b"bulk", epoch, indices[0])
        return read(indices)

    def _seeding_each(self, epoch: int, indices: list[int]) -> Iterator[int]:
        for index in indices:
            self._reseed(b"sample", epoch, index)
            yield index

    def _reseed(self, purpose: bytes, epoch: int, index: int) -> None:
        reseed(b"%s %d %d %d" % (purpose, self._seed, epoch, index))


def _draw_from_each() -> tuple[float, float, float]:
    from_torch = torch.rand((), dtype=torch.float64, device="cpu").item()
    return from_torch, random.random(), np.random.random()
