"""`ElasticTrainer` beside the stock `Trainer`, unsupervised."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler
from transformers import Trainer, TrainerCallback

from tests.frameworks.transformers import job
from tests.frameworks.transformers.support import assert_same_outcome
from trainer_hooks import ElasticLoader, StateError
from trainer_hooks.transformers import ElasticTrainer

pytestmark = pytest.mark.filterwarnings("ignore:training unsupervised")

IN_ORDER = {"train_sampling_strategy": "sequential"}
BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}


class Regression(nn.Module):
    """Its loss is a mean over samples, and it takes no count of tokens."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Embedding(job.VOCABULARY, 3).double()

    def forward(self, input_ids, labels):
        return {"loss": (self.layer(input_ids[:, 0]).sum(1) - labels[:, 1]).square().mean()}


class EndsEpochsEarly(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 5 == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"args": {"num_train_epochs": 2.5, "eval_strategy": "steps", "eval_steps": 5}},
        {
            "args": {"max_steps": 30, "eval_on_start": True, "dataloader_drop_last": True}
            | {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
        },
        {"args": {"num_train_epochs": 6, **BY_EPOCH, **BEST}, "patience": 2},
        {
            "args": {**BY_EPOCH, **BEST, "lr_scheduler_type": "reduce_lr_on_plateau"}
            | {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}}
        },
        {"args": {"max_steps": 15, "optim": "sgd", "max_grad_norm": 0}, "lora": True},
        {"args": {"max_steps": 30}, "streamed": True},
    ],
    ids=["epochs", "max_steps", "early stopping", "plateau", "lora", "streamed"],
)
def test_it_trains_logs_and_evaluates_as_the_stock_trainer(tmp_path, settings):
    settings = settings | {"args": settings["args"] | IN_ORDER}
    stock = job.train(tmp_path / "stock", settings, kind=Trainer)[1]
    elastic = job.train(tmp_path / "elastic", settings)[1]
    assert_same_outcome(elastic, stock)
    assert stock["step"] > 10


def test_a_callback_may_end_epochs_early(tmp_path):
    settings = {"args": IN_ORDER}
    stock = job.train(tmp_path, settings, [EndsEpochsEarly()], Trainer)[1]
    assert_same_outcome(job.train(tmp_path, settings, [EndsEpochsEarly()])[1], stock)
    assert stock["step"] == 15


def test_a_loss_by_samples_is_weighted_as_by_the_stock_trainer(tmp_path):
    def outcome(kind):
        settings = {"args": IN_ORDER, "model": Regression(), "compute_loss_func": None}
        return job.train(tmp_path, settings, kind=kind)[1]

    assert_same_outcome(outcome(ElasticTrainer), outcome(Trainer))


def test_a_loss_that_ignores_the_token_count_does_not_grow_with_the_micro_batches(tmp_path):
    class OwnLoss(ElasticTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return job.loss_in_float64(model(**inputs), labels, (labels >= 0).sum())

    def outcome(micro_batch):
        args = {"per_device_train_batch_size": micro_batch, "optim": "sgd", "max_grad_norm": 0}
        settings = {"args": args | {"include_num_input_tokens_seen": "no"}, "global_batch": 12}
        return job.train(tmp_path, settings, kind=OwnLoss)[1]

    assert_same_outcome(outcome(5), outcome(12))


def test_it_goes_on_from_a_checkpoint_of_the_stock_trainer(tmp_path):
    settings = {"args": {"save_strategy": "steps", "save_steps": 17, **IN_ORDER}}
    job.train(tmp_path, settings, kind=Trainer)
    settings["resume"] = str(tmp_path / "output" / "checkpoint-17")
    stock = job.train(tmp_path / "stock", settings, kind=Trainer)[1]
    assert_same_outcome(job.train(tmp_path / "elastic", settings)[1], stock)
    assert len(stock["rates"]) == 39 - 17


def test_a_checkpoint_from_another_global_batch_is_placed_by_its_epoch(tmp_path):
    settings = {"args": {"save_strategy": "epoch", "num_train_epochs": 2}, "global_batch": 10}
    job.train(tmp_path, settings)
    settings |= {"resume": str(tmp_path / "output" / "checkpoint-5"), "global_batch": 5}
    assert len(job.train(tmp_path / "resumed", settings)[1]["rates"]) == job.SAMPLES // 5


def test_it_takes_a_ready_made_loader(tmp_path):
    loader = ElasticLoader(
        [job.sample(i) for i in range(job.SAMPLES)],
        global_batch=4,
        micro_batch=2,
        shuffle=False,
        collate_fn=job.collate,
        count=lambda batch: (batch["labels"] >= 0).sum(),
    )
    settings = {"args": {"max_steps": 26, "logging_steps": 13, **IN_ORDER}}
    stock = job.train(tmp_path, settings, kind=Trainer)[1]
    assert_same_outcome(job.train(tmp_path, settings | {"train_dataset": loader})[1], stock)


def test_as_a_mixin_it_trains_as_the_trainer_of_trl(tmp_path):
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    class ElasticSFTTrainer(ElasticTrainer, SFTTrainer):
        pass

    def weights(kind, **options):
        words = Tokenizer(models.WordLevel({str(i): i for i in range(job.VOCABULARY)}, "0"))
        args = SFTConfig(
            str(tmp_path),
            use_cpu=True,
            bf16=False,
            max_steps=8,
            optim="sgd",
            learning_rate=0.1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            **IN_ORDER,
        )
        trainer = kind(
            job.model(),
            args,
            train_dataset=Dataset.from_list([job.sample(i) for i in range(job.SAMPLES)]),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0"),
            **options,
        )
        trainer.train()
        return torch.cat([p.flatten() for p in trainer.model.parameters()])

    stock = weights(SFTTrainer)
    # TRL computes its loss in float32.
    assert (weights(ElasticSFTTrainer, global_batch=4) - stock).abs().max() < 1e-6
    assert (weights(ElasticSFTTrainer, global_batch=6) - stock).abs().max() > 1e-4


class Weighted(ElasticTrainer):
    def get_train_dataloader(self):
        sampler = WeightedRandomSampler([1] * job.SAMPLES, job.SAMPLES)
        return DataLoader(self.train_dataset, 2, sampler=sampler, collate_fn=job.collate)


class OwnBackward(ElasticTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        loss.backward()
        return loss.detach()


class TakenName(ElasticTrainer):
    def extra_state(self):
        return {"model": {}}


@pytest.mark.parametrize(
    ("kind", "args", "message"),
    [
        (Weighted, {}, "has a WeightedRandomSampler that ftd cannot resume.*Subset"),
        (OwnBackward, {}, r"must call self.accelerator.backward\(loss\)"),
        (TakenName, {}, "names model, which is taken"),
        (ElasticTrainer, {"auto_find_batch_size": True}, "takes no auto_find_batch_size; set"),
    ],
)
def test_what_would_train_wrongly_is_refused_with_a_fix(tmp_path, kind, args, message):
    with pytest.raises(StateError, match=message):
        job.train(tmp_path, {"args": args}, kind=kind)
