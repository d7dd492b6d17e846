"""Where Lightning's checkpoints meet ftd's: the hooks that add to them, and their files."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import lightning
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainer_hooks.lightning.internals import mark_saved
from trainer_hooks.lightning.notes import Notes

_HOOKS = ("on_save_checkpoint", "on_load_checkpoint")


class _Checkpoint(dict[str, Any]):
    """What the hooks expect. The parts that are slow to make and seldom read come on demand."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, module = trainer, trainer.lightning_module
        self.stock: dict[str, Any] = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": lightning.__version__,
            "state_dict": module.state_dict(),
            "hyper_parameters": dict(module.hparams),
        }
        super().__init__(self.stock)

    def __missing__(self, key: str) -> Any:
        trainer, configs = self._trainer, self._trainer.lr_scheduler_configs
        makers: dict[str, Callable[[], Any]] = {
            "optimizer_states": lambda: [each.state_dict() for each in trainer.optimizers],
            "lr_schedulers": lambda: [c.scheduler.state_dict() for c in configs],
            "loops": lambda: {"fit_loop": trainer.fit_loop.state_dict()},
        }
        self[key] = self.stock[key] = value = makers[key]()
        return value


class CheckpointHooks:
    """Saves what `on_save_checkpoint` adds, for the objects that also have `on_load_checkpoint`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, module = trainer, trainer.lightning_module
        # Each with the arguments that come before the checkpoint, in Lightning's order of saving.
        self._owners: list[tuple[Any, tuple[Any, ...]]] = [
            (callback, (trainer, module))
            for callback in trainer.callbacks
            if all(is_overridden(hook, callback, Callback) for hook in _HOOKS)
        ]
        if all(is_overridden(hook, module, LightningModule) for hook in _HOOKS):
            self._owners.append((module, ()))

    @property
    def has_owners(self) -> bool:
        return bool(self._owners)

    def save(self, callbacks: dict[str, Any]) -> dict[str, Any]:
        """Returns what the hooks add or replace. They may also change `callbacks` in place."""
        if not self._owners:
            return {}
        checkpoint = _Checkpoint(self._trainer)
        checkpoint["callbacks"] = checkpoint.stock["callbacks"] = callbacks
        stock, weights = checkpoint.stock, dict(checkpoint["state_dict"])
        for owner, arguments in self._owners:
            owner.on_save_checkpoint(*arguments, checkpoint)
        saved = checkpoint.pop("state_dict", {})
        added = {k: v for k, v in checkpoint.items() if k not in stock or stock[k] is not v}
        # An average of the weights takes their place, and puts them under another key.
        aliases = [key for key, value in added.items() if value is stock["state_dict"]]
        return {
            "added": {key: value for key, value in added.items() if key not in aliases},
            "aliases": aliases,
            "weights": {
                key: value for key, value in saved.items() if weights.get(key) is not value
            },
        }

    def load(self, saved: Mapping[str, Any], callbacks: dict[str, Any]) -> None:
        """Call it once the module has its weights."""
        if not (self._owners and saved):
            return
        checkpoint = _Checkpoint(self._trainer)
        weights = checkpoint["state_dict"]
        checkpoint |= {"callbacks": callbacks, "state_dict": weights | saved["weights"]}
        checkpoint |= saved["added"] | dict.fromkeys(saved["aliases"], weights)
        for owner, arguments in sorted(self._owners, key=lambda pair: len(pair[1])):  # module first
            owner.on_load_checkpoint(*arguments, checkpoint)


class CheckpointFiles:
    """Lets `ModelCheckpoint` write over the files of lost steps, where it would add "-v1"."""

    def __init__(self, trainer: Any, job: str) -> None:
        self._trainer = trainer
        self._callbacks = [c for c in trainer.callbacks if isinstance(c, ModelCheckpoint)]
        folders = {os.fspath(c.dirpath).rstrip("/") for c in self._callbacks if c.dirpath}
        self._notes = {folder: Notes(os.path.dirname(folder), job) for folder in folders}
        self._lost: set[str] = set()

    def saving(self, path: str) -> None:
        """Notes the step at which a file is first written."""
        was_lost = path in self._lost
        self._lost.discard(path)
        for folder, notes in self._notes.items() if self._trainer.is_global_zero else ():
            if path.startswith(f"{folder}/") and (was_lost or path not in notes.read()):
                notes.add({path: self._trainer.global_step})

    def resume(self) -> None:
        if not self._callbacks:
            return
        trainer = self._trainer
        notes = self._notes.values() if trainer.is_global_zero else ()
        written = (item for each in notes for item in each.read().items())
        lost = {path for path, step in written if step > trainer.global_step}
        self._lost = trainer.strategy.broadcast(lost)
        for callback in self._callbacks:
            mark_saved(callback, trainer.global_step)
            if self._lost:
                callback.file_exists = partial(self._exists, callback.file_exists)  # type: ignore[method-assign]

    def _exists(self, stock: Callable[[str, Any], bool], filepath: str, trainer: Any) -> bool:
        return os.fspath(filepath) not in self._lost and stock(filepath, trainer)
