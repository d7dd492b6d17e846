"""Digests of what each rank holds, and what comparing them has shown."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

# synced    tensors that DDP or a device mesh keeps in step
# weights   other parameters, their optimizer state, and large tensors
# values    small values of modules, optimizers, schedulers and the like
# scripted  small values of an object or a dict that the script defines
# buffers   buffers that DDP overwrites with rank 0's
# random    one random number generator
# position  where in its loops the script is
SectionKind = Literal["synced", "weights", "values", "scripted", "buffers", "random", "position"]
IN_USE = "in use"  # the group of the ranks that have drawn from a generator


class Section(Struct, frozen=True, order=True, array_like=True):
    """What one digest covers: one kind of an entry's contents."""

    entry: str
    kind: SectionKind
    group: str = ""  # set if only some ranks are meant to be equal, as a shard's replicas are

    @property
    def whole(self) -> "Section":
        return Section(self.entry, self.kind)


class Digest(Struct, frozen=True, array_like=True):
    section: Section
    value: int
    ranks: tuple[int, ...]


class Digests(Struct, frozen=True):
    assumed: tuple[Digest, ...] = ()  # the snapshot is of no use unless these agree
    kept: tuple[Digest, ...] = ()  # each rank has saved its own
    edited: bool = False  # the script has changed its weights since its last step


def merge_digests(parts: Iterable[Digests]) -> Digests:
    def merge(digests: Iterable[Digest]) -> tuple[Digest, ...]:
        ranks: dict[tuple[Section, int], set[int]] = {}
        for digest in digests:
            ranks.setdefault((digest.section, digest.value), set()).update(digest.ranks)
        return tuple(Digest(*key, tuple(sorted(found))) for key, found in ranks.items())

    parts = list(parts)
    return Digests(
        merge(digest for part in parts for digest in part.assumed),
        merge(digest for part in parts for digest in part.kept),
        any(part.edited for part in parts),
    )


class KeyDigests(Struct, frozen=True):
    """One rank's section, key by key. Too long to report unasked."""

    section: Section
    rank: int
    keys: dict[str, int]


class Difference(Struct, frozen=True):
    section: Section
    ranks: tuple[int, ...]  # two that differ, or one that has what some other rank lacks


class StandIn(Struct, frozen=True):
    """Whose copy of an entry a lost rank takes. A lost `twin` only labels ranks that were equal."""

    entry: str
    lost: int
    twin: int


class Comparison(Struct, frozen=True):
    """Of one snapshot. What it does not list was equal on all ranks."""

    differences: tuple[Difference, ...] = ()
    stand_ins: tuple[StandIn, ...] = ()

    def staged_entries(self) -> set[str]:
        """Those whose weights differ by rank, as a pipeline's do, so that no one copy is whole."""
        differing = (d.section for d in self.differences if len(d.ranks) > 1)
        return {section.entry for section in differing if section.kind == "weights"}


class KnownDifferences(Struct, frozen=True):
    """What a job has learnt from its snapshots so far."""

    differing: tuple[Section, ...] = ()  # at any time; each rank is to save its own
    compared: bool = False  # a snapshot of this generation, with every rank

    @property
    def own_weights(self) -> str:
        """Why no recovery can be in place, if the ranks differ in weights."""
        entry = next((s.entry for s in self.differing if s.kind == "weights"), "")
        return entry and f"each rank has its own {entry}, as a pipeline's stages do"
