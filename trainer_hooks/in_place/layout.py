"""Works out which ranks each of a script's groups has when the world changes. No torch, no I/O.

Groups that tile the world as a dimension of a mesh does form an *axis*. A process's group on an
axis follows from its rank alone. Any other group keeps its rank numbers.
"""

import math
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

Ranks = tuple[int, ...]


class Geometry(NamedTuple):
    """The fields of `Fitness` that follow from the groups."""

    block: int
    resizes: bool
    pinned: int
    fingerprint: int


class Axis(NamedTuple):
    stride: int
    size: int | None  # None for an outermost axis, which follows the world's size

    def members(self, rank: int, world_size: int) -> Ranks:
        if self.size is None:
            return tuple(range(rank % self.stride, world_size, self.stride))
        span = self.stride * self.size
        first = rank - rank % span + rank % self.stride
        return tuple(range(first, first + span, self.stride))

    @property
    def block(self) -> int:
        """The world's size has to be a multiple of this."""
        return self.stride * (self.size or 1)


class Made(NamedTuple):
    """One call that made a group."""

    ranks: Ranks
    world_size: int
    epoch: int  # how often the world had changed
    repeat: int  # how many groups of these ranks came before it in that epoch


class Layout:
    """The groups that a script has made, including those that this process is not in."""

    def __init__(self) -> None:
        self._epoch = 0
        self._counts: Counter[tuple[int, Ranks]] = Counter()
        self._strangers: list[Made] = []
        self._axes: set[tuple[int, int, Axis]] = set()  # those found whole, by epoch and repeat

    def add(self, ranks: Ranks, world_size: int, is_member: bool) -> Made:
        made = Made(ranks, world_size, self._epoch, self._counts[self._epoch, ranks])
        self._counts[self._epoch, ranks] += 1
        if not is_member:
            self._strangers.append(made)
        return made

    def begin_epoch(self) -> None:
        self._epoch += 1

    def axis(self, made: Made) -> Axis | None:
        """Returns the axis that a group and its siblings form, if they do."""
        ranks, world_size = made.ranks, made.world_size
        stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
        span = stride * len(ranks)
        if stride < 1 or world_size % span:
            return None
        axis = Axis(stride, None if span == world_size else len(ranks))
        if ranks != axis.members(ranks[0], world_size):
            return None
        if (family := (made.epoch, made.repeat, axis)) in self._axes:
            return axis
        firsts = (rank for rank in range(world_size) if rank % span < stride)
        siblings = (axis.members(first, world_size) for first in firsts)
        if not all(self._counts[made.epoch, each] > made.repeat for each in siblings):
            return None
        self._axes.add(family)
        return axis

    def members(self, made: Made, rank: int, world_size: int) -> Ranks:
        """Returns a group's ranks for the process that now has `rank`."""
        axis = self.axis(made)
        return axis.members(rank, world_size) if axis else made.ranks

    def geometry(self, own: Sequence[Made], sharded: Collection[Made], size: int) -> Geometry:
        """Sums up this process's live groups, given those that some state is sharded over."""
        axes = [axis for made in own if (axis := self.axis(made))]
        fixed = sorted({made.ranks for made in (*own, *self._strangers) if not self.axis(made)})
        resizes = all((axis := self.axis(made)) and axis.size for made in sharded)
        return Geometry(
            block=math.lcm(*(axis.block for axis in axes)) if resizes else size,
            resizes=resizes,
            pinned=max((max(ranks) + 1 for ranks in fixed), default=0),
            fingerprint=zlib.crc32(repr((axes, fixed)).encode()),
        )


def group_keys(groups: Sequence[Ranks]) -> list[str]:
    """Returns a name for each of a process's groups, in order, on which its members agree."""
    seen: Counter[Ranks] = Counter()
    keys = []
    for ranks in groups:
        keys.append(group_key(ranks, seen[ranks]))
        seen[ranks] += 1
    return keys


def group_key(ranks: Ranks, repeat: int) -> str:
    return f"{ranks[0]}-{ranks[-1]}.{zlib.crc32(repr(ranks).encode()):08x}.{repeat}"
