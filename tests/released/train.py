"""The script of the stored jobs. A change to what it trains would void them."""

import argparse
import json
import os
import random
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from trainer_hooks import ElasticLoader, PerRank, supervise


class Draws:
    total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("parallel", choices=["ddp", "fsdp2"])
parser.add_argument("steps", type=int)
parser.add_argument("--crash-at", type=int)
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
random.seed(rank)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
if args.parallel == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.5)
table = torch.arange(53 * 7, dtype=torch.float64).square().sin().reshape(53, 7)
dataset = torch.utils.data.TensorDataset(table[:, :4], table[:, 4:])
loader, draws = ElasticLoader(dataset, global_batch=7, micro_batch=2, seed=3), Draws()
state = {
    "model": model,
    "optimizer": optimizer,
    "scheduler": scheduler,
    "loader": loader,
    "draws": PerRank(draws),
}
with supervise(state, snapshot_every=4, persist_every=4) as run:
    first = run.step
    for step in run.steps(args.steps):
        if (step, rank, first) == (args.crash_at, 1, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        draws.total += random.random()
        for (x, y), weight in run.micro_batches():
            (nn.functional.mse_loss(model(x), y) * weight).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
weights = torch.cat([parameter.flatten() for parameter in whole]).tolist()
result = {"first": first, "draws": draws.total, "weights": weights}
(args.folder / f"rank{rank}.json").write_text(json.dumps(result) + "\n")
dist.barrier()
dist.destroy_process_group()
