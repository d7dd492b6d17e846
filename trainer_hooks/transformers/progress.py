"""The entry of the state that holds where a trainer is, and its `TrainerState`."""

import json
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from trainer_hooks.transformers.internals import TrainerInternals

STATE_FORMAT = 1

# The others follow from the script's arguments.
_STATE_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
_FLAGS = ("should_log", "should_evaluate", "should_save", "should_epoch_stop")
_CHUNK_BYTES = 64 << 10


@dataclass
class Counters:
    """What the stock loop keeps in variables."""

    has_begun: bool = False
    epoch: int = 0
    is_in_epoch: bool = False  # its callbacks have been told of its start, and not of its end
    epoch_steps: int = 0
    unlogged_loss: float = 0.0
    grad_norm: float | None = None
    learning_rate: float | None = None
    runtime_s: float = 0.0


class TrainerProgress:
    """Its `state_dict()` is the same on all ranks, so that any survivor can be rescued."""

    is_same_on_all_ranks = True

    def __init__(self, trainer: Any) -> None:
        self.counters, self.is_restored = Counters(), False
        self._trainer, self._stock = trainer, TrainerInternals(trainer)
        # Rank 0's log history, in JSON lines. As bytes it costs a boundary nothing to keep.
        self._history = [b""]
        self._shared_logs = 0

    @property
    def has_new_logs(self) -> bool:
        return len(self._trainer.state.log_history) > self._shared_logs

    def share_logs(self) -> None:
        """Takes rank 0's new logs, whose timings differ from the others'. It is a collective."""
        logs = self._trainer.state.log_history
        new = ["".join(json.dumps(e, default=_plain) + "\n" for e in logs[self._shared_logs :])]
        if self._trainer.args.world_size > 1:
            dist.broadcast_object_list(new, src=0)
        self._shared_logs = len(logs)
        if len(self._history[-1]) > _CHUNK_BYTES:
            self._history.append(b"")
        self._history[-1] += new[0].encode()

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "format": STATE_FORMAT,
            "counters": dict(vars(self.counters)),
            "state": {name: getattr(trainer.state, name) for name in _STATE_FIELDS},
            "control": {name: bool(getattr(trainer.control, name)) for name in _FLAGS},
            "totals": self._stock.totals,
            "log_history": list(self._history),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved.get("format") != STATE_FORMAT or "log_history" not in saved:
            raise ValueError("it was not saved by this version of the Transformers ElasticTrainer")
        trainer, self.is_restored = self._trainer, True
        vars(self.counters).update(saved["counters"])
        vars(trainer.state).update(saved["state"])
        vars(trainer.control).update(saved["control"])
        self._stock.totals = saved["totals"]
        self._history = list(saved["log_history"])
        trainer.state.log_history = list(map(json.loads, b"".join(self._history).splitlines()))
        self._shared_logs = len(trainer.state.log_history)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
