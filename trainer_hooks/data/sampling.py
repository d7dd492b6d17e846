"""Which samples make up a step, and which rank takes which: arithmetic only.

Checkpoints hold a position in this order, so the order is part of the stored format. It is built
from BLAKE2 and integer operations, which no version of torch or NumPy can change.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

# A Feistel network over a few bits shuffles unevenly, and sorting so few samples is free.
_LARGEST_SORTED = 4096
# NumPy's cost is per call, so the order is computed this far ahead.
_WINDOW = 4096


class Position(NamedTuple):
    """Where a step starts: `cursor` samples of epoch `epoch` are consumed."""

    epoch: int
    cursor: int


class Share(NamedTuple):
    """A place in the data-parallel group."""

    rank: int
    ranks: int


class Piece(NamedTuple):
    """A micro-batch, as a range of its epoch's order."""

    start: int
    stop: int
    padding: bool


class BatchRequest(NamedTuple):
    """A micro-batch, as dataset indices."""

    epoch: int
    indices: list[int]


def _scramble(words: Words) -> Words:
    """SplitMix64's finaliser, a bijection on 64-bit words."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _feistel(words: Words, bits: int, keys: Words) -> Words:
    """A keyed bijection on integers of `bits` bits."""
    low_bits = np.uint64(bits // 2)
    low_mask = np.uint64((1 << bits // 2) - 1)
    high_mask = np.uint64((1 << (bits - bits // 2)) - 1)
    high, low = words >> low_bits, words & low_mask
    for high_key, low_key in keys.reshape(-1, 2):
        high ^= _scramble(low + high_key) & high_mask
        low ^= _scramble(high + low_key) & low_mask
    high <<= low_bits
    high |= low
    return high


def shuffled(length: int, seed: int, epoch: int, start: int, stop: int) -> list[int]:
    """Items `start:stop` of the permutation of `range(length)` keyed by seed and epoch."""
    keys = np.frombuffer(hashlib.blake2b(b"order %d %d" % (seed, epoch)).digest(), dtype="<u8")
    if length <= _LARGEST_SORTED:
        lots = _scramble(np.arange(length, dtype=np.uint64) + keys[0])
        return cast(list[int], np.argsort(lots)[start:stop].tolist())
    bits = (length - 1).bit_length()
    words = _feistel(np.arange(start, stop, dtype=np.uint64), bits, keys)
    # Cycle walking: following the bijection until it is back in range keeps it a bijection.
    while (outside := np.flatnonzero(words >= np.uint64(length))).size:
        words[outside] = _feistel(words[outside], bits, keys)
    return cast(list[int], words.tolist())


@dataclass(frozen=True)
class BatchSchedule:
    """Cuts epochs into steps, and steps into micro-batches."""

    length: int
    global_batch: int
    micro_batch: int | None
    seed: int
    shuffle: bool
    drop_last: bool
    fixed_shape: bool = False

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.length, self.global_batch)
        return whole + (rest > 0 and not self.drop_last)

    def step_size(self, position: Position) -> int:
        return min(self.global_batch, self.length - position.cursor)

    def settle(self, position: Position) -> Position:
        """`position`, or the next epoch's start if too few samples remain for a step."""
        needed = self.global_batch if self.drop_last else 1
        return position if self.step_size(position) >= needed else Position(position.epoch + 1, 0)

    def after(self, position: Position) -> Position:
        return self.settle(Position(position.epoch, position.cursor + self.step_size(position)))

    def pieces(self, position: Position, share: Share) -> list[Piece]:
        """One rank's micro-batches of a step. Every rank gets the same number."""
        largest = self.micro_batch or _divide_up(self.global_batch, share.ranks)
        cut = cut_fixed if self.fixed_shape else cut_step
        return cut(position.cursor, self.step_size(position), largest, share)

    def requests(self, position: Position, share: Share) -> Iterator[BatchRequest]:
        """One rank's micro-batches from `position` on, without end."""
        window: list[int] = []
        window_epoch = window_start = -1
        while True:
            epoch = position.epoch
            for start, stop, _ in self.pieces(position, share):
                covered = window_start <= start and stop <= window_start + len(window)
                if epoch != window_epoch or not covered:
                    window_epoch, window_start = epoch, start
                    window = self._order(epoch, start, min(max(stop, start + _WINDOW), self.length))
                yield BatchRequest(epoch, window[start - window_start : stop - window_start])
            position = self.after(position)

    def _order(self, epoch: int, start: int, stop: int) -> list[int]:
        if self.shuffle:
            return shuffled(self.length, self.seed, epoch, start, stop)
        return list(range(start, stop))


def cut_step(first: int, samples: int, largest: int, share: Share) -> list[Piece]:
    """One rank's micro-batches, of at most `largest`, of the `samples` from `first` on."""
    fewest = _divide_up(samples, largest)
    slots = _divide_up(fewest, share.ranks) * share.ranks
    # BatchNorm rejects a single sample, so pad a slot rather than split a pair.
    filled = min(slots, max(fewest, samples // 2))
    size, larger = divmod(samples, filled)

    def edge(slot: int) -> int:
        return first + slot * size + min(slot, larger)

    return [
        Piece(edge(slot), edge(slot + 1), padding=False)
        if slot < filled
        else Piece(edge(0), edge(1), padding=True)
        for slot in range(share.rank, slots, share.ranks)
    ]


def cut_fixed(first: int, samples: int, size: int, share: Share) -> list[Piece]:
    """One rank's micro-batches, of exactly `size`, of the `samples` from `first` on.

    What is left over makes one short micro-batch on the first rank. The others pad with its shape,
    so that no rank meets that shape for the first time after a change of size.
    """
    whole, rest = divmod(samples, size)
    pieces = [
        Piece(first + slot * size, first + (slot + 1) * size, padding=False)
        if slot < whole
        else Piece(first, first + size, padding=True)
        for slot in range(share.rank, _divide_up(whole, share.ranks) * share.ranks, share.ranks)
    ]
    if rest:
        pieces.append(Piece(first + whole * size, first + samples, padding=share.rank > 0))
    return pieces


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
