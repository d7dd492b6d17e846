"""Opens a stream of a function, of a `datasets.IterableDataset`, or of any other iterable."""

import copy
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from trainer_hooks.data.streams.internals import (
    drop_shuffle_buffers,
    has_shuffle_buffer,
    unsplit,
    why_unsplittable,
)
from trainer_hooks.data.streams.packing import decode_state, encode_state

DEFAULT_STREAMS = 64

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CLOSING_PAUSE = "SLEEP_TIME_ON_THREADS_SHUTDOWN"


class Source:
    """The script's source, split into `streams`.

    Attributes:
        is_function: Whether the script splits it.
        buffer_size: That of a dataset's `shuffle()`, which the stream has to do in its place.
        remarks: What the script's author should know about how it is read.
    """

    def __init__(self, source: Any, streams: int | None) -> None:
        self.source = source
        self.remarks: list[str] = []
        self.buffer_size = 0
        self.is_function = callable(source) and not hasattr(type(source), "__iter__")
        self.is_function |= isinstance(source, type)
        self._first_state: list[Any] = []
        if self.is_function:
            self.streams = streams or DEFAULT_STREAMS
        elif is_hugging_face(source):
            self.source = unsplit(source)
            self.streams = self._split_dataset(streams or DEFAULT_STREAMS)
            self._note_changes(source)
        else:
            _check_iterable(source)
            self.streams = 1
            if (streams or 1) > 1:
                self.remarks.append(
                    f"a {type(source).__name__} cannot be split, so it is read as one stream and "
                    f"not {streams}; to read in parallel, pass a function (index, count)"
                )

    def _split_dataset(self, wanted: int) -> int:
        streams: int = max(1, min(wanted, self.source.num_shards))
        if streams > 1 and (whole := why_unsplittable(self.source)):
            self.remarks.append(
                f"the dataset is read as one stream, since {whole} selects other samples when it "
                "is applied to each shard; if that will do, read in parallel with "
                "ElasticStream(lambda index, count: dataset.shard(count, index), streams=...)"
            )
            return 1
        return streams

    def _note_changes(self, given: Any) -> None:
        """Remarks on what is taken out of a dataset."""
        self.buffer_size = drop_shuffle_buffers(self.source.shard(self.streams, 0))
        if self.buffer_size:
            self.remarks.append(
                "the buffer of the dataset's shuffle() cannot be saved, so the stream shuffles "
                "in its place, in an order that can be resumed"
            )
        if self.source is not given:
            self.remarks.append("split_dataset_by_node is undone, as ftd deals out the samples")

    def open(self, epoch: int, index: int, state: bytes | None = None) -> "OpenStream":
        """Opens a stream at its start, or at a state that `OpenStream.state` gave."""
        if self.is_function:
            iterable = self.source(index, self.streams)
            if not (isinstance(iterable, Iterable) or hasattr(type(iterable), "__getitem__")):
                raise TypeError(
                    f"source({index}, {self.streams}) returned a {type(iterable).__name__}: it "
                    "must return an iterable of samples, or yield them"
                )
        elif is_hugging_face(self.source):
            iterable = self.source.shard(self.streams, index)  # with stages of its own
            drop_shuffle_buffers(iterable)
        else:
            iterable = self._rewound()
        if callable(getattr(iterable, "set_epoch", None)):
            iterable.set_epoch(epoch)
        return OpenStream(iterable, state)

    def _rewound(self) -> Any:
        """Returns a copy of the iterable as the script built it, so no pass affects the next."""
        iterable = _shallow_copy(self.source)
        if self._first_state:
            iterable.load_state_dict(copy.deepcopy(self._first_state[0]))
        elif _is_stateful(iterable):
            with suppress(AttributeError):  # it has no state until it is iterated
                self._first_state.append(copy.deepcopy(iterable.state_dict()))
        return iterable


class OpenStream:
    """An iterator over samples, and whatever of it and its iterable has a state."""

    def __init__(self, iterable: Any, state: bytes | None) -> None:
        of_iterable, of_iterator = decode_state(state) if state else (None, None)
        self.has_shuffle_buffer = is_hugging_face(iterable) and has_shuffle_buffer(iterable)
        self._iterable = iterable if _is_stateful(iterable) else None
        if self._iterable is not None and of_iterable is not None:
            iterable.load_state_dict(of_iterable)
        self.samples: Iterator[Any] = iter(iterable)
        is_separate = self.samples is not iterable and _is_stateful(self.samples)
        self._iterator: Any = self.samples if is_separate else None
        if self._iterator is not None and of_iterator is not None:
            self._iterator.load_state_dict(of_iterator)

    @property
    def is_stateful(self) -> bool:
        has_state = self._iterable is not None or self._iterator is not None
        return has_state and not self.has_shuffle_buffer

    def state(self) -> bytes:
        holders = (self._iterable, self._iterator)
        return encode_state([None if holder is None else holder.state_dict() for holder in holders])


def is_hugging_face(source: object) -> bool:
    """Whether it is a `datasets.IterableDataset`. A script that has one has imported that."""
    module = sys.modules.get("datasets.iterable_dataset")
    return isinstance(source, getattr(module, "IterableDataset", ()))


@contextmanager
def without_closing_pauses() -> Iterator[None]:
    """Keeps `datasets` from sleeping as each shuffled Parquet stream ends or is closed.

    It does so for 5 s, for Arrow's threads to stop in case the process is about to exit.
    """
    config = vars(sys.modules["datasets.config"]) if "datasets.config" in sys.modules else {}
    pause = config.get(_CLOSING_PAUSE, 0)
    config[_CLOSING_PAUSE] = 0
    try:
        yield
    finally:
        config[_CLOSING_PAUSE] = pause


def is_iterable_dataset(dataset: object) -> bool:
    """Whether it can only be iterated, and not indexed."""
    kind = type(dataset)
    if isinstance(dataset, IterableDataset) or is_hugging_face(dataset):
        return True
    is_indexable = hasattr(kind, "__getitem__") or hasattr(kind, "__getitems__")
    return hasattr(kind, "__iter__") and not (is_indexable and hasattr(kind, "__len__"))


def _shallow_copy(source: Any) -> Any:
    """Returns a copy with random generators of its own, or `source` if no copy is safe.

    `copy.copy` would go through `__getstate__`, which drops open files, and `__getattr__`.
    """
    kind = type(source)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if has_slots or hasattr(kind, "__del__"):
        return source
    try:
        values, copied = vars(source), object.__new__(kind)
    except TypeError:  # a built-in container
        return source
    for name, value in values.items():
        is_generator = isinstance(value, _GENERATORS) and type(value) is not random.SystemRandom
        vars(copied)[name] = copy.deepcopy(value) if is_generator else value
    return copied


def _is_stateful(holder: object) -> bool:
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


def _check_iterable(source: object) -> None:
    name = type(source).__name__
    if isinstance(source, DataLoader):
        raise TypeError("ElasticStream replaces DataLoader: pass it the dataset itself")
    if isinstance(source, str | bytes | dict) or not isinstance(source, Iterable):
        raise TypeError(
            f"ElasticStream cannot read a {name}: pass a function (index, count) that returns an "
            "iterable of samples, or an iterable dataset, such as one split of load_dataset(); "
            "a map-style dataset goes to ElasticLoader"
        )
    if isinstance(source, Iterator) and not hasattr(source, "__dict__"):
        raise TypeError(
            f"a {name} can be read only once, so it could not be resumed: pass a function "
            "(index, count) that returns a new one"
        )
