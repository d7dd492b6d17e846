"""A job whose steps take a second and next to no CPU."""

import time

import torch
import torch.distributed as dist

from trainer_hooks import supervise

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with supervise({"model": model, "optimizer": optimizer}) as run:
    for _ in run.steps(10**6):
        time.sleep(1)
        model(torch.ones(8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
