"""Reads streams block by block, and finds its way back to a saved position in them."""

import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from trainer_hooks.data.randomness import reseed
from trainer_hooks.data.streams.order import Mark, Order, block_size
from trainer_hooks.data.streams.packing import digest
from trainer_hooks.data.streams.sources import Source, without_closing_pauses
from trainer_hooks.data.streams.spool import Spool

# Skipping is broken off this often, so that no rank waits in a collective for all of it.
SKIP_SLICE_S = 2.0
# A large state is taken, and sent to all ranks, only so often.
_STATE_BYTES_A_SAMPLE = 256

SHUFFLE_BUFFER = (
    "the dataset's state leaves out the buffer of its shuffle(), so each restart reads the epoch "
    "again up to its position; to resume at once, use ElasticStream(shuffle=True) in its place"
)


class Block(NamedTuple):
    """What all ranks are told of some consecutive samples of a stream."""

    stream: int
    start: int
    stop: int
    is_last: bool
    digest: bytes
    state: bytes | None  # from before its first sample


class Read(NamedTuple):
    """A task: to read each stream in `wanted` at least so far, beginning at its mark."""

    epoch: int
    wanted: Mapping[int, int]
    marks: Mapping[int, Mark]  # of the streams that are not open yet


@dataclass
class Reading:
    """The result of a `Read`. It is no container, so that DataLoader does not look inside."""

    blocks: list[tuple[Block, list[Any]]] = field(default_factory=list)
    remarks: dict[str, str] = field(default_factory=dict)  # by subject
    is_skipping: bool = False  # and so the task is not done


class _Cursor:
    """One pass over one stream."""

    def __init__(
        self, source: Source, order: Order, epoch: int, stream: int, mark: Mark | None = None
    ) -> None:
        """Opens the stream at the state in `mark`, or else at its start."""
        self.index = order.indices(epoch)[stream]
        self._key = b"stream %d %d %d" % (order.seed, epoch, self.index)
        reseed(self._key)
        self.opened = source.open(epoch, self.index, mark.state if mark else None)
        self.position = mark.state_at if mark else 0
        self.has_ended = False

    def read(self) -> list[Any]:
        """Returns the next block's samples."""
        if self.has_ended:
            return []
        size = block_size(self.position)
        reseed(b"%s %d" % (self._key, self.position))
        samples = list(islice(self.opened.samples, size))
        self.position += len(samples)
        self.has_ended = len(samples) < size
        return samples

    def read_at(self, start: int) -> Generator[None, None, list[Any]]:
        """Skips to the block at `start`, yielding as it goes, and returns that block's samples."""
        while self.position < start and not self.has_ended:
            self.read()
            yield
        return self.read()


class StreamReader:
    """Holds the open streams of one worker, or of a rank that has none."""

    def __init__(self, source: Source, order: Order, spool: Spool | None) -> None:
        """A worker has a `spool`, and returns its samples packed."""
        self._source, self._order, self._spool = source, order, spool
        self._epoch = -1
        self._streams: dict[int, Iterator[tuple[Block, list[Any]] | None]] = {}
        self._positions: dict[int, float] = {}
        self._remarks: dict[str, str] = {}

    def read(self, task: Read) -> Reading:
        if task.epoch != self._epoch:
            self._epoch, self._streams, self._positions = task.epoch, {}, {}
        for stream, mark in task.marks.items():
            if stream not in self._positions:
                self._streams[stream] = self._blocks(task.epoch, stream, mark)
                self._positions[stream] = 0
        reading = Reading()
        self._remarks = reading.remarks
        deadline = time.monotonic() + SKIP_SLICE_S
        for stream, wanted in task.wanted.items():
            while self._positions[stream] < wanted:
                if (found := next(self._streams[stream])) is not None:
                    block, samples = found
                    self._positions[stream] = float("inf") if block.is_last else block.stop
                    packed = self._spool.pack(samples) if self._spool else samples
                    reading.blocks.append((block, packed))
                    if block.is_last:
                        del self._streams[stream]
                elif time.monotonic() > deadline:
                    reading.is_skipping = True
                    return reading
        return reading

    def forget(self) -> None:
        self._streams, self._positions = {}, {}

    def first_digest(self) -> bytes:
        """Reads the very first block apart from the open streams, and returns its digest."""
        return digest(_Cursor(self._source, self._order, 0, 0).read())

    def close(self) -> None:
        """Closes the streams. Only a trainer needs a pause before it exits, and one will do."""
        with without_closing_pauses():
            while len(self._streams) > (0 if self._spool else 1):
                self._streams.popitem()
        self._streams.clear()

    def _blocks(
        self, epoch: int, stream: int, mark: Mark
    ) -> Iterator[tuple[Block, list[Any]] | None]:
        """Yields the blocks from `mark` on, and None while it skips to there."""
        cursor, samples = yield from self._resume(epoch, stream, mark)
        if cursor.opened.has_shuffle_buffer:
            self._remarks["shuffle buffer"] = SHUFFLE_BUFFER
        is_stateful, start, state = cursor.opened.is_stateful, mark.start, None
        state_due = mark.state_at + len(mark.state or b"") // _STATE_BYTES_A_SAMPLE
        while True:
            stop, is_last = cursor.position, cursor.has_ended
            yield Block(stream, start, stop, is_last, digest(samples), state), samples
            start, state = stop, None
            if is_stateful and start >= state_due:
                state = cursor.opened.state()
                state_due = start + len(state) // _STATE_BYTES_A_SAMPLE
            samples = cursor.read()

    def _resume(
        self, epoch: int, stream: int, mark: Mark
    ) -> Generator[None, None, tuple[_Cursor, list[Any]]]:
        """Reads the marked block, by way of the saved state if that leads to the same samples."""
        place = (self._source, self._order, epoch, stream)
        cursor = _Cursor(*place, mark)
        samples = yield from cursor.read_at(mark.start)
        if mark.digest is None or (found := digest(samples)) == mark.digest:
            return cursor, samples
        name = f"stream {cursor.index}"
        if mark.state is not None:
            cursor = _Cursor(*place, mark)
            samples = yield from cursor.read_at(mark.start)
            # Reading a stream again from its start would not help if no two readings agree.
            if digest(samples) == found:
                self._remarks["lossy"] = (
                    f"{name} does not go on with the same samples after load_state_dict(), so it "
                    "is read again from its start; have its state_dict() hold all that it has "
                    "read but not yielded, such as a buffer or leftover tokens"
                )
                cursor = _Cursor(*place)
                samples = yield from cursor.read_at(mark.start)
        if digest(samples) != mark.digest:
            self._remarks["changed"] = (
                f"{name} yields other samples than before the restart, at its sample {mark.start}, "
                "so some may be repeated or missed; its data has changed, or it depends on the "
                "rank, the time or a generator without a seed"
            )
        return cursor, samples
