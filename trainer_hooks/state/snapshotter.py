"""The one object that the step loop talks to about state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from ftd.protocol.consistency import Section
from trainer_hooks.internals import is_dtensor
from trainer_hooks.state.encoding.rng import RandomState, generator_digests
from trainer_hooks.state.entries.inventory import Encoded, Inventory, StateView
from trainer_hooks.state.entries.optimizers import parameters_of
from trainer_hooks.state.entries.origin import Origin, own_code, script_arguments, settings
from trainer_hooks.state.entries.unsaved import UnsavedOptimizers
from trainer_hooks.state.interface import Notify, Place, SnapshotSource
from trainer_hooks.state.prepared import check_prepared
from trainer_hooks.state.rescue.rescuer import Rescued, Rescuer
from trainer_hooks.state.restore.restorer import StateRestorer
from trainer_hooks.state.restore.script_changes import check_fresh
from trainer_hooks.state.snapshot.capture import Capture, collector_paused
from trainer_hooks.state.snapshot.copier import Copier, CudaCopier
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
    ) -> None:
        self.inventory, self._place, self._notify = Inventory(state), place, notify
        patterns = [allow_nonfinite] if isinstance(allow_nonfinite, str) else allow_nonfinite
        self.modules: list[nn.Module] = [entry.obj for entry in self.inventory.modules]
        self._planner = Planner(place, tuple(patterns), notify)
        self._unsaved = UnsavedOptimizers(self.inventory, notify)
        tensors = self._tensors()
        self.device: int | None = next((t.get_device() for t in tensors if t.is_cuda), None)
        no_rescue = no_rescue or _why_no_rescue(tensors, rescue, self.device)
        self._rescuer = Rescuer(self.inventory, self._plan, self.device, no_rescue)
        self.copier = Copier() if self.device is None else CudaCopier(self.device, notify)
        self._unchanged = UnchangedTensors()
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

    def start_afresh(self) -> None:
        """Called in place of `restore` if there is no snapshot. Checks the `--fresh` keys."""
        if self._place.rank == 0:
            check_fresh(self._origin.fresh, self.inventory)

    @collector_paused()
    def restore(self, source: SnapshotSource) -> None:
        """Loads a snapshot into the state. After an error the state may be partly loaded."""
        self._rescuer.forget()
        self.copier.fence()
        before = self._device_addresses()
        StateRestorer(self.inventory, self._place, source, self._origin).run(self._notify)
        after = self._device_addresses()
        self.updates.moved = [name for name in before if not before[name] <= after[name]]
        self._planner.note_frozen(self.inventory)
        self._origin.started = generator_digests(RandomState.current().encode())
        self.keep_per_rank(self._origin.differing)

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
        self._rescuer.boundary(step, rescuable)
        self.updates.boundary()
        self.copier.may_overlap = self.updates.were_hooked
        if self._unsaved.unchecked:
            self._unsaved.check()

    def _survey(self) -> None:
        """Finds the DDP wrappers and hashes the script's code, which is slow and done once.

        Not on entry, which a recovery waits for, nor if possible in a snapshot, whose cost sets the
        cadence.
        """
        self._is_surveyed = True
        self._planner.replicas.find()
        for optimizer in self.inventory.optimizers:
            optimizer.check_rates(self._notify)
        check_prepared(self.inventory, self._notify)
        self._origin.code = own_code(self._origin.started_at)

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
            plan, encoded, self.copier, self._unchanged, lambda: self.updates.begun != begun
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


def _why_no_rescue(tensors: list[torch.Tensor], requested: bool | None, device: int | None) -> str:
    if any(map(is_dtensor, tensors)):
        return "the state is sharded"
    if other := next((t.device.type for t in tensors if not (t.is_cpu or t.is_cuda)), None):
        return f"the state is on the {other} device"
    if requested is None:
        return "" if device is None else "on CUDA it takes rescue=True"
    return "" if requested else "the script passes rescue=False"
