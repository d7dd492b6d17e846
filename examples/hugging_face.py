"""Fine-tunes a Hugging Face Transformers language model in a plain loop, on any number of hosts.

    pip install transformers
    ftd run --nproc-per-node 2 examples/hugging_face.py --model distilbert/distilgpt2 --output tuned
    ftd run --in-place --nnodes 2:4 --rdzv-id tune --store /shared/runs examples/hugging_face.py

Run the last on each host. With --in-place, the others keep their processes when one comes or goes.
It uses CUDA if there is any, and also trains, unsupervised, under torchrun and plain python.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer, get_constant_schedule_with_warmup

from trainer_hooks import ElasticLoader, supervise

IGNORED = -100  # the label that the model's loss skips


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="default: Python's help pages")
    parser.add_argument("--output", type=Path, help="where to save the tuned model")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--length", type=int, default=64, help="most tokens in a paragraph")
    return parser.parse_args()


def build_loader(args, tokenizer):
    text = args.text.read_text() if args.text else "\n\n".join(topics.values())
    paragraphs = [" ".join(words) for part in text.split("\n\n") if len(words := part.split()) > 3]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def collate(texts):
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=args.length, return_tensors="pt"
        )
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
        return batch

    return ElasticLoader(
        paragraphs,
        global_batch=8,
        micro_batch=4,
        seed=0,
        collate_fn=collate,
        # The loss is a mean over tokens, so micro-batches are weighted by tokens too.
        count=lambda batch: (batch["labels"][:, 1:] != IGNORED).sum(),
    )


def main():
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    network = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
    model = DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scheduler = get_constant_schedule_with_warmup(optimizer, num_warmup_steps=20)
    loader = build_loader(args, tokenizer)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with supervise(state) as run:  # replaces the pretrained weights, if the job has newer ones
        for step in run.steps(args.steps):
            step_loss, is_logged = torch.zeros((), device=device), (step + 1) % 10 == 0
            with run.attempt():  # with --in-place, a peer's fault leaves this block
                for batch, weight in run.micro_batches():
                    loss = model(**batch.to(device)).loss * weight
                    loss.backward()
                    step_loss += loss.detach()
                # Before the optimizer, as a step can be undone only until that begins.
                if is_logged and dist.is_initialized():
                    dist.all_reduce(step_loss)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if run.spoilt:  # the step is undone, and comes again
                continue

            if run.rank == 0 and is_logged:  # any process may become rank 0
                print(f"step {step + 1}: loss {step_loss / run.world_size:.3f}")

    if args.output and run.rank == 0:
        network.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
