"""A Lightning script whose every part is a setting. Tests run it as a job, and call `train`."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trainer_hooks import ElasticLoader, ElasticStream
from trainer_hooks.lightning import ElasticTrainer
from trainer_hooks.links.contact import find_contact

SAMPLES = 53
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def dataset(count, seed, dtype):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 6, generator=generator, dtype=dtype)
    y = torch.randn(count, 3, generator=generator, dtype=dtype)
    return TensorDataset(torch.arange(count), x, y)


class Iterated(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def is_restart():
    return (contact := find_contact()) and contact.restores


class Data(lightning.LightningDataModule):
    """Its state decides which samples it has, as a saved split would."""

    def __init__(self, settings, dtype):
        super().__init__()
        self.settings, self.dtype = settings, dtype
        self.seed = 2 if settings.get("redraws") and is_restart() else 1

    def train_dataloader(self):
        get = self.settings.get
        samples = dataset(get("samples", SAMPLES), self.seed, self.dtype)
        if get("data") == "loader":
            return ElasticLoader(samples, 8, 8, shuffle=False)
        if get("data") == "stream":
            return ElasticStream(
                lambda index, count: (samples[i] for i in range(index, len(samples), count)),
                streams=3,
                global_batch=12,
                micro_batch=None if get("manual") else 2,
            )
        samples = Iterated(samples) if get("data") == "iterable" else samples
        return DataLoader(samples, **{"batch_size": 8, **get("loader", {})})

    def val_dataloader(self):
        return DataLoader(dataset(12, 0, self.dtype), batch_size=2)

    test_dataloader = predict_dataloader = val_dataloader

    def state_dict(self):
        return {"seed": self.seed}

    def load_state_dict(self, state):
        self.seed = state["seed"]


class Net(lightning.LightningModule):
    def __init__(self, settings, watch):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 11), nn.Tanh(), nn.Linear(11, 3))
        self.settings, self.watch = settings, watch
        self.automatic_optimization = not settings.get("manual")
        self.scale = 1.0  # saved by the checkpoint hooks alone
        self.losses = []  # saved by nothing

    def configure_model(self):
        if self.settings.get("sharded") and not isinstance(self.layers[0].weight, DTensor):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        return nn.functional.mse_loss(self.layers(batch[1]), batch[2])

    def on_train_epoch_start(self):
        self.began = self.current_epoch
        self.scale *= 0.9

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == self.settings.get("skip_at") else None

    def training_step(self, batch, batch_idx):
        self.watch("batch", self, ids=batch[0].tolist())
        loss = self.loss(batch) * self.scale
        self.log("train_loss", loss, on_epoch=True)
        self.losses.append(loss.detach())
        if not self.automatic_optimization:
            for optimizer in self.optimizers():
                optimizer.zero_grad()
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
            self.lr_schedulers().step()
        return loss

    def validation_step(self, batch, batch_idx):
        self.watch("sanity" if self.trainer.sanity_checking else "validating", self)
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self.layers(batch[1])

    def on_train_epoch_end(self):
        assert self.trainer.ckpt_path or self.began == self.current_epoch
        assert torch.stack(self.losses).isfinite().all()
        self.losses.clear()
        self.watch("epoch_end", self)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self.scale

    def on_load_checkpoint(self, checkpoint):
        self.scale = checkpoint["scale"]

    def configure_optimizers(self):
        get = self.settings.get
        if get("manual"):
            first, last = (torch.optim.Adam(self.layers[i].parameters(), 0.01) for i in (0, 2))
            return [first, last], [lr_scheduler.ExponentialLR(first, 0.9)]
        if get("lbfgs"):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3, history_size=3)
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        total = self.trainer.estimated_stepping_batches if get("by_total", True) else -1
        decay = lr_scheduler.ExponentialLR(optimizer, 0.99 if total < 0 else 1 - 1 / (total + 1))
        schedulers = [{"scheduler": decay, "interval": "step"}]
        schedulers.append(lr_scheduler.StepLR(optimizer, 2, 0.9))
        for name in get("plateaus", ()):
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.9, 0, threshold=0.1)
            schedulers.append({"scheduler": plateau, "monitor": name})
        return [optimizer], schedulers


class Recorder(lightning.Callback):
    """Keeps, as its state, all that should be the same in any run."""

    def __init__(self, stop):
        self.stop, self.seen = stop, {"batches": [], "validations": [], "epochs": []}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        self.seen["batches"].append((trainer.current_epoch, batch_idx, trainer.global_step, rate))
        if trainer.is_global_zero and trainer.global_step == module.settings.get("stop_at_step"):
            trainer.should_stop = True

    def on_validation_end(self, trainer, module):
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.seen["validations"].append(trainer.global_step)

    def on_train_epoch_end(self, trainer, module):
        monitored = [
            trainer.callback_metrics[n].item() for n in module.settings.get("plateaus", ())
        ]
        self.seen["epochs"].append((trainer.current_epoch, trainer.global_step, *monitored))
        trainer.should_stop |= trainer.strategy.broadcast(self.stop(trainer))

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


class Checkpoint(callbacks.ModelCheckpoint):
    def on_train_epoch_end(self, trainer, module):
        super().on_train_epoch_end(trainer, module)
        module.watch("checkpointed", module)


def train(folder, settings, kind=ElasticTrainer, watch=lambda *_, **__: None):
    """Returns the trainer, and what it ended with."""
    get = settings.get

    def stop(trainer):
        return trainer.current_epoch + 1 == get("epochs") or (folder / "finish").exists()

    recorder, saver = Recorder(stop), Checkpoint(**get("checkpoint", {}))
    extras = [callbacks.EarlyStopping(**get("early"))] if get("early") else []
    extras += [callbacks.EMAWeightAveraging(decay=0.8)] if get("average") else []
    arguments = {"precision": "64-true", "max_epochs": 3, "log_every_n_steps": 1, **QUIET}
    arguments |= get("trainer", {})
    if get("scaler"):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=5)
        arguments |= {"precision": None, "plugins": MixedPrecision("16-mixed", "cpu", scaler)}
    if get("sharded") and "RANK" in os.environ:
        arguments["strategy"] = ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1)
    loggers = [CSVLogger(folder, "csv"), *[TensorBoardLogger(folder, "board")] * get("board", 0)]
    trainer = kind(logger=loggers, callbacks=[recorder, saver, *extras], **arguments)
    dtype = (
        torch.float64 if arguments["precision"] == "64-true" or get("sharded") else torch.float32
    )
    module = Net(settings | {"sharded": "strategy" in arguments and get("sharded")}, watch)
    trainer.fit(module.to(dtype), Data(settings, dtype), ckpt_path=get("ckpt_path"))
    weights = module.state_dict().items()
    return trainer, {
        "weights": {
            k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in weights
        },
        "step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "scale": module.scale,
        "scaler": trainer.scaler and trainer.scaler.state_dict(),
        "waits": [callback.wait_count for callback in trainer.early_stopping_callbacks],
        "best": Path(saver.best_model_path).name,
        "files": sorted(path.name for path in Path(saver.dirpath).glob("*")),
        **recorder.seen,
    }


def main(folder, settings):
    """Logs events. `crashes` lists the events and steps at which the last rank dies once."""
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    who = {"host": os.environ["FTD_NODE_NAME"], "generation": int(os.environ["FTD_GENERATION"])}
    file = os.open(folder / "events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    steps = []

    def log(event, **fields):
        line = {"event": event, "rank": rank, "world": world, **who, **fields}
        os.write(file, (json.dumps(line) + "\n").encode())

    def watch(event, module, **fields):
        step = module.global_step
        if event == "batch" and step not in steps[-1:]:
            log("stepped", step=steps[-1]) if steps else log("restored", step=step)
            steps.append(step)
            time.sleep(0.1 * (folder / "pace").exists())
        log(event, step=step, **fields)
        if event == "batch" and rank == 0 and (folder / f"hold-{who['generation']}").exists():
            log("held")
            threading.Event().wait()
        mark = folder / f"crashed-{event}-{step}"
        if [event, step] in settings.get("crashes", ()) and rank == world - 1 and not mark.exists():
            mark.touch()
            time.sleep(0.5)  # long work, such as a validation
            os._exit(1)

    log("started", pid=os.getpid())
    trainer, final = train(folder, settings, watch=watch)
    if settings.get("tests"):
        final["test"] = trainer.test(ckpt_path="best", datamodule=trainer.datamodule, verbose=False)
    if rank == 0:
        torch.save(final, folder / "final.pt")
    trainer.strategy.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
