"""The entry of the state that holds a trainer's callbacks, and their decision to stop."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from transformers.trainer_callback import ExportableState

from trainer_hooks.run import Run

STATE_FORMAT = 1

_WISHES = (
    "should_training_stop",
    "should_epoch_stop",
    "should_log",
    "should_evaluate",
    "should_save",
)


class CallbackStates:
    """Saves callbacks that are `ExportableState` or have `state_dict()`, and warns of others."""

    def __init__(self, trainer: Any) -> None:
        """It is a collective, since a script may give a callback to one rank alone."""
        self._trainer = trainer
        own = [each for each in trainer.callback_handler.callbacks if not _is_built_in(each)]
        self._has_own, saves_own = self._on_any_rank([bool(own), any(map(_is_saved, own))])
        self.is_same_on_all_ranks = not saves_own

    def _on_any_rank(self, flags: list[bool]) -> list[bool]:
        if self._trainer.args.world_size == 1:
            return flags
        votes = torch.tensor(flags, dtype=torch.int32, device=self._trainer.args.device)
        dist.all_reduce(votes)
        return list(map(bool, votes.tolist()))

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

    def watch_unsaved(self, run: Run) -> None:
        """Has ftd warn of changes to the other callbacks, and to the trainer's other modules."""
        trainer = self._trainer
        for callback in trainer.callback_handler.callbacks:
            if not (_is_saved(callback) or _is_built_in(callback)):
                name, values = f"the callback {type(callback).__name__}", partial(vars, callback)
                run.warn_of_changes(name, values, "give it state_dict() and load_state_dict()")

        def modules() -> dict[str, Module]:
            return {
                name: value for name, value in vars(trainer).items() if isinstance(value, Module)
            }

        run.warn_of_changes("the trainer", modules, "return it from extra_state()")

    def agree(self) -> None:
        """Makes what a callback has asked for on any rank hold on all. It may be a collective."""
        if self._has_own:  # Transformers' own decide alike on all ranks
            control = self._trainer.control
            wishes = self._on_any_rank([bool(getattr(control, name)) for name in _WISHES])
            vars(control).update(zip(_WISHES, wishes, strict=True))


def _is_built_in(callback: Any) -> bool:
    return type(callback).__module__.startswith("transformers.")


def _is_saved(callback: Any) -> bool:
    has_methods = hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")
    return has_methods or isinstance(callback, ExportableState)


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
