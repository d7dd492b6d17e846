"""Runs a rank's tasks of reading and collating, in worker processes or in the trainer.

Each worker is a DataLoader of its own, over the results of the tasks that it is sent. So a stream
stays with one process, and DataLoader's options, errors and pinning work as they always do.
"""

import multiprocessing
import os
import queue
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from trainer_hooks.data.randomness import reseed, trainers_generators_preserved
from trainer_hooks.data.streams.order import Order
from trainer_hooks.data.streams.packing import by_value
from trainer_hooks.data.streams.reading import Read, StreamReader
from trainer_hooks.data.streams.sources import Source, without_closing_pauses
from trainer_hooks.data.streams.spool import Spool
from trainer_hooks.data.workers import start_workers
from trainer_hooks.internals import outside_worker, stop_workers

# How many results a worker may have waiting. The pipeline's depth is the tighter bound.
_RESULTS_AHEAD = 64
_ORPHAN_CHECK_S = 1.0
_SWITCH_S = 0.0005


class Collate(NamedTuple):
    """A task: to make a micro-batch of each list of samples."""

    key: bytes  # seeds the generators
    batches: list[list[Any]]


class Peek(NamedTuple):
    """A task: to return the digest of the first block of all."""


class Forget(NamedTuple):
    """A task: to close the open streams, so that later reads begin at their marks."""


Task = Read | Collate | Peek | Forget


class Crew(NamedTuple):
    """What a rank's workers have in common."""

    source: Source
    order: Order
    options: Mapping[str, Any]
    spool: Spool | None  # if they are processes


class Pending:
    """The result of a task, once its worker has returned it."""

    def __init__(self, receive: Callable[[], None]) -> None:
        self._receive = receive
        self.values: list[Any] = []

    def result(self) -> Any:
        while not self.values:
            self._receive()
        return self.values[0]


class _Results(IterableDataset[Any]):
    """Carries out the tasks of a queue, until it gives None."""

    def __init__(self, crew: Crew, number: int, tasks: Any) -> None:
        self.dataset = crew.source.source  # as `worker_init_fn` sees it
        self._source, self._order, self._spool = crew.source, crew.order, crew.spool
        self._collate = crew.options.get("collate_fn") or default_collate
        self._number, self._tasks = number, tasks

    def __iter__(self) -> Iterator[Any]:
        if spool := self._spool:
            spool.write_as(self._number)
            # A thread sends the results, and would wait 5 ms for the GIL at each turn.
            sys.setswitchinterval(_SWITCH_S)
        tasks = _until_orphaned(self._tasks) if spool else iter(self._tasks.popleft, None)
        with closing(StreamReader(self._source, self._order, spool)) as reader:
            for task in tasks:
                if not isinstance(task, Collate):
                    yield _read(reader, task)
                elif spool is None:
                    yield self._collated(task.key, task.batches)
                else:
                    # In a worker, `default_collate` stacks into shared memory.
                    is_small = isinstance(task.batches[0][0], bytes)
                    with (
                        outside_worker()
                        if is_small and self._collate is default_collate
                        else nullcontext()
                    ):
                        batches = self._collated(task.key, map(spool.take, task.batches))
                    yield by_value(batches)

    def _collated(self, key: bytes, batches: Any) -> list[Any]:
        if self._collate is default_collate:  # which draws no random numbers
            return list(map(default_collate, batches))
        with trainers_generators_preserved():
            reseed(key)
            return list(map(self._collate, batches))


def _read(reader: StreamReader, task: Read | Peek | Forget) -> object:
    # An iterable that split itself among workers would yield only a part of its stream.
    with trainers_generators_preserved(), outside_worker(), without_closing_pauses():
        if isinstance(task, Forget):
            reader.forget()
            return True
        return reader.read(task) if isinstance(task, Read) else reader.first_digest()


def _until_orphaned(tasks: Any) -> Iterator[Task]:
    parent = os.getppid()
    while os.getppid() == parent:
        try:
            task = tasks.get(timeout=_ORPHAN_CHECK_S)
        except queue.Empty:
            continue
        if task is None:
            return
        yield task


class Worker:
    """Carries out tasks in order: in a process, or else in the trainer when a result is needed."""

    def __init__(self, crew: Crew, number: int) -> None:
        options = {**crew.options, "collate_fn": _unchanged}
        self.is_broken = False  # a result was not received, so later ones would be misplaced
        self._waiting: deque[list[Any]] = deque()
        tasks: Any = deque()
        if options.get("num_workers"):
            context = options.get("multiprocessing_context")
            if context is None or isinstance(context, str):
                context = multiprocessing.get_context(context)
            tasks = context.Queue()
            tasks.cancel_join_thread()
            options |= {"num_workers": 1, "prefetch_factor": _RESULTS_AHEAD}
            if (setup := options.get("worker_init_fn")) is not None:
                options["worker_init_fn"] = partial(_set_up, setup, number)
        loader = DataLoader(
            _Results(crew, number, tasks),
            batch_size=None,
            # Without its own, DataLoader draws its workers' seeds from the global generator.
            generator=torch.Generator().manual_seed((crew.order.seed + number) % 2**63),
            **options,
        )
        self._send = tasks.put if loader.num_workers else tasks.append
        self._results = start_workers(loader) if loader.num_workers else iter(loader)
        self.close = weakref.finalize(self, _stop, tasks, self._results, os.getpid())

    def submit(self, task: Task) -> Pending:
        pending = Pending(self._receive)
        self._waiting.append(pending.values)
        self._send(task)
        return pending

    def _receive(self) -> None:
        self.is_broken = True
        result = next(self._results)
        self._waiting.popleft().append(result)
        self.is_broken = False


def check_options(options: Mapping[str, Any]) -> None:
    """Raises what DataLoader would for these options, before any worker is needed."""
    DataLoader(Dataset(), batch_size=None, **options)


def _stop(tasks: Any, results: Iterator[Any], trainer_pid: int) -> None:
    if os.getpid() != trainer_pid:
        return  # a worker that was forked later has a copy of the others
    if isinstance(tasks, deque):
        tasks.appendleft(None)
        next(results, None)
    else:
        tasks.put(None)
        stop_workers(results)


def _set_up(setup: Callable[[int], None], number: int, _: int) -> None:
    setup(number)


def _unchanged(result: Any) -> Any:
    return result
