"""A snapshot as its ranks saved it: their files and structures, and how they differ."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from ftd.protocol.consistency import Comparison
from ftd.protocol.snapshots import rank_file, rank_key, shared_file
from trainer_hooks.state.encoding.files import STRUCTURE_KEY
from trainer_hooks.state.encoding.values import Node, differing_nodes, named_nodes
from trainer_hooks.state.entries.inventory import FORMAT_VERSION
from trainer_hooks.state.entries.origin import Origin
from trainer_hooks.state.interface import EpochPreamble, LoopPosition, SnapshotSource, StateError
from trainer_hooks.state.restore.reader import SnapshotFile


class Structure(NamedTuple):
    """All that one rank saved besides the data of tensors."""

    kinds: dict[str, str]
    entries: dict[str, Node]
    random: dict[str, Node] | None
    position: LoopPosition
    preamble: EpochPreamble
    origin: Origin
    real_kinds: dict[str, str]  # of the entries that were wrapped


class SavedSnapshot:
    """Opens a snapshot's files and decodes its structures, each once and only when needed."""

    def __init__(self, source: SnapshotSource, *, reads_all_shared: bool) -> None:
        self.step, self.layout, self.ranks = source.step, source.layout, sorted(source.ranks)
        self.comparison = source.layout.comparison or Comparison()
        self._source, self._reads_all_shared = source, reads_all_shared
        self._files: dict[str, SnapshotFile] = {}
        self._structures: dict[int | None, Structure] = {}

    def shared_file(self, part: int) -> SnapshotFile:
        return self._open(shared_file(part), whole=self._reads_all_shared)

    def rank_file(self, rank: int, part: int = 0, *, whole: bool = False) -> SnapshotFile:
        return self._open(rank_file(rank, part), whole=whole)

    def _open(self, name: str, *, whole: bool) -> SnapshotFile:
        if name not in self._files:
            self._files[name] = SnapshotFile(self._source, name, whole=whole)
        return self._files[name]

    def structure(self, rank: int | None) -> Structure:
        """Returns a rank's structure. None stands for any rank, when no rank's file is left."""
        if rank not in self._structures:
            self._structures[rank] = self._read_structure(rank)
        return self._structures[rank]

    def _read_structure(self, rank: int | None) -> Structure:
        own: dict[str, Any] = {"version": 1, "entries": {}}
        if rank is not None:
            own = _checked(self.rank_file(rank).structure(rank_key(rank, STRUCTURE_KEY)))
        if own["version"] > 1:
            origin = msgspec.convert(own["origin"], Origin)
            preamble = msgspec.convert(own["opening"], EpochPreamble)
            position, random = LoopPosition(*own["position"]), own["random"]
            kinds, real = own["kinds"], own.get("real_kinds", {})
            return Structure(kinds, own["entries"], random, position, preamble, origin, real)
        # Version 1 has one structure for all that is not PerRank.
        common = _checked(self.shared_file(0).structure(STRUCTURE_KEY))
        if common["version"] > 1:
            raise StateError("the checkpoint has no rank's file")
        if random := own.get("random"):
            random["torch"] = random.pop("cpu")
        entries = common["entries"] | own["entries"]
        kinds = {
            n: k.removeprefix("PerRank(").removesuffix(")") for n, k in common["kinds"].items()
        }
        return Structure(kinds, entries, random, LoopPosition(), EpochPreamble(), Origin(), {})

    def differing_keys(self, entry: str, ranks: tuple[int, ...]) -> Iterator[str]:
        """Yields the keys of an entry that two ranks saved differently, reading as it goes."""
        if len(ranks) < 2:
            return
        first, second = (self._own_keys(entry, rank) for rank in ranks)
        files = [self.rank_file(rank) for rank in ranks]
        for key in sorted(first.keys() | second.keys()):
            both = key in first and key in second
            if not both or files[0].data(first[key]) != files[1].data(second[key]):
                yield key
        nodes = [dict(named_nodes(entry, self.structure(r).entries.get(entry))) for r in ranks]
        yield from differing_nodes(*nodes)

    def _own_keys(self, entry: str, rank: int) -> dict[str, str]:
        stored = {key.removeprefix(rank_key(rank, "")): key for key in self.rank_file(rank).chunks}
        return {key: name for key, name in stored.items() if key.startswith(f"{entry}.")}


def _checked(structure: Any) -> dict[str, Any]:
    version = structure.get("version") if isinstance(structure, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        raise StateError(
            f"the checkpoint has format version {version}; this ftd reads up to {FORMAT_VERSION}"
        )
    return dict(structure)
