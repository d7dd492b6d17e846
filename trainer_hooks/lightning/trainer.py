"""`ElasticTrainer`: its arguments, and what it refuses."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks, strategies
from lightning.pytorch.strategies.xla import XLAStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from trainer_hooks.lightning.cluster import at_job_size
from trainer_hooks.lightning.fitting import Fitting
from trainer_hooks.lightning.internals import FitLoop, leave_signals_alone, starts_own_processes
from trainer_hooks.lightning.loggers import allow_saved_config, continue_logs
from trainer_hooks.links.contact import announce_hooks, find_contact
from trainer_hooks.run import check_count, prepare_process
from trainer_hooks.state import StateError

_STRATEGIES = (
    strategies.SingleDeviceStrategy,
    strategies.DDPStrategy,
    strategies.ModelParallelStrategy,
)
_OWN_STATE = (strategies.DeepSpeedStrategy, XLAStrategy)  # subclasses of DDP's
_NO_UNDO = (
    "Lightning runs a step's forward and backward passes inside optimizer.step(), where ftd cannot "
    "undo them"
)
_BEFOREHAND = "runs trial fits of its own; run it beforehand with lightning.Trainer"
_CALLBACKS = {
    callbacks.BatchSizeFinder: _BEFOREHAND,
    callbacks.LearningRateFinder: _BEFOREHAND,
    callbacks.GradientAccumulationScheduler: (
        "changes the global batch, which a job keeps; set global_batch= instead"
    ),
    callbacks.StochasticWeightAveraging: (
        "replaces the scheduler during training, which a restore cannot follow; use WeightAveraging"
    ),
}


class ElasticTrainer(Trainer):
    """A `lightning.Trainer` whose `fit` survives faults and changes of size under `ftd run`.

    Args:
        global_batch: Samples in an optimizer step, over all ranks. By default, what the loader's
            `batch_size` and `accumulate_grad_batches` come to on the job's first ranks.
        snapshot_every, persist_every, rescue, allow_nonfinite: As for `supervise`.
        arguments: `Trainer`'s. Under a launcher, the job's size replaces `num_nodes` and `devices`.
    """

    callbacks: list[Callback]
    reload_dataloaders_every_n_epochs: int
    _has_fitted: ClassVar[bool] = False

    def __init__(
        self,
        *,
        global_batch: int | None = None,
        snapshot_every: int | None = None,
        persist_every: int | None = None,
        rescue: bool | None = None,
        allow_nonfinite: Sequence[str] = (),
        **arguments: Any,
    ) -> None:
        announce_hooks()
        prepare_process(obstacle=_NO_UNDO)
        if global_batch is not None:
            check_count("global_batch", global_batch, least=1)
        self.global_batch = global_batch
        patterns = [allow_nonfinite] if isinstance(allow_nonfinite, str) else allow_nonfinite
        self._options = {
            "snapshot_every": snapshot_every,
            "persist_every": persist_every,
            "rescue": rescue,
            "allow_nonfinite": patterns,
        }
        # In two statements, as `LightningCLI` finds the options by following `**arguments`.
        arguments.update(at_job_size(arguments))
        super().__init__(**arguments)
        self.fit_loop = self._loop = FitLoop(self.fit_loop)
        self._notices: list[str] = []
        if contact := find_contact():
            leave_signals_alone(self)
            self._notices += continue_logs(self.loggers, contact)
            allow_saved_config(self.callbacks, contact)
        self.fitting = Fitting(self._loop, self._options, self._notices)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any] | None:
        options = super().distributed_sampler_kwargs
        if options and isinstance(self.strategy, strategies.DDPStrategy):
            return options | {"num_replicas": self.world_size}  # even if the hosts differ in size
        return options

    def fit(
        self,
        model: LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        """As in `Trainer`. `ckpt_path` and the sanity check apply until the job has state."""
        for problem in self._problems(model):
            raise StateError(problem)
        contact = find_contact()
        ElasticTrainer._has_fitted = True
        if contact and contact.restores:
            self.num_sanity_val_steps = 0
            # Not merely slow to load: the fault may have left it half written.
            if ckpt_path is not None and not contact.fresh:
                ckpt_path = None
                self._notices.append(
                    "ckpt_path is ignored, as the job has state of its own; to start from another "
                    "checkpoint, give another --rdzv-id"
                )
        super().fit(
            model, train_dataloaders, val_dataloaders, datamodule, ckpt_path, *arguments, **options
        )

    def save_checkpoint(self, filepath: Any, *arguments: Any, **options: Any) -> None:
        with self.fitting.saving(os.fspath(filepath)):
            super().save_checkpoint(filepath, *arguments, **options)

    def _problems(self, model: LightningModule) -> Iterator[str]:
        """Yields what would make training wrong, each with its fix."""
        strategy, contact = self.strategy, find_contact()
        name = type(strategy).__name__
        if not isinstance(strategy, _STRATEGIES) or isinstance(strategy, _OWN_STATE):
            yield (
                f"ElasticTrainer cannot save the state of {name}; use ddp, or fully_shard with "
                "ModelParallelStrategy, or lightning.Trainer with trainer_hooks.heartbeat in a "
                "callback"
            )
        for kind, problem in _CALLBACKS.items():
            if any(isinstance(callback, kind) for callback in self.callbacks):
                yield f"{kind.__name__} {problem}"
        if self.reload_dataloaders_every_n_epochs:
            yield (
                "ftd cannot resume a loader that reload_dataloaders_every_n_epochs replaces; use "
                "one dataset, or end the job and run it again with --fresh loader"
            )
        step = getattr(model, "training_step", None)
        if step and is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
            yield "ftd deals out the batches; let training_step take batch, not dataloader_iter"
        if contact and starts_own_processes(self):
            yield 'ftd has started the trainers already; use strategy="ddp", and not spawn or fork'
        if contact and contact.world_size != self.world_size:
            yield (
                f"the job has {contact.world_size} ranks, but with {name} each would train alone; "
                'use strategy="ddp"'
            )
        if contact and ElasticTrainer._has_fitted:
            yield (
                "under ftd a script calls fit() once, as a restart could not tell the calls apart; "
                "run each as a job of its own"
            )
