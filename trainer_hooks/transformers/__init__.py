"""`transformers.Trainer` under ftd.

trainer    `ElasticTrainer`: its arguments, and what it refuses
training   one call of `train()`: the set-up, the restore, and the loop of steps and epochs
step       one optimizer step, from weighted micro-batches
data       the `DataLoader` of the trainer, as a data source
progress   the entry that saves `TrainerState`
callbacks  the entry that saves the callbacks
internals  every private name of Transformers that is used
"""

from trainer_hooks.transformers.trainer import ElasticTrainer

__all__ = ["ElasticTrainer"]
