"""A Lightning script that survives losing hosts. Only the import of its trainer is ftd's.

    ftd run --nproc-per-node 2 examples/lightning_module.py
    ftd run --nnodes 2:4 --rdzv-id spirals --store /shared/runs examples/lightning_module.py

It also trains, unsupervised, under torchrun and plain python.
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainer_hooks.lightning import ElasticTrainer


def spirals(count, arms=3):
    """Points on interleaved spirals, labelled by arm."""
    radius, label = torch.rand(count), torch.randint(arms, (count,))
    angle = 2 * torch.pi * (radius + label / arms) + 0.2 * torch.randn(count)
    return TensorDataset(4 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), label)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)
        )

    def training_step(self, batch, batch_idx):
        points, labels = batch
        return nn.functional.cross_entropy(self.network(points), labels)

    def validation_step(self, batch, batch_idx):
        points, labels = batch
        accuracy = (self.network(points).argmax(1) == labels).float().mean()
        self.log("accuracy", accuracy, sync_dist=True)

    def on_train_epoch_end(self):
        accuracy = self.trainer.callback_metrics["accuracy"]
        self.print(f"epoch {self.current_epoch}: accuracy {accuracy:.3f}")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches  # the same at any size
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    lightning.seed_everything(0)  # every rank must build the same dataset
    training = DataLoader(spirals(10_000), batch_size=32, shuffle=True)
    validation = DataLoader(spirals(1200), batch_size=100)
    trainer = ElasticTrainer(
        global_batch=64,
        max_epochs=args.epochs,
        callbacks=[EarlyStopping("accuracy", mode="max")],
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), training, validation)


if __name__ == "__main__":
    main()
