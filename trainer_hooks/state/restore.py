"""Brings a script's state back from a snapshot taken at any world size."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ftd.protocol.snapshots import rank_key
from trainer_hooks.state.dicts import DictEntry
from trainer_hooks.state.entry import Entry, Load, Targets
from trainer_hooks.state.inheritance import Inheritance
from trainer_hooks.state.interface import Notify, Opening, Place, Source, StateError
from trainer_hooks.state.inventory import Inventory, Stager
from trainer_hooks.state.optimizers import OptimizerEntry, parameters_of
from trainer_hooks.state.origin import Origin
from trainer_hooks.state.reader import Reader, StoredFile
from trainer_hooks.state.resume import GROUPS, Resume, check_fresh
from trainer_hooks.state.saved import Saved
from trainer_hooks.state.values import tensor_ref


class Restore:
    def __init__(self, inventory: Inventory, place: Place, source: Source, origin: Origin) -> None:
        self._inventory, self._place, self._origin = inventory, place, origin
        self._stager = Stager(inventory)
        self._reader = Reader()
        self._saved = Saved(source, reads_all_shared=not self._stager.dtensors)
        self._heir = Inheritance(self._saved, place)
        if self._heir.has_own and not (self._heir.is_resized or source.layout.sharded):
            self._saved.rank_file(place.rank, whole=True)
        self._then = self._saved.structure(self._heir.ancestor)
        self._resume = Resume(inventory, origin, self._then.origin)

    def run(self, notify: Notify) -> None:
        origin, then, step = self._origin, self._then, self._saved.step
        if self._place.rank == 0:
            of_any_rank = [difference.section.entry for difference in self._heir.differences]
            saved = [*then.kinds, *then.origin.fresh, *of_any_rank]
            check_fresh(origin.fresh, self._inventory, saved)
        self._heir.refuse_stages(self._resume.fresh)
        self._require_same_entries()
        self._require_fitting_optimizers()
        loads = list(self._stage())
        self._reader.fill(self._files_by_preference())
        for entry, load in loads:
            with _offering_fresh(entry):
                load()
        self._heir.restore_random(origin)  # last, as loading may draw random numbers
        origin.differing = then.origin.differing
        for text in self._heir.notices([e for e, _ in loads], self._resume.fresh, origin.drawn):
            notify("inexact", text)
        if changes := self._resume.conclude(self._place.rank):
            notify("changed", f"resuming at step {step}: {changes}")
        self._inventory.position = then.position
        self._inventory.opening = self._opening({entry.name for entry, _ in loads})

    def _opening(self, restored: set[str]) -> Opening:
        """As far as the ancestor's holds for this rank."""
        heir, (changed, variables) = self._heir, self._then.opening
        restored -= {key.removesuffix(GROUPS) for key in self._resume.fresh}

        def holds(entry: str, key: str) -> bool:
            if entry:
                return entry in restored
            return heir.has_own or self._origin.alike.get(key, False)

        is_same = heir.has_own and not heir.is_resized
        return Opening(tuple(c for c in changed if holds(*c[:2])), variables * is_same)

    def _require_same_entries(self) -> None:
        fresh, own = self._resume.fresh, {entry.name for entry in self._inventory.entries}
        for name in sorted(self._then.kinds.keys() - own - fresh) if self._heir.has_own else ():
            raise StateError(
                f"{name} is in the checkpoint but not in the script; --fresh {name} drops it"
            )
        for entry in filter(self._is_restored, self._inventory.entries):
            kind = self._saved_kind(entry)
            with _offering_fresh(entry):
                if kind is None:
                    raise StateError(f"{entry.name} is in the script but not in the checkpoint")
                if self._as_saved(entry).kind != kind:
                    raise StateError(
                        f"{entry.name} is of kind {entry.kind} in the script but {kind} in the "
                        "checkpoint"
                    )

    def _require_fitting_optimizers(self) -> None:
        """One that is restored would fail in its first step, if its module is new in shape."""
        saved, inventory = self._then.entries, self._inventory
        for optimizer in filter(self._is_restored, inventory.optimizers):
            for parameter in parameters_of(optimizer.obj):
                owner = self._stager.owners.get(id(parameter))
                name = owner.entry.name if owner else ""
                if owner and name in self._resume.fresh and self._then.kinds.get(name) == "module":
                    ref = tensor_ref(saved[name]["items"].get(owner.key))
                    if ref and ref.shape != list(parameter.shape):
                        raise StateError(
                            f"{optimizer.name} has state for {ref.key} in its old shape, "
                            f"{ref.shape}; give --fresh {optimizer.name} too"
                        )

    def _saved_kind(self, entry: Entry) -> str | None:
        return self._saved.structure(self._heir.source(entry.name)).kinds.get(entry.name)

    def _as_saved(self, entry: Entry) -> Entry:
        """Version 1 took an optimizer's wrapper for any other object."""
        wrapper = entry.wrapper if isinstance(entry, OptimizerEntry) else None
        return wrapper if wrapper and self._saved_kind(entry) == wrapper.kind else entry

    def _stage(self) -> Iterator[tuple[Entry, Load]]:
        for entry in filter(self._is_restored, self._inventory.in_load_order):
            if isinstance(entry, DictEntry):
                entry.added = self._resume.added_keys(entry.name)
            source = self._heir.source(entry.name)
            node = self._saved.structure(source).entries[entry.name]
            with _offering_fresh(entry):
                load = self._stager.stage(self._as_saved(entry), node, self._targets(entry, source))
            yield entry, load

    def _is_restored(self, entry: Entry) -> bool:
        return entry.name not in self._resume.fresh and (self._heir.has_own or not entry.per_rank)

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
            self._stager.dtensors,
            self._resume.has_same_form(entry.name),
            keeps_options=f"{entry.name}{GROUPS}" in self._resume.fresh,
        )

    def _files_by_preference(self) -> Iterator[StoredFile]:
        saved, ancestor = self._saved, self._heir.ancestor
        if ancestor is not None:
            yield saved.rank_file(ancestor)
        yield from map(saved.shared_file, range(saved.layout.shared_parts))
        if saved.layout.sharded:
            # Shards go in rank order, so those of this rank are likely near the same fraction.
            middle = (self._place.rank + 0.5) * saved.layout.world_size / self._place.world_size
            others = set(saved.ranks) - {ancestor}
            yield from map(saved.rank_file, sorted(others, key=lambda r: abs(r + 0.5 - middle)))


@contextmanager
def _offering_fresh(entry: Entry) -> Iterator[None]:
    try:
        yield
    except StateError as error:
        hint = f"--fresh {entry.name} goes on with what the script built"
        raise StateError(f"{error}; {hint}") from error.__cause__
