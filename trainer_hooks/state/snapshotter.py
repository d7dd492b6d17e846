"""The one object that the step loop talks to about state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from ftd.protocol.consistency import Section
from trainer_hooks.internals import is_dtensor
from trainer_hooks.state.between_steps.as_built import AsBuilt
from trainer_hooks.state.encoding.rng import RandomState, generator_digests
from trainer_hooks.state.entries.inventory import Encoded, Inventory, StateView
from trainer_hooks.state.entries.optimizers import parameters_of
from trainer_hooks.state.entries.origin import Origin, own_code, script_arguments, settings
from trainer_hooks.state.entries.unsaved import UnsavedOptimizers
from trainer_hooks.state.interface import Notify, Place, SnapshotSource
from trainer_hooks.state.prepared import check_prepared
from trainer_hooks.state.rescue.rescuer import Rescued, Rescuer
from trainer_hooks.state.rescue.undoer import Undoer, drop_gradients
from trainer_hooks.state.restore.restorer import StateRestorer
from trainer_hooks.state.restore.script_changes import check_fresh
from trainer_hooks.state.snapshot.capture import Capture, Completion, collector_paused
from trainer_hooks.state.snapshot.copier import Copier, CudaCopier
from trainer_hooks.state.snapshot.digests import small_digest
from trainer_hooks.state.snapshot.plan import Plan, Planner
from trainer_hooks.state.snapshot.unchanged import UnchangedTensors
from trainer_hooks.state.updates import UpdateWatch


class Snapshotter:
    """Takes, rescues and restores the snapshots of one rank's state.

    All methods but `freeze` belong to the training thread.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        place: Place,
        *,
        rescue: bool | None = None,
        allow_nonfinite: Sequence[str] = (),
        notify: Notify = lambda kind, text: None,
        no_rescue: str = "",
        in_place: bool = False,
    ) -> None:
        """`in_place` makes it keep what `undo`, and a `restore` after training, need."""
        self._in_place = in_place
        self.inventory, self._place, self._notify = Inventory(state), place, notify
        patterns = [allow_nonfinite] if isinstance(allow_nonfinite, str) else allow_nonfinite
        self.modules: list[nn.Module] = [entry.obj for entry in self.inventory.modules]
        self._planner = Planner(place, tuple(patterns), notify)
        self._unsaved = UnsavedOptimizers(self.inventory, notify)
        tensors = self._tensors()
        self.device: int | None = next((t.get_device() for t in tensors if t.is_cuda), None)
        no_rescue = no_rescue or _why_no_rescue(tensors, rescue, self.device)
        self._is_sharded = any(map(is_dtensor, tensors))
        no_undo = _on_other_device(tensors) if in_place else "the job does not recover in place"
        self._undoer = Undoer(self.inventory, no_undo)
        self._rescuer = Rescuer(
            self.inventory, self._plan, self.device, no_rescue, self._undoer, self._is_sharded
        )
        self._boundary = 0, False  # the arguments of the last
        self._under_way = WeakSet[Completion]()
        self.copier = Copier() if self.device is None else CudaCopier(self.device, notify)
        self._unchanged = UnchangedTensors()
        self._code: dict[str, str] | None = None  # from `survey_early`
        self.begin()
        self.updates = UpdateWatch(
            self.inventory,
            notify,
            on_cuda=self.device is not None,
            before_update=self._before_update,
            before_capture=self.copier.fence,
            can_rescue=lambda: self.can_rescue,
        )
        self.updates.on_step += [self._unsaved.stepped, self._planner.replicas.stepped]

    @property
    def can_rescue(self) -> bool:
        return not self.no_rescue

    @property
    def no_rescue(self) -> str:
        """The reason, if rescue is off."""
        return self._rescuer.no_rescue

    @property
    def no_undo(self) -> str:
        """The reason, if `undo` can never work. A step may bring one to light."""
        return self._undoer.no_undo

    @property
    def why_not_undone(self) -> str:
        """The reason, if the last `undo` returned False."""
        return self._undoer.why_not

    def begin(self, launch: str = "", fresh: Sequence[str] = (), started_at: float = 0) -> None:
        """Notes the state as the script has built it."""
        seeded = generator_digests(RandomState.current().encode())
        built = {entry.name: settings(entry) for entry in self.inventory.entries}
        self._is_surveyed = False
        self._planner.note_frozen(self.inventory)
        self._origin = Origin(
            launch,
            started_at,
            script_arguments(),
            built=built,
            fresh=list(fresh),
            seeded=seeded,
            started=seeded,
            schedules={entry.name: entry.as_built() for entry in self.inventory.schedulers},
        )
        self._as_built = AsBuilt(self.inventory, self._origin) if self._in_place else None
        self._is_as_built = True

    def start_afresh(self) -> None:
        """Called in place of `restore` if there is no snapshot. Checks the `--fresh` keys."""
        if self._place.rank == 0:
            check_fresh(self._origin.fresh, self.inventory)

    @collector_paused()
    def restore(self, source: SnapshotSource) -> None:
        """Loads a snapshot into the state. After an error the state may be partly loaded.

        With `in_place` the process may have trained, and gets what a new one would. A StateError
        then says nothing of the snapshot, which a new process may well be able to load.
        """
        self._rescuer.forget()
        self._undoer.forget()
        for completion in list(self._under_way):
            completion.settle()
        self.copier.fence()
        self._unchanged.forget()
        before = self._device_addresses()
        if self._as_built is None or self._is_as_built:
            self._is_as_built = False
            StateRestorer(self.inventory, self._place, source, self._origin).run(self._notify)
        else:
            self._restore_again(source, self._as_built)
        after = self._device_addresses()
        self.updates.restored([name for name in before if not before[name] <= after[name]])
        self._planner.note_frozen(self.inventory)
        self._origin.started = generator_digests(RandomState.current().encode())
        self.keep_per_rank(self._origin.differing)

    def _restore_again(self, source: SnapshotSource, as_built: AsBuilt) -> None:
        def notify(kind: Any, text: str) -> None:
            if kind != "changed":  # the script is the one that has been running
                self._notify(kind, text)

        self.drop_gradients()
        self._origin = as_built.origin(self._origin.code)
        as_built.reset_structure()
        restorer = StateRestorer(self.inventory, self._place, source, self._origin)
        as_built.reset_values(restorer.left_as_built())
        restorer.run(notify)
        self._planner.differing = frozenset()  # or its layout would not be that of a joiner

    @collector_paused()
    def undo(self) -> bool:
        """Takes the state back to the last boundary, from a step whose optimizer has not begun.

        False if it cannot: see `why_not_undone`. The state may then only be restored over.
        """
        self.drop_gradients()
        if not self._undoer.undo():
            return False
        self._rescuer.boundary(*self._boundary)
        return True

    def drop_gradients(self) -> None:
        """Drops them, and what a GradScaler knows of them."""
        drop_gradients(self.inventory, keeps_memory=self.updates.has_graphs)

    def small_digest(self) -> int:
        """Returns a digest of the small values that should be equal on all ranks."""
        return small_digest(self.inventory)

    def move(self, place: Place) -> None:
        """Takes up a place in a new generation, which may be the same one. Every rank calls it."""
        self._place = place
        self._planner.move(place)
        for entry in self.inventory.modules if self._is_sharded else ():
            entry.view()  # FSDP2 reshards, as it has on a rank that restores
        self._planner.note_frozen(self.inventory)  # as that rank finds them
        self._rescuer.thaw()

    def _device_addresses(self) -> dict[str, set[int]]:
        optimizers = () if self.device is None else self.inventory.optimizers
        return {entry.name: entry.device_addresses() for entry in optimizers}

    def keep_per_rank(self, sections: Iterable[Section]) -> None:
        """Makes each rank save its own copy of these sections from now on."""
        large = {section for section in sections if section.kind in ("synced", "weights")}
        self._planner.differing |= large

    def boundary(self, step: int, rescuable: bool = True) -> None:
        """Marks the boundary after `step` steps. Call it before any snapshot or step there."""
        self.copier.fence()
        if rescuable and not self._is_surveyed:
            self._survey()
        self._boundary, self._is_as_built = (step, rescuable), False
        self._rescuer.boundary(step, rescuable)
        self.updates.boundary()
        self.copier.may_overlap = self.updates.were_hooked
        if self._unsaved.unchecked:
            self._unsaved.check()

    def survey_early(self, started_at: float) -> None:
        """Does the slow part of the survey now, for a process that has time before its restore."""
        self._planner.replicas.find(may_grow=self._in_place)
        self._code = own_code(started_at)

    def _survey(self) -> None:
        """Finds the DDP wrappers and hashes the script's code, which is slow and done once.

        Not on entry, which a recovery waits for, nor if possible in a snapshot, whose cost sets the
        cadence.
        """
        self._is_surveyed = True
        if self._code is None:
            self.survey_early(self._origin.started_at)
        for optimizer in self.inventory.optimizers:
            optimizer.check_rates(self._notify)
        check_prepared(self.inventory, self._notify)
        self._origin.code, self._code = self._code or {}, None

    def await_device(self) -> None:
        """Waits until the device has reached this boundary, which a dead peer may prevent."""
        if self.device is not None:
            torch.cuda.current_stream(self.device).synchronize()

    @collector_paused()
    def prepare(self) -> Capture:
        """Encodes and plans a snapshot of the state as it is now. No tensor is copied yet."""
        if not self._is_surveyed:
            self._survey()
        self.copier.fence()
        with self.copier.charged():
            plan, encoded = self._plan(self.inventory.now())
        begun = self.updates.begun
        return Capture(
            plan,
            encoded,
            self.copier,
            self._unchanged,
            lambda: self.updates.begun != begun,
            self._under_way,
        )

    def _plan(self, view: StateView) -> tuple[Plan, Encoded]:
        self._origin.differing = sorted(self._planner.differing)
        encoded = self.inventory.encode(view, self._origin)
        return self._planner.plan(encoded), encoded

    def freeze(
        self, timeout: float, is_stuck: Callable[[float], bool] = lambda waited_s: False
    ) -> Rescued | None:
        """Stops training for good, and returns the newest boundary that can still be saved.

        Waits up to `timeout` for an optimizer step under way to reach its boundary, unless
        `is_stuck`, given the seconds waited, says that it will not.
        """
        return self._rescuer.freeze(timeout, is_stuck)

    def close(self) -> None:
        self.updates.close()
        self._unchanged.close()
        self._rescuer.forget()  # Without the hooks no rescue point can be trusted.
        self._undoer.forget()
        self.copier.fence()

    def _tensors(self) -> list[torch.Tensor]:
        inventory = self.inventory
        tensors = [
            *(t for module in self.modules for t in chain(module.parameters(), module.buffers())),
            *(p for entry in inventory.optimizers for p in parameters_of(entry.obj)),
        ]
        # Asking an object for its state may change it, so that waits unless it hides the device.
        if torch.cuda.is_initialized() and not any(tensor.is_cuda for tensor in tensors):
            tensors += (f.tensor for e in inventory.objects for f in e.current_leaves().values())
        return tensors

    def _before_update(self) -> None:
        self.copier.fence()
        self._rescuer.optimizer_begins()
        self._undoer.optimizer_begins()


def _why_no_rescue(tensors: list[torch.Tensor], requested: bool | None, device: int | None) -> str:
    if any(map(is_dtensor, tensors)):
        return "the state is sharded"
    if reason := _on_other_device(tensors):
        return reason
    if requested is None:
        return "" if device is None else "on CUDA it takes rescue=True"
    return "" if requested else "the script passes rescue=False"


def _on_other_device(tensors: list[torch.Tensor]) -> str:
    other = next((t.device.type for t in tensors if not (t.is_cpu or t.is_cuda)), None)
    return f"the state is on the {other} device" if other else ""
