"""Brings a script's state back from a snapshot taken at any world size."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ftd.protocol.snapshots import rank_key
from trainer_hooks.state.encoding.values import tensor_ref
from trainer_hooks.state.entries.dicts import DictEntry
from trainer_hooks.state.entries.entry import Entry, Load, Targets
from trainer_hooks.state.entries.inventory import Inventory, LoadPreparer
from trainer_hooks.state.entries.optimizers import OptimizerEntry, parameters_of
from trainer_hooks.state.entries.origin import Origin
from trainer_hooks.state.interface import EpochPreamble, Notify, Place, SnapshotSource, StateError
from trainer_hooks.state.restore.former_keys import with_current_keys
from trainer_hooks.state.restore.rank_mapping import RankMapping
from trainer_hooks.state.restore.reader import Reader, SnapshotFile
from trainer_hooks.state.restore.saved import SavedSnapshot
from trainer_hooks.state.restore.script_changes import GROUPS, ScriptChanges, check_fresh


class StateRestorer:
    """Restores one rank, once."""

    def __init__(
        self, inventory: Inventory, place: Place, source: SnapshotSource, origin: Origin
    ) -> None:
        self._inventory, self._place, self._origin = inventory, place, origin
        self._preparer = LoadPreparer(inventory)
        self._reader = Reader()
        self._saved = SavedSnapshot(source, reads_all_shared=not self._preparer.dtensors)
        self._mapping = RankMapping(self._saved, place)
        if self._mapping.has_own and not (self._mapping.is_resized or source.layout.sharded):
            self._saved.rank_file(place.rank, whole=True)
        self._then = self._saved.structure(self._mapping.base_rank)
        self._changes = ScriptChanges(inventory, origin, self._then.origin)

    def left_as_built(self) -> list[Entry]:
        """Returns the entries that keep something of what the script built."""
        return [
            entry
            for entry in self._inventory.entries
            if not self._is_restored(entry)
            or (isinstance(entry, DictEntry) and self._changes.added_keys(entry.name))
        ]

    def run(self, notify: Notify) -> None:
        """Checks that the snapshot fits the script, loads it, and tells of what has changed."""
        origin, then, step = self._origin, self._then, self._saved.step
        if self._place.rank == 0:
            of_any_rank = [difference.section.entry for difference in self._mapping.differences]
            saved = [*then.kinds, *then.origin.fresh, *of_any_rank]
            check_fresh(origin.fresh, self._inventory, saved)
        self._mapping.check_resize(self._changes.fresh)
        self._require_same_entries()
        self._require_fitting_optimizers()
        loads = list(self._prepare_loads())
        self._resume_schedules(notify)
        self._reader.fill(self._files_by_preference())
        for entry, load in loads:
            with _offering_fresh(entry):
                load()
        self._mapping.restore_random(origin)  # last, as loading may draw random numbers
        origin.differing = then.origin.differing
        for text in self._mapping.notices([e for e, _ in loads], self._changes.fresh, origin.drawn):
            notify("inexact", text)
        if changes := self._changes.conclude(self._place.rank):
            notify("changed", f"resuming at step {step}: {changes}")
        self._inventory.position = then.position
        self._inventory.preamble = self._preamble({entry.name for entry, _ in loads})

    def _preamble(self, restored: set[str]) -> EpochPreamble:
        """Returns the part of the base rank's epoch preamble that holds for this rank."""
        mapping, (changed, variables) = self._mapping, self._then.preamble
        restored -= {key.removesuffix(GROUPS) for key in self._changes.fresh}

        def holds(entry: str, key: str) -> bool:
            if entry:
                return entry in restored
            return mapping.has_own or self._origin.alike.get(key, False)

        is_same = mapping.has_own and not mapping.is_resized
        return EpochPreamble(tuple(c for c in changed if holds(*c[:2])), variables * is_same)

    def _require_same_entries(self) -> None:
        fresh, own = self._changes.fresh, {entry.name for entry in self._inventory.entries}
        for name in sorted(self._then.kinds.keys() - own - fresh) if self._mapping.has_own else ():
            raise StateError(
                f"{name} is in the checkpoint but not in the script; --fresh {name} drops it"
            )
        for entry in filter(self._is_restored, self._inventory.entries):
            kind = self._saved_kind(entry)
            with _offering_fresh(entry):
                if kind is None:
                    raise StateError(f"{entry.name} is in the script but not in the checkpoint")
                # Release 0.1.0 saved only the wrapper's kind.
                if kind not in (entry.real_kind, self._as_saved(entry).kind):
                    raise StateError(
                        f"{entry.name} is of kind {entry.real_kind} in the script but {kind} in "
                        "the checkpoint"
                    )

    def _require_fitting_optimizers(self) -> None:
        """Raises if an optimizer is restored for a `--fresh` module whose shapes have changed.

        It would fail in its first step.
        """
        saved, inventory = self._then.entries, self._inventory
        for optimizer in filter(self._is_restored, inventory.optimizers):
            for parameter in parameters_of(optimizer.obj):
                owner = self._preparer.owners.get(id(parameter))
                name = owner.entry.name if owner else ""
                if owner and name in self._changes.fresh and self._then.kinds.get(name) == "module":
                    ref = tensor_ref(saved[name]["items"].get(owner.key))
                    if ref and ref.shape != list(parameter.shape):
                        raise StateError(
                            f"{optimizer.name} has state for {ref.key} in its old shape, "
                            f"{ref.shape}; give --fresh {optimizer.name} too"
                        )

    def _saved_kind(self, entry: Entry) -> str | None:
        structure = self._saved.structure(self._mapping.source(entry.name))
        return structure.real_kinds.get(entry.name) or structure.kinds.get(entry.name)

    def _as_saved(self, entry: Entry) -> Entry:
        """Returns the entry to load into, as older releases did not look into every wrapper."""
        former = entry.former if isinstance(entry, OptimizerEntry) else None
        is_former = former and self._saved_kind(entry) == former.kind != entry.real_kind
        return former if former and is_former else entry

    def _resume_schedules(self, notify: Notify) -> None:
        """Call it before loading, so that a schedule's function is as it was when it was built."""
        schedules = self._origin.schedules
        sizes = self._saved.layout.world_size, self._place.world_size
        for entry in filter(self._is_restored, self._inventory.schedulers):
            origin = self._saved.structure(self._mapping.source(entry.name)).origin
            now, then = schedules[entry.name], origin.schedules.get(entry.name)
            tell: Notify = notify if self._place.rank == 0 else lambda kind, text: None
            schedules[entry.name] = entry.resume(now, then, sizes, tell)

    def _prepare_loads(self) -> Iterator[tuple[Entry, Load]]:
        renamed = self._preparer.former_keys()
        for entry in filter(self._is_restored, self._inventory.in_load_order):
            if isinstance(entry, DictEntry):
                entry.added = self._changes.added_keys(entry.name)
            source = self._mapping.source(entry.name)
            node = with_current_keys(self._saved.structure(source).entries[entry.name], renamed)
            with _offering_fresh(entry):
                targets = self._targets(entry, source)
                load = self._preparer.prepare_load(self._as_saved(entry), node, targets)
            yield entry, load

    def _is_restored(self, entry: Entry) -> bool:
        is_saved = self._mapping.has_own or not entry.per_rank
        return is_saved and entry.name not in self._changes.fresh

    def _targets(self, entry: Entry, source: int | None) -> Targets:
        is_staged = entry.name in self._saved.comparison.staged_entries()

        def request(key: str, tensor: torch.Tensor) -> None:
            file = None if source is None else self._saved.rank_file(source)
            if source is not None and file and rank_key(source, key) in file.chunks:
                self._reader.request(rank_key(source, key), tensor, file)
            elif file and key in file.chunks and (is_staged or not self._saved.layout.sharded):
                self._reader.request(key, tensor, file)  # other ranks mean other tensors by it
            else:
                self._reader.request(key, tensor)

        return Targets(
            request,
            self._saved.layout.sharded,
            self._preparer.dtensors,
            self._changes.has_same_form(entry.name),
            keeps_options=f"{entry.name}{GROUPS}" in self._changes.fresh,
        )

    def _files_by_preference(self) -> Iterator[SnapshotFile]:
        """Yields the snapshot's files, the likeliest to hold this rank's tensors first."""
        saved, base_rank = self._saved, self._mapping.base_rank
        if base_rank is not None:
            yield saved.rank_file(base_rank)
        yield from map(saved.shared_file, range(saved.layout.shared_parts))
        if saved.layout.sharded:
            # Shards go in rank order, so those of this rank are likely near the same fraction.
            middle = (self._place.rank + 0.5) * saved.layout.world_size / self._place.world_size
            for rank in sorted(saved.ranks, key=lambda r: (r != base_rank, abs(r + 0.5 - middle))):
                for part in range(1 if rank == base_rank else 0, saved.layout.rank_parts):
                    yield saved.rank_file(rank, part)


@contextmanager
def _offering_fresh(entry: Entry) -> Iterator[None]:
    """Adds the advice to use `--fresh` to a StateError about `entry`."""
    try:
        yield
    except StateError as error:
        hint = f"--fresh {entry.name} goes on with what the script built"
        raise StateError(f"{error}; {hint}") from error.__cause__
