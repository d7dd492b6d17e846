"""Sharded training that survives losing hosts: ftd reshards the state for those that remain.

    ftd run --nproc-per-node 2 examples/fsdp2.py
    ftd run --in-place --nnodes 2:4 --rdzv-id bytes --store /shared/runs examples/fsdp2.py

Run the second on each host. With --in-place, the others keep their processes when a spare, here a
fifth host, replaces one. A change of size restarts them, as the shards change.

It uses CUDA if there is any, and also trains, unsupervised, under torchrun and plain python.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

from trainer_hooks import ElasticLoader, supervise

CONTEXT, WIDTH = 8, 128


def next_byte_dataset():
    """Python's help pages, as pairs of a few bytes and the byte that follows them."""
    prose = " ".join(" ".join(topics.values()).split())
    windows = torch.tensor(list(prose.encode())).unfold(0, CONTEXT + 1, 1)
    return TensorDataset(windows[:, :-1], windows[:, -1])


def build_model(device):
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(2)]
    embedding = nn.Embedding(256, WIDTH // CONTEXT)
    model = nn.Sequential(embedding, nn.Flatten(), *blocks, nn.Linear(WIDTH, 256)).to(device)
    if dist.is_initialized():
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in [*blocks, model]:
            fully_shard(module, mesh=mesh)
    return model


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)  # every rank must shard the same initial weights
    model = build_model(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = ElasticLoader(next_byte_dataset(), global_batch=128, micro_batch=64, seed=0)

    with supervise({"model": model, "optimizer": optimizer, "loader": loader}) as run:
        for step in run.steps(args.steps):
            step_loss, is_logged = torch.zeros((), device=device), (step + 1) % 50 == 0
            with run.attempt():  # with --in-place, a peer's fault leaves this block
                # Run padding at weight 0 too: each micro-batch takes part in collectives.
                for (inputs, targets), weight in run.micro_batches():
                    loss = nn.functional.cross_entropy(model(inputs.to(device)), targets.to(device))
                    (loss * weight).backward()
                    step_loss += loss.detach() * weight
                if is_logged and dist.is_initialized():
                    dist.all_reduce(step_loss)
                optimizer.step()
                optimizer.zero_grad()
            if run.spoilt:  # the step comes again
                continue

            if run.rank == 0 and is_logged:  # any process may become rank 0
                print(f"step {step + 1}: loss {step_loss / run.world_size:.3f}")

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
