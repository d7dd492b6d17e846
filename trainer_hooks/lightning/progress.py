"""The entry of the state that holds what Lightning and the script's callbacks know of a fit."""

import copy
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainer_hooks.lightning.checkpoints import CheckpointHooks
from trainer_hooks.lightning.internals import FitLoop
from trainer_hooks.lightning.metrics import MonitoredMetrics
from trainer_hooks.lightning.stopping import StopVote

# Raise this with any change to the state's meaning.
STATE_FORMAT = 1


class Progress:
    """Lightning's counters, and the state of callbacks, the data module and the precision plugin.

    A dead rank is rescued only if it held nothing of its own, so all that Lightning puts here is
    the same on every rank. It is one entry, since a rescue of rank 0 needs each to have changed.
    """

    def __init__(self, loop: FitLoop, metrics: MonitoredMetrics, stop: StopVote) -> None:
        self.is_cut_short = False  # the last epoch was ended by a limit or a stop
        self.is_stopping = False  # `should_stop` has had its effect, so a later run goes on
        self.restored: Mapping[str, Any] | None = None
        self._loop, self._trainer, self._metrics = loop, loop.trainer, metrics
        self._stop = stop
        self._hooks = CheckpointHooks(loop.trainer)
        self._callbacks = {callback.state_key: callback for callback in loop.trainer.callbacks}
        self._timers = [key for key, each in self._callbacks.items() if isinstance(each, Timer)]
        self._times: dict[str, Any] = {}
        epoch_loop = loop.epoch_loop
        optimizer = epoch_loop.automatic_optimization.optim_progress.optimizer
        self._counters = {
            "epochs": loop.epoch_progress,
            "batches": epoch_loop.batch_progress,
            "schedulers": epoch_loop.scheduler_progress,
            "steps": optimizer.step,
            "zero_grads": optimizer.zero_grad,
            "manual_steps": epoch_loop.manual_optimization.optim_step_progress,
        }

    @property
    def is_same_on_all_ranks(self) -> bool:
        """Whether it holds nothing of the script's, which one rank alone might change."""
        trainer = self._trainer
        savers: list[tuple[Any, type]] = [(callback, Callback) for callback in trainer.callbacks]
        savers += [(trainer.datamodule, LightningDataModule)] * (trainer.datamodule is not None)
        return not self._hooks.has_owners and all(
            type(saver).__module__.startswith("lightning.")
            or not is_overridden("state_dict", saver, base)
            for saver, base in savers
        )

    def agree_on_time(self) -> None:
        """Takes rank 0's reading of each `Timer`. It broadcasts, so call it early in a step."""
        if self._timers:
            times = {key: self._callbacks[key].state_dict() for key in self._timers}
            self._times = self._trainer.strategy.broadcast(times)

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        states = {k: c.state_dict() for k, c in self._callbacks.items() if k not in self._timers}
        callbacks = {key: state for key, state in states.items() if state} | self._times
        return {
            "format": STATE_FORMAT,
            # Their own `state_dict` copies deeply, which takes ten times as long.
            "counters": {
                name: {"total": dict(vars(each.total)), "current": dict(vars(each.current))}
                for name, each in self._counters.items()
            },
            "logged_step": self._loop.logged_step,
            "is_cut_short": self.is_cut_short,
            "batches_per_step": trainer.accumulate_grad_batches,
            "should_stop": self._stop.is_wanted and not self.is_stopping,
            "metrics": self._metrics.state_dict(),
            "precision": {} if trainer.scaler else trainer.precision_plugin.state_dict(),
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule is not None else {},
            "checkpoint": self._hooks.save(callbacks),
            "callbacks": callbacks,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") != STATE_FORMAT:
            raise ValueError("it was not saved by this version of Lightning's ElasticTrainer")
        trainer = self._trainer
        for name, each in self._counters.items():
            each.load_state_dict(state["counters"][name] | {"is_last_batch": False})
        self._loop.logged_step, self.is_cut_short = state["logged_step"], state["is_cut_short"]
        trainer.should_stop = state["should_stop"]
        self._metrics.load_state_dict(state["metrics"])
        if state["precision"]:
            trainer.precision_plugin.load_state_dict(state["precision"])
        self.restored = self.restored or state
        self.load_scripted(state)

    def load_scripted(self, state: Mapping[str, Any]) -> None:
        """Loads the callbacks, the data module and the checkpoint hooks, each from a copy."""
        parts = copy.deepcopy([state[key] for key in ("checkpoint", "callbacks", "datamodule")])
        checkpoint, callbacks, datamodule = parts
        self._hooks.load(checkpoint, callbacks)
        if datamodule and self._trainer.datamodule is not None:
            self._trainer.datamodule.load_state_dict(datamodule)
        for key in callbacks.keys() & self._callbacks.keys():
            self._callbacks[key].load_state_dict(callbacks[key])
        self._times = {key: callbacks[key] for key in self._timers if key in callbacks}

    def unsaved_callbacks(self) -> list[Callback]:
        """Returns the script's callbacks that save nothing."""
        return [
            callback
            for callback in self._trainer.callbacks
            if not type(callback).__module__.startswith("lightning.")
            and not any(
                is_overridden(h, callback, Callback) for h in ("state_dict", "on_load_checkpoint")
            )
        ]

    def dropped_callbacks(self) -> list[str]:
        """Returns the keys of the restored callbacks that the script no longer has."""
        return sorted(set(self.restored["callbacks"] if self.restored else ()) - {*self._callbacks})
