"""A tiny GPT-2 in float64, for tests in one process and as the script of real jobs."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import IterableDataset
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

from trainer_hooks.transformers import ElasticTrainer

VOCABULARY, SAMPLES, IGNORED = 64, 50, -100


def sample(index):
    """Its first token names it. Lengths differ, so that tokens and samples weigh differently."""
    tokens = [index, *((index * 7 + 3 * k) % VOCABULARY for k in range(1 + index % 6))]
    return {"input_ids": tokens}


class Streamed(IterableDataset):
    def __iter__(self):
        return map(sample, range(SAMPLES))


def collate(samples):
    rows = [torch.tensor(each["input_ids"]) for each in samples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def loss_in_float64(outputs, labels, num_items_in_batch):
    """Transformers' own loss rounds the logits to float32."""
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


def model(lora=False):
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    size = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    network = GPT2LMHeadModel(GPT2Config(**size, **no_dropout, bos_token_id=0, eos_token_id=0))
    if lora:
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
        network = peft.get_peft_model(network, config)
    return network.double()


def arguments(folder, **changes):
    usual = {
        "output_dir": str(folder / "output"),
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "warmup_steps": 3,
        "logging_steps": 4,
        "save_strategy": "no",
        "disable_tqdm": True,
        "include_num_input_tokens_seen": "non_padding",
    }
    return TrainingArguments(**usual | changes)


def build(kind, args, lora=False, streamed=False, **options):
    usual = {
        "model": model(lora),
        "train_dataset": Streamed() if streamed else [sample(i) for i in range(SAMPLES)],
        "eval_dataset": [sample(i) for i in range(SAMPLES, SAMPLES + 6)],
        "data_collator": collate,
        "compute_loss_func": loss_in_float64,
    }
    return kind(args=args, **usual | options)


class Tally(TrainerCallback):
    """Counts events, and decays the rate at each epoch's start, so that a repeat would show."""

    def __init__(self):
        self.events, self.rates = {}, []

    def state_dict(self):
        return {"events": self.events, "rates": self.rates}

    def load_state_dict(self, state):
        self.events, self.rates = state["events"], state["rates"]

    def count(self, event):
        self.events[event] = self.events.get(event, 0) + 1

    def on_train_begin(self, *_, **__):
        self.count("train_begin")

    def on_epoch_begin(self, *_, lr_scheduler, **__):
        self.count("epoch_begin")
        if hasattr(lr_scheduler, "base_lrs"):
            lr_scheduler.base_lrs = [0.9 * rate for rate in lr_scheduler.base_lrs]

    def on_optimizer_step(self, *_, optimizer, **__):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_evaluate(self, *_, **__):
        self.count("evaluate")

    def on_save(self, *_, **__):
        self.count("save")

    def on_epoch_end(self, *_, **__):
        self.count("epoch_end")


def outcome(trainer, tally):
    """What an undisturbed run has to match. With FSDP it is a collective."""
    weights = trainer.model.state_dict()
    kept = ("step", "epoch", "loss", "eval_loss", "train_loss", "learning_rate", "grad_norm")
    return {
        "weights": {k: getattr(v, "full_tensor", v.detach)() for k, v in weights.items()},
        "logs": [{k: log[k] for k in kept if k in log} for log in trainer.state.log_history],
        "tokens": trainer.state.num_input_tokens_seen,
        "step": trainer.state.global_step,
        "best_step": trainer.state.best_global_step,
        **tally.state_dict(),
    }


def train(folder, settings, callbacks=(), kind=ElasticTrainer):
    """`settings` has the keywords of `arguments` under "args", and else those of `build`."""
    settings, tally = dict(settings), Tally()
    args = arguments(folder, **settings.pop("args"))
    if patience := settings.pop("patience", 0):
        from transformers import EarlyStoppingCallback

        callbacks = [*callbacks, EarlyStoppingCallback(patience, early_stopping_threshold=10)]
    resume = settings.pop("resume", None)
    trainer = build(kind, args, callbacks=[tally, *callbacks], **settings)
    trainer.train(resume_from_checkpoint=resume)
    return trainer, outcome(trainer, tally)


# What follows runs only under `ftd run`.


def log(event, **fields):
    line = {
        "event": event,
        "host": os.environ["FTD_NODE_NAME"],
        "generation": json.loads(os.environ["FTD_TRAINER"])["generation"],
        "rank": int(os.environ["RANK"]),
        "world": int(os.environ["WORLD_SIZE"]),
        "pid": os.getpid(),
    }
    with open(Path(sys.argv[1], "events.jsonl"), "a") as file:
        file.write(json.dumps(line | fields) + "\n")


class Witness(TrainerCallback):
    """Logs the steps, keeps to the pace in a file, and dies once at each place that one names."""

    def __init__(self, folder):
        self.folder, self.began = folder, time.time()
        self.average = {"weight": torch.zeros(2)}

    def die_if_told(self, place, state):
        order = self.folder / f"die-{place}-{state.global_step}"
        if not state.is_world_process_zero:
            order = order.with_name(f"{order.name}-{os.environ['RANK']}")
        if order.exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def on_train_begin(self, args, state, *_, **__):
        log("restored", step=state.global_step)

    def on_step_begin(self, args, state, *_, **__):
        self.die_if_told("step", state)
        if (hold := self.folder / f"hold-{os.environ['RANK']}").exists():
            hold.unlink()
            log("held")
            signal.pause()
        pace = self.folder / "pace"
        time.sleep(0.3 * pace.exists())

    def on_optimizer_step(self, args, state, *_, **__):
        ranks = args.process_index, args.world_size
        assert ranks == (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))

    def on_step_end(self, args, state, control, **_):
        self.die_if_told("step_end", state)
        self.average["weight"].data.add_(1)
        if state.is_world_process_zero and (self.folder / f"stop-{state.global_step}").exists():
            control.should_training_stop = True
        log("stepped", step=state.global_step - 1)

    def on_prediction_step(self, args, state, *_, **__):
        self.die_if_told("prediction", state)

    def on_evaluate(self, args, state, *_, **__):
        self.die_if_told("evaluate", state)

    def on_save(self, args, state, *_, **__):
        self.die_if_told("save", state)

    def on_epoch_end(self, args, state, *_, **__):
        self.die_if_told("epoch_end", state)

    def on_train_end(self, args, state, *_, **__):
        self.die_if_told("train_end", state)


class Witnessed(ElasticTrainer):
    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        if self.args.fsdp:  # Accelerate takes its FSDP path only on GPUs, unless told so
            from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

            state, self.is_fsdp_enabled = self.accelerator.state, True
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)

    def floating_point_ops(self, inputs):
        """The trainer calls it for each micro-batch that is not padding."""
        log("batch", step=self.state.global_step, ids=inputs["input_ids"][:, 0].tolist())
        return super().floating_point_ops(inputs)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    log("started")
    trainer, result = train(folder, json.loads(sys.argv[2]), [Witness(folder)], Witnessed)
    trainer.save_model(folder / "tuned")
    if trainer.is_world_process_zero():
        torch.save(result | {"global_batch": trainer.global_batch}, folder / "final.pt")
