"""Which samples of which streams make up a step, and which rank takes which: arithmetic only.

An epoch takes one sample from each stream in turn, and passes over those that have ended. So the
number of consumed samples and the streams' lengths say where each stream stands. Checkpoints hold
a position in this order, so everything here that `Order` does is part of the stored format.
"""

import hashlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainer_hooks.data.sampling import shuffled

_SMALLEST_BLOCK, _LARGEST_BLOCK = 4, 32


class Mark(NamedTuple):
    """The block from which a stream is resumed, and the newest state from before that block."""

    start: int = 0
    digest: bytes | None = None  # None until a sample is consumed
    state_at: int = 0
    state: bytes | None = None


class Place(NamedTuple):
    """Where a step starts: `cursor` samples of epoch `epoch` are consumed."""

    epoch: int
    cursor: int
    lengths: Mapping[int, int]  # of the streams that are used up
    marks: Sequence[Mark]


@dataclass(frozen=True)
class Order:
    """The settings that decide an epoch's order. Streams are numbered by their turn in it."""

    streams: int
    seed: int
    window: int  # samples of a stream that are shuffled together; 0 for no shuffling

    def start_of(self, epoch: int) -> Place:
        return Place(epoch, 0, {}, [Mark()] * self.streams)

    def indices(self, epoch: int) -> list[int]:
        """Returns the source's index for each of the epoch's streams."""
        if self.window:
            return shuffled(self.streams, self.seed, epoch, 0, self.streams)
        return list(range(self.streams))

    def counts(self, cursor: int, lengths: Mapping[int, int]) -> list[int]:
        """Returns what each stream gives to the first `cursor` samples, or to all if fewer.

        A stream that is not in `lengths` is taken to be endless.
        """
        left, live, ended = cursor, self.streams, {}
        for stream in sorted(lengths, key=lengths.__getitem__):
            if lengths[stream] * live > left:
                break
            ended[stream] = lengths[stream]
            left, live = left - lengths[stream], live - 1
        rounds, ahead = divmod(left, live or 1)
        counts = [rounds + 1] * ahead + [rounds] * (live - ahead)
        for stream in sorted(ended):
            counts.insert(stream, ended[stream])
        return counts

    def to_read(self, counts: list[int]) -> list[int]:
        """Returns how far each stream is read before it gives so many samples.

        That is a whole window ahead, and not just to the window's end, to keep reading steady.
        """
        return [count and count + self.window - 1 for count in counts] if self.window else counts

    def still_needed(self, count: int) -> int:
        """Returns the first sample, as read, that a stream needs after giving `count`."""
        return count - count % self.window if self.window else count

    def permutation(self, epoch: int, stream: int, start: int, length: int) -> list[int]:
        """Returns the order of the window that begins at `start`."""
        key = hashlib.blake2s(b"window %d %d %d" % (self.seed, stream, start)).digest()
        return shuffled(length, int.from_bytes(key), epoch, 0, length)


def block_size(start: int) -> int:
    """Returns the size of a stream's block that begins at `start`.

    A block is seeded, marked and reported as one. Blocks grow, so that the first step comes soon
    and the later ones are cheap.
    """
    return max(_SMALLEST_BLOCK, min(start // 8, _LARGEST_BLOCK))


def transfers(held: Sequence[int], wanted: Sequence[int]) -> list[tuple[int, int, int]]:
    """Returns the `(giver, taker, samples)` that leave each rank with what it wants."""
    surpluses = [has - wants for has, wants in zip(held, wanted, strict=True)]
    givers = deque(rank for rank, surplus in enumerate(surpluses) if surplus > 0)
    moves = []
    for taker in range(len(surpluses)):
        while surpluses[taker] < 0:
            samples = min(surpluses[givers[0]], -surpluses[taker])
            moves.append((givers[0], taker, samples))
            surpluses[taker] += samples
            surpluses[givers[0]] -= samples
            if not surpluses[givers[0]]:
                givers.popleft()
    return moves
