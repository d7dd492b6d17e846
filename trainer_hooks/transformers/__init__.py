"""`transformers.Trainer` under ftd.

trainer    `ElasticTrainer`: its arguments, and what it refuses
training   one call of `train()`: the set-up, the restore, and the loop of steps and epochs
step       one optimizer step, from weighted micro-batches
data       the `DataLoader` of the trainer, as a data source
progress   the entry that saves `TrainerState`
callbacks  the entry that saves the callbacks
ranks      what the trainer and Accelerate keep of the ranks, through a recovery in place
internals  every private name of Transformers that is used
"""

from typing import TYPE_CHECKING

from trainer_hooks import run as _run
from trainer_hooks.transformers import trainer as _trainer

__all__ = ["ElasticTrainer"]

if TYPE_CHECKING:
    from trainer_hooks.transformers.trainer import ElasticTrainer
else:

    def __getattr__(name: str) -> object:
        if name != "ElasticTrainer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Before `TrainingArguments` makes the process group, and not as the fork server preloads.
        _run.prepare_process()
        return _trainer.ElasticTrainer

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
