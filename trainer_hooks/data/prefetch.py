"""One endless DataLoader that runs ahead of training, across steps and epochs."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, default_collate

from trainer_hooks.data.fetching import SeededFetcher
from trainer_hooks.data.sampling import BatchRequest, BatchSchedule, Position, Share
from trainer_hooks.data.workers import start_workers
from trainer_hooks.internals import stop_workers


class BatchAddress(NamedTuple):
    """Names a rank's micro-batch: the `number`th, from 0, of the step at `position`."""

    share: Share
    position: Position
    number: int


class Prefetcher:
    """Returns any micro-batch asked for, and meanwhile loads the ones that follow it."""

    def __init__(
        self,
        dataset: Any,
        schedule: BatchSchedule,
        options: Mapping[str, Any],
        *,
        whole_steps: bool,
    ) -> None:
        """`whole_steps` says that a step's micro-batches are all taken at its start."""
        self._schedule = schedule
        self._options = dict(options)
        collate = self._options.pop("collate_fn", None) or default_collate
        self._fetcher = SeededFetcher(dataset, collate, schedule.seed)
        # Persistent workers can be sent to another address without a restart.
        self._options["persistent_workers"] = options.get("num_workers", 0) > 0
        self._deepen = whole_steps and options.get("prefetch_factor") is None
        self._requests = _Requests(schedule)
        self._loader = self._new_loader()
        self._batches: Iterator[Any] | None = None
        self._expected: BatchAddress | None = None
        self._step_length = 0

    def take(self, address: BatchAddress) -> Any:
        try:
            if address != self._expected:
                self._seek(address)
            assert self._batches is not None
            batch = next(self._batches)
        except BaseException:
            # A worker may be dead, or the batch half delivered: a retry starts afresh.
            self.close()
            raise
        share, position, number = address
        if number + 1 < self._step_length:
            self._expect(BatchAddress(share, position, number + 1))
        else:
            self._expect(BatchAddress(share, self._schedule.after(position), 0))
        return batch

    def close(self) -> None:
        batches, self._batches, self._expected = self._batches, None, None
        self._loader = self._new_loader()
        stop_workers(batches)

    def _expect(self, address: BatchAddress) -> None:
        if self._expected is None or address.number == 0:
            self._step_length = len(self._schedule.pieces(address.position, address.share))
        self._expected = address

    def _seek(self, address: BatchAddress) -> None:
        """Restarts the DataLoader's pass at `address`, starting its workers if there are none."""
        self._expected = None
        self._requests.first = address
        workers = self._loader.num_workers
        if workers and self._batches is None:
            if self._deepen:
                full_step = len(self._schedule.pieces(Position(0, 0), address.share))
                self._loader.prefetch_factor = max(2, math.ceil(full_step / workers))
            self._batches = start_workers(self._loader)
        else:
            self._batches = iter(self._loader)
        self._expect(address)

    def _new_loader(self) -> DataLoader[Any]:
        return DataLoader(
            self._fetcher,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            # Without its own, DataLoader draws its workers' seeds from the global generator.
            generator=torch.Generator().manual_seed(self._schedule.seed % 2**63),
            **self._options,
        )


class _Requests:
    """The DataLoader's sampler. Each pass starts at `first`."""

    def __init__(self, schedule: BatchSchedule) -> None:
        self._schedule = schedule
        self.first = BatchAddress(Share(0, 1), Position(0, 0), 0)

    def __iter__(self) -> Iterator[BatchRequest]:
        share, position, number = self.first
        return itertools.islice(self._schedule.requests(position, share), number, None)


def _unchanged(batch: Any) -> Any:
    return batch
