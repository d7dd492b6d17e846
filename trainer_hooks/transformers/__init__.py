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

from trainer_hooks.run import prepare_process
from trainer_hooks.transformers.trainer import ElasticTrainer

__all__ = ["ElasticTrainer"]

prepare_process()  # now, as `TrainingArguments` makes the process group
