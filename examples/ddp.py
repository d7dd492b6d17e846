"""Data-parallel training that survives losing hosts. It uses CUDA if there is any.

    ftd run --nproc-per-node 2 examples/ddp.py
    ftd run --in-place --nnodes 2:4 --rdzv-id spirals --store /shared/runs examples/ddp.py

Run the second on each host. With --in-place, the others keep their processes when one comes or
goes. It also trains, unsupervised, under torchrun and plain python.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from trainer_hooks import ElasticLoader, supervise


def spirals(count, arms=3):
    """Points on interleaved spirals, labelled by arm."""
    radius, label = torch.rand(count), torch.randint(arms, (count,))
    angle = 2 * torch.pi * (radius + label / arms) + 0.2 * torch.randn(count)
    return TensorDataset(4 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), label)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)  # every rank must build the same dataset
    training_set, test_set = spirals(10_000), spirals(1000)
    network = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)
    ).to(device)
    model = DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.998)
    loader = ElasticLoader(training_set, global_batch=64, micro_batch=16, seed=0)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with supervise(state) as run:  # restores the state, if the job has any
        for step in run.steps(args.steps):
            with run.attempt():  # with --in-place, a peer's fault leaves this block
                for (points, labels), weight in run.micro_batches():
                    loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
                    (loss * weight).backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if run.spoilt:  # the step is undone, and comes again
                continue

            # Any process may become rank 0, so each has the test set and asks at every step.
            if run.rank == 0 and (step + 1) % 50 == 0:
                with run.phase("eval"), torch.no_grad():  # long work here is not a hang
                    points, labels = test_set.tensors
                    correct = network(points.to(device)).argmax(1).cpu() == labels
                print(f"step {step + 1}: accuracy {correct.float().mean():.3f}")

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
