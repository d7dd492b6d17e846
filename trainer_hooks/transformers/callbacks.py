"""The entry of the state that holds a trainer's callbacks, and their decision to stop."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from transformers.trainer_callback import ExportableState

from trainer_hooks.state.interface import Notify, listed

STATE_FORMAT = 1


class CallbackStates:
    """Saves callbacks that are `ExportableState` or have `state_dict()`, and warns of others."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._unsaved: list[tuple[Any, dict[str, str]]] = []

    @property
    def is_same_on_all_ranks(self) -> bool:
        return all(map(_is_built_in, (callback for _, callback in self._saved_callbacks())))

    @property
    def has_stopped_early(self) -> bool:
        """Reaching `max_steps` is not saved as a stop, since a later run may raise it."""
        state, control = self._trainer.state, self._trainer.control
        return bool(control.should_training_stop and state.global_step < state.max_steps)

    def state_dict(self) -> dict[str, Any]:
        states = {
            name: callback.state_dict()
            if hasattr(callback, "state_dict")
            else callback.state().get("attributes", {})
            for name, callback in self._saved_callbacks()
        }
        return {"format": STATE_FORMAT, "stopped": self.has_stopped_early, "states": states}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved.get("format") != STATE_FORMAT or "states" not in saved:
            raise ValueError("it was not saved by this version of the Transformers ElasticTrainer")
        self._trainer.control.should_training_stop = saved["stopped"]
        for name, callback in self._saved_callbacks():
            if name not in saved["states"]:
                continue
            if hasattr(callback, "state_dict"):
                callback.load_state_dict(saved["states"][name])
            else:
                for attribute, value in saved["states"][name].items():
                    setattr(callback, attribute, value)

    def _saved_callbacks(self) -> Iterator[tuple[str, Any]]:
        seen = Counter[str]()
        for callback in filter(_is_saved, self._trainer.callback_handler.callbacks):
            name = type(callback).__name__
            seen[name] += 1
            yield f"{name}.{seen[name]}", callback

    def watch_unsaved(self) -> None:
        """Notes the values in the script's other callbacks, for `warn_of_unsaved`."""
        self._unsaved = [
            (callback, _summary(callback))
            for callback in self._trainer.callback_handler.callbacks
            if not (_is_saved(callback) or _is_built_in(callback))
        ]

    def warn_of_unsaved(self, notify: Notify) -> None:
        for callback, before in list(self._unsaved):
            if changed := [k for k, v in _summary(callback).items() if before.get(k) != v]:
                self._unsaved = [pair for pair in self._unsaved if pair[0] is not callback]
                notify(
                    "inexact",
                    f"the callback {type(callback).__name__} changes its {listed(changed)}, which "
                    "a restart resets; if that matters, give it state_dict() and load_state_dict()",
                )


def _is_built_in(callback: Any) -> bool:
    return type(callback).__module__.startswith("transformers.")


def _is_saved(callback: Any) -> bool:
    has_methods = hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")
    return has_methods or isinstance(callback, ExportableState)


def _summary(callback: Any) -> dict[str, str]:
    """Returns the callback's numbers, and the lengths of its containers."""
    return {
        name: repr(value if isinstance(value, int | float) else len(value))
        for name, value in vars(callback).items()
        if isinstance(value, int | float | list | dict | set)
    }


def adapt_to_restarts(trainer: Any, notices: list[str]) -> None:
    """Removes the callback that would take ftd's signals, and keeps TensorBoard to one run."""
    for callback in list(trainer.callback_handler.callbacks):
        name = type(callback).__name__
        if name == "JITCheckpointCallback":
            trainer.remove_callback(callback)
            notices.append("enable_jit_checkpoint is off, as ftd saves on a preemption notice")
        elif name == "TensorBoardCallback" and callback.logging_dir is None:
            job = os.environ["TORCHELASTIC_RUN_ID"]
            callback.logging_dir = os.path.join(trainer.args.output_dir, "runs", job)
