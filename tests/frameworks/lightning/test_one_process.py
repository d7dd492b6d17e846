"""`ElasticTrainer` in one process, against `lightning.Trainer` on the same batches."""

import csv
import os
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import FSDPStrategy
from torch.utils import data

from ftd.protocol.trainer import Contact
from tests.frameworks.lightning import job
from tests.frameworks.lightning.support import assert_same_outcome
from trainer_hooks import StateError
from trainer_hooks.lightning import ElasticTrainer
from trainer_hooks.lightning.loggers import allow_saved_config
from trainer_hooks.lightning.step import joined

PLATEAUS = {"plateaus": ["val_loss", "train_loss_epoch"]}
# Lightning gives a short batch the weight of a whole one, so these have none.
ACCUMULATING = {"samples": 56, "trainer": {"accumulate_grad_batches": 3}}


def with_trainer(settings, **arguments):
    return settings | {"trainer": settings.get("trainer", {}) | arguments}


CASES = {
    "plateaus": PLATEAUS,
    "accumulation": ACCUMULATING | PLATEAUS,
    "clipping": with_trainer(ACCUMULATING, gradient_clip_val=0.05),
    "max_steps": with_trainer({}, max_steps=10, max_epochs=None),
    "interval": with_trainer(ACCUMULATING, val_check_interval=2),
    "fraction": with_trainer(PLATEAUS, val_check_interval=0.5),
    "across epochs": with_trainer({}, val_check_interval=5, check_val_every_n_epoch=None),
    "every other epoch": with_trainer({}, check_val_every_n_epoch=2),
    "limit": with_trainer({}, limit_train_batches=4),
    "overfit": with_trainer({}, overfit_batches=2),
    "drop_last": {"loader": {"drop_last": True}},
    "workers": {"loader": {"num_workers": 1}},
    "early stopping": {"early": {"monitor": "val_loss", "min_delta": 1, "patience": 1}},
    "should_stop": {"stop_at_step": 9},
    "min_epochs": with_trainer({"stop_at_step": 2}, min_epochs=2),
    "skipped epoch": {"skip_at": 3},
    "top k": {"checkpoint": {"monitor": "val_loss", "save_top_k": 2, "save_last": True}},
    "by steps": ACCUMULATING | {"checkpoint": {"every_n_train_steps": 2, "save_top_k": -1}},
    "average": {"average": True},
    "manual": {"manual": True},
    "closure": {"lbfgs": True},
    "bf16": with_trainer({}, precision="bf16-mixed"),
    "scaler": {"scaler": True},
    "iterable": {"data": "iterable"} | PLATEAUS,
    "iterable with a limit": with_trainer({"data": "iterable"}, limit_train_batches=4),
}


def logged(trainer):
    with Path(trainer.log_dir, "metrics.csv").open() as file:
        rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
    return [{k: v for k, v in row.items() if k != "train_loss_step"} for row in rows]


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_the_stock_trainer_does(tmp_path, name):
    stock, expected = job.train(tmp_path / "stock", CASES[name], lightning.Trainer)
    trainer, actual = job.train(tmp_path / "elastic", CASES[name])
    assert expected["step"] > 2
    assert_same_outcome(actual, expected, tolerance=1e-12)
    torch.testing.assert_close(logged(trainer), logged(stock))
    assert trainer.estimated_stepping_batches == stock.estimated_stepping_batches


@pytest.mark.parametrize("settings", [PLATEAUS | {"average": True}, {"lbfgs": True}])
def test_smaller_micro_batches_change_nothing(tmp_path, settings):
    _, expected = job.train(tmp_path / "stock", settings, lightning.Trainer)
    split = with_trainer(settings | {"loader": {"batch_size": 3}}, global_batch=8)
    assert_same_outcome(job.train(tmp_path / "elastic", split)[1], expected)


def test_fewer_micro_batches_than_accumulate_grad_batches_train_the_same(tmp_path):
    _, expected = job.train(tmp_path / "stock", ACCUMULATING, lightning.Trainer)
    whole = with_trainer(ACCUMULATING | {"loader": {"batch_size": 24}}, global_batch=24)
    _, actual = job.train(tmp_path / "elastic", whole)
    assert set(actual.pop("batches")) < set(expected.pop("batches"))
    assert_same_outcome(actual, expected)


def test_a_ready_made_loader_is_taken_as_it_is(tmp_path):
    _, expected = job.train(tmp_path / "stock", {}, lightning.Trainer)
    assert_same_outcome(job.train(tmp_path / "elastic", {"data": "loader"})[1], expected)


@pytest.mark.parametrize(
    ("saved", "file"),
    [
        ({}, "epoch=0-step=7"),
        ({"save_on_train_epoch_end": False}, "epoch=0-step=7"),
        ({"every_n_train_steps": 3}, "epoch=1-step=9"),
    ],
)
def test_ckpt_path_goes_on_where_the_stock_trainer_saved(tmp_path, saved, file):
    settings = {"checkpoint": {"save_top_k": -1, **saved}}
    stock, expected = job.train(tmp_path / "stock", settings, lightning.Trainer)
    path = Path(stock.checkpoint_callback.dirpath, f"{file}.ckpt")
    _, actual = job.train(tmp_path / "elastic", settings | {"ckpt_path": path})
    compared = ("weights", "step", "epoch", "scale", "batches")
    assert_same_outcome(actual, {key: expected[key] for key in compared})


def test_it_validates_tests_predicts_and_fits_again(tmp_path):
    def afterwards(kind):
        trainer, _ = job.train(tmp_path / kind.__name__, {}, kind)
        module, loaders = trainer.lightning_module, {"datamodule": trainer.datamodule}
        results = [trainer.validate(module, **loaders), trainer.test(module, **loaders)]
        trainer.fit_loop.max_epochs += 1
        trainer.fit(module, **loaders)
        return results, trainer.predict(module, **loaders), trainer.global_step

    torch.testing.assert_close(afterwards(ElasticTrainer), afterwards(lightning.Trainer))


SAMPLES = job.dataset(12, 0, torch.float32)


def fit(loader, watch=lambda *_, **__: None, **arguments):
    arguments = {"max_epochs": 2, "logger": False, "enable_checkpointing": False} | arguments
    trainer = ElasticTrainer(**job.QUIET, **arguments)
    trainer.fit(job.Net({}, watch), loader)
    return trainer


@pytest.mark.parametrize(
    ("loader", "ids"),
    [
        (data.DataLoader(SAMPLES, 4, shuffle=True), range(12)),
        (data.DataLoader(SAMPLES, 4, sampler=data.DistributedSampler(SAMPLES, 2, 0)), range(12)),
        (data.DataLoader(SAMPLES, 4, sampler=data.SubsetRandomSampler(range(3, 12))), range(3, 12)),
        (data.DataLoader([SAMPLES[i : i + 2] for i in range(0, 12, 2)], None, True), range(12)),
    ],
    ids=["shuffle", "distributed", "subset", "ready-made batches"],
)
def test_each_epoch_has_its_own_order_of_the_samplers_samples(loader, ids):
    seen = []
    fit(loader, lambda _, __, ids=(): seen.extend(ids))
    first, second = seen[: len(ids)], seen[len(ids) :]
    assert sorted(first) == sorted(second) == list(ids) and first != second


class Wrapping(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Growing(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.accumulate_grad_batches += 1


PLAIN = data.DataLoader(SAMPLES, 4)
WEIGHTED = data.WeightedRandomSampler([1] * 12, 12)


@pytest.mark.parametrize(
    ("loader", "arguments", "message"),
    [
        ([PLAIN, PLAIN], {}, "is a list.*StackDataset"),
        (data.DataLoader(SAMPLES, 4, sampler=WEIGHTED), {}, "WeightedRandomSampler.*Subset"),
        (data.DataLoader(SAMPLES, batch_sampler=PLAIN.batch_sampler), {}, "BatchSampler.*batch_s"),
        (Wrapping(SAMPLES), {}, r"Wrapping.__iter__\(\) would never run"),
        (job.ElasticLoader(SAMPLES, 4), {"global_batch": 6}, "leave out global_batch"),
        (PLAIN, {"reload_dataloaders_every_n_epochs": 1}, "--fresh loader"),
        (PLAIN, {"callbacks": callbacks.StochasticWeightAveraging(0.1)}, "use WeightAveraging"),
        (PLAIN, {"callbacks": Growing()}, "accumulate_grad_batches has changed"),
        (PLAIN, {"strategy": type("Fsdp", (FSDPStrategy,), {})()}, "state of Fsdp; use ddp"),
    ],
)
def test_what_it_cannot_do_exactly_is_refused_with_a_fix(loader, arguments, message):
    with pytest.raises(StateError, match=message):
        fit(loader, **arguments)


def test_the_launchers_size_replaces_the_scripts():
    ranks = {"WORLD_SIZE": 5, "LOCAL_WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 3, "RANK": 0}
    os.environ |= {k: str(v) for k, v in ranks.items()} | {"LOCAL_RANK": "0"}
    os.environ["TORCHELASTIC_RUN_ID"] = "job"
    trainer = ElasticTrainer(num_nodes=8, devices=4, plugins=SLURMEnvironment(), **job.QUIET)
    assert (trainer.num_nodes, trainer.num_devices, trainer.world_size) == (3, 2, 5)
    assert trainer.distributed_sampler_kwargs == {"num_replicas": 5, "rank": 0}
    trainer.strategy.cluster_environment.validate_settings(2, 3)


@pytest.mark.parametrize("generation", [1, 2])
def test_only_a_restart_may_write_over_the_config_of_lightning_cli(generation):
    callback = SaveConfigCallback(parser=None, config=None)
    allow_saved_config([callback], Contact("", "", "", generation, 0, 1, 0, 1))
    assert callback.overwrite == (generation > 1)


def test_micro_batches_are_joined_where_they_fit():
    parts = [
        {"x": [torch.zeros(rows, 2)], "names": ["a"] * rows, "padded": torch.zeros(rows, rows)}
        for rows in (1, 2)
    ]
    whole = joined(parts)
    assert whole["x"][0].shape == (3, 2) and whole["names"] == ["a"] * 3
    assert whole["padded"] is parts[1]["padded"]
