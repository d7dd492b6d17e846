"""A tiny GPT-2 under `ElasticTrainer`, or the stock `Trainer`. See recovery_transformers.py."""

# ruff: noqa: E402
import os
import sys
import time

STYLE, HOST, FOLDER = sys.argv[1:4]


def mark(stage: str) -> None:
    with open(f"{FOLDER}/trace", "ab", buffering=0) as trace:
        trace.write(f"{time.time()} {os.getpid()} {stage}\n".encode())


mark("started")  # before torch is imported

from pathlib import Path

import torch
from recovery_workload import SAVE_EVERY, STEP_S
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

from ftd.demo.journal import record_step

SAMPLES, TOKENS, VOCABULARY, MICRO_BATCH = 4800, 16, 256, 4
TIMEOUT_S = 5


class Journaling(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        mark("restored")

    def on_step_begin(self, args, state, control, **_):
        time.sleep(STEP_S)  # stands in for an accelerator's work

    def on_step_end(self, args, state, control, **_):
        record_step(Path(FOLDER, "steps.jsonl"), state.global_step, HOST, 0.0)


def main() -> None:
    kind, checkpoint, output = Trainer, None, f"{FOLDER}/output"
    if STYLE == "hooks":
        from trainer_hooks.transformers import ElasticTrainer  # torchrun should not pay for this

        kind, tuning = ElasticTrainer, {"save_strategy": "no"}
    else:
        tuning = {"save_steps": SAVE_EVERY, "ddp_timeout": TIMEOUT_S, "ignore_data_skip": True}
        checkpoint = get_last_checkpoint(output) if os.path.isdir(output) else None
    arguments = TrainingArguments(
        output,
        max_steps=10**6,
        per_device_train_batch_size=MICRO_BATCH,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to="none",
        **tuning,
    )
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": TOKENS}
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    tokens = torch.randint(VOCABULARY, (SAMPLES, TOKENS))
    dataset = torch.utils.data.StackDataset(input_ids=tokens, labels=tokens)
    trainer = kind(model, arguments, train_dataset=dataset, callbacks=[Journaling()])
    mark("built")
    trainer.train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    main()
