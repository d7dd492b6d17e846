"""`lightning.Trainer` under ftd.

trainer      `ElasticTrainer`: its arguments, and what it refuses
cluster      the job's size and ranks, in place of those that the script gives
fitting      one call of `fit()`: the restore, and the loop of steps and epochs
step         one optimizer step, as Lightning's batches made of weighted micro-batches
data         the script's `DataLoader`, as a data source
progress     the entry that saves the counters, the callbacks and the data module
checkpoints  what `on_save_checkpoint` adds, and the files of `ModelCheckpoint`
metrics      logged values that steer training
stopping     `should_stop`, agreed among the ranks
loggers      one version of each logger through restarts
notes        what a job remembers of its files
internals    every private name of Lightning that is used
"""

from trainer_hooks.lightning.trainer import ElasticTrainer

__all__ = ["ElasticTrainer"]
