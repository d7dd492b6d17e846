"""What a snapshot is made of, in memory and in the store alike.

A snapshot is a set of safetensors files. Shared files hold what is equal on all ranks, and
every host has all of them. Each rank adds a file with its shards and its own state. Frozen weights
lie in files apart, which stay the same from one snapshot to the next.
"""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ftd.protocol.consistency import Comparison, Digests

# Digests cover blocks, so that a ranged read can be verified too.
BLOCK_BYTES = 1 << 20

# Keys of a file's safetensors `__metadata__`; the values are JSON.
# In the first shared file: {tensor key: {"dtype": "F32", "shape": [global shape]}}.
TENSORS_KEY = "ftd.tensors"
# In any file: {tensor key: "inf" | "any"}, the tensors that may hold such values.
NONFINITE_ALLOWED_KEY = "ftd.nonfinite_allowed"
# In a rank file: {tensor key: {"saved_offsets": [where its shard starts]}}. The name is PyTorch's.
SHARDING_KEY = "DCP_SHARDING_INFO"


def shared_file(part: int) -> str:
    return f"shared-{part:05d}.safetensors"


def rank_file(rank: int, part: int = 0) -> str:
    """Part 0 has the rank's structure. Any others hold only shards of frozen weights."""
    return f"rank-{rank:05d}-{part:02d}.safetensors" if part else f"rank-{rank:05d}.safetensors"


def rank_of(name: str) -> int | None:
    """The rank whose file this is, or None for a shared file."""
    found = re.match(r"rank-(\d+)", name)
    return int(found[1]) if found else None


def rank_key(rank: int, key: str) -> str:
    """The key of a rank's own copy of a tensor."""
    return f"ftd.rank{rank}.{key}"


class SnapshotId(Struct, frozen=True, order=True):
    """Within one line of descent, a later snapshot compares greater."""

    step: int  # steps finished
    generation: int
    final: bool = False  # taken as the generation ended: by a flush, a rescue or the script's end


class Layout(Struct, frozen=True):
    """What all ranks must agree on for their files to make one snapshot."""

    world_size: int
    shared_parts: int
    fingerprint: str  # of the keys, dtypes and global shapes of what is in the shared files alone
    sharded: bool = False  # rank files hold shards, so a restore needs every one
    per_rank: bool = False  # rank files hold PerRank objects
    comparison: Comparison | None = None  # added by the coordinator, if there are several ranks
    rank_parts: int = 1  # files of each rank

    def shared_files(self) -> list[str]:
        return [shared_file(part) for part in range(self.shared_parts)]

    def rank_files(self, *ranks: int) -> list[str]:
        return [rank_file(rank, part) for rank in ranks for part in range(self.rank_parts)]

    def joined(self, other: "Layout") -> "Layout":
        """Of two ranks' files together. It has no fingerprint if their shared files do not fit."""
        fits = (self.shared_parts, self.fingerprint) == (other.shared_parts, other.fingerprint)
        return replace(
            self,
            fingerprint=self.fingerprint if fits and self.rank_parts == other.rank_parts else "",
            sharded=self.sharded or other.sharded,
            per_rank=self.per_rank or other.per_rank,
        )


class Extent(Struct, frozen=True):
    """Where a file lies in a buffer."""

    name: str
    offset: int
    size: int


class Contents(Struct, frozen=True):
    """What a trainer wrote into one buffer."""

    layout: Layout
    extents: tuple[Extent, ...]
    digests: Digests = Digests()
    key_digests: bytes = b""  # a list of KeyDigests in MessagePack, which is seldom read


class FileInfo(Struct, frozen=True):
    name: str
    size: int
    digests: bytes  # big-endian XXH3-64 of each block


class StoredFile(Struct, frozen=True):
    info: FileInfo
    nonfinite: tuple[str, ...] = ()  # the first few tensors with a NaN or infinity not allowed


def base_rank(rank: int, saved: Sequence[int]) -> int:
    """Returns whose files a rank restores from, given the sorted ranks that have some."""
    return rank if rank in saved else saved[rank % len(saved)]
