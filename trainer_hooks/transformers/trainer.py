"""The class that a script uses in place of `transformers.Trainer`."""

from collections.abc import Iterator, Sequence
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import TrainOutput

from trainer_hooks.links.contact import announce_hooks, find_contact
from trainer_hooks.run import check_count
from trainer_hooks.state import StateError
from trainer_hooks.transformers.data import counting_alone
from trainer_hooks.transformers.training import Training


class ElasticTrainer(Trainer):
    """A `Trainer` that ftd can checkpoint, resize and resume.

    It takes `Trainer`'s arguments, `supervise`'s keywords, and `global_batch`: the samples in a
    step over all ranks, by default what the arguments come to on the job's first hosts. To use it
    with a subclass of `Trainer`, put it first: `class Mine(ElasticTrainer, SFTTrainer)`.
    """

    _has_trained = False

    def __init__(
        self,
        *args: Any,
        global_batch: int | None = None,
        snapshot_every: int | None = None,
        persist_every: int | None = None,
        rescue: bool | None = None,
        allow_nonfinite: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        announce_hooks()
        if global_batch is not None:
            check_count("global_batch", global_batch, least=1)
        self.global_batch = global_batch
        self._supervise_options = {
            "snapshot_every": snapshot_every,
            "persist_every": persist_every,
            "rescue": rescue,
            "allow_nonfinite": allow_nonfinite,
        }
        self._ignored_checkpoint = False
        super().__init__(*args, **kwargs)

    def extra_state(self) -> dict[str, Any]:
        """Override it to add entries to the state, such as an average of the weights."""
        return {}

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """As in `Trainer`. `resume_from_checkpoint` applies until the job has state of its own."""
        for problem in self._problems():
            raise StateError(problem)
        contact = find_contact()
        # Not merely slow to load: the fault may have left it half written.
        if resume_from_checkpoint and contact and contact.restores:
            resume_from_checkpoint, self._ignored_checkpoint = None, True
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Gives each batch the loss that one process would, so that no resize moves the metric."""
        with counting_alone(self):
            return super().prediction_step(*args, **kwargs)

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        if self._has_trained:
            self.accelerator.free_memory()
        self._has_trained = True
        training = Training(self, resume_from_checkpoint, trial, ignore_keys_for_eval)
        if self._ignored_checkpoint:
            training.notices.append(
                "resume_from_checkpoint is ignored, as the job has state of its own; to start "
                "from another checkpoint, give another --rdzv-id"
            )
        return training.run(self.extra_state(), self._supervise_options)

    def _problems(self) -> Iterator[str]:
        """Yields what would make training wrong, each with its fix."""
        args, contact = self.args, find_contact()
        own_checkpoints = "use Trainer, with trainer_hooks.heartbeat in a callback"
        if self.is_deepspeed_enabled:
            yield f"ElasticTrainer cannot save DeepSpeed's state; use FSDP2, or {own_checkpoints}"
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            yield f"ElasticTrainer takes data parallelism only; {own_checkpoints}"
        if args.auto_find_batch_size:
            yield (
                "ElasticTrainer takes no auto_find_batch_size; set per_device_train_batch_size to "
                "what fits, and global_batch= to the samples in a step"
            )
        if contact and contact.world_size != args.world_size:
            yield (
                f"the job has {contact.world_size} ranks, but Transformers sees {args.world_size}, "
                "so each would train alone; without GPUs, pass use_cpu=True to TrainingArguments"
            )
        if contact and self._has_trained:
            yield (
                "under ftd a script calls train() once, as a restart could not tell the calls "
                "apart; run each as a job of its own"
            )
