"""The script that frameworks.py runs: FRAMEWORK STEPS stock|elastic|snapshots."""

import os
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

FRAMEWORK, STEPS, IS_ELASTIC = sys.argv[1], int(sys.argv[2]), sys.argv[3] != "stock"
OPTIONS = {"snapshot_every": 10**6} if sys.argv[3] == "elastic" else {}
WARM_UP, BATCH, SLEEP_S = 20, 4, 0.043
SAMPLES = [{"input_ids": row, "labels": row} for row in torch.randint(64, (8192, 16))]
step_starts = []


def device_time(*_):
    """Stands for the time that a step spends on a device."""
    step_starts.append(time.perf_counter())
    time.sleep(SLEEP_S)


def train_with_transformers():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    if IS_ELASTIC:
        from trainer_hooks.transformers import ElasticTrainer as Trainer

    size = {"vocab_size": 64, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))
    model.register_forward_pre_hook(device_time)
    args = TrainingArguments(
        "output",
        use_cpu=True,
        max_steps=WARM_UP + STEPS + 1,
        per_device_train_batch_size=BATCH,
        logging_steps=50,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(model=model, args=args, train_dataset=SAMPLES, **OPTIONS).train()


def train_with_lightning():
    from lightning import LightningModule, Trainer

    if IS_ELASTIC:
        from trainer_hooks.lightning import ElasticTrainer as Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            layers = (nn.Linear(16, 16) for _ in range(12))
            self.net = nn.Sequential(nn.Embedding(64, 16), *layers, nn.Linear(16, 64))

        def training_step(self, batch):
            device_time()
            logits = self.net(batch["input_ids"]).flatten(0, 1)
            loss = nn.functional.cross_entropy(logits, batch["labels"].flatten())
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["WORLD_SIZE"]),
        max_steps=WARM_UP + STEPS + 1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **OPTIONS,
    ).fit(Module(), DataLoader(SAMPLES, BATCH, shuffle=True))


{"transformers": train_with_transformers, "lightning": train_with_lightning}[FRAMEWORK]()
if os.environ["RANK"] == "0":
    print(f"mean step: {(step_starts[-1] - step_starts[WARM_UP]) / STEPS}")
