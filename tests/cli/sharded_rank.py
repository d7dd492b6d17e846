"""One of four gloo ranks that snapshot state sharded in every way: `RANK FOLDER`."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.trainer_hooks.state.support import Holder, save
from trainer_hooks.state import Place

WORLD_SIZE = 4
PLACEMENTS = {
    "rows": [Shard(0), Replicate()],
    "grid": [Shard(0), Shard(1)],
    "inner": [Shard(1), Shard(2)],
    "last": [Shard(2), Shard(2)],
}


def whole_state():
    """Uneven shards, empty ones in the last layer, and tensors of several blocks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 10), nn.Linear(10, 1))
    return model, {name: torch.randn(51, 103, 301) for name in PLACEMENTS}


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=WORLD_SIZE)
    model, tensors = whole_state()
    fully_shard(model, mesh=init_device_mesh("cpu", (WORLD_SIZE,)))
    mesh = init_device_mesh("cpu", (2, 2))
    shards = {name: distribute_tensor(t, mesh, PLACEMENTS[name]) for name, t in tensors.items()}
    source = save({"model": model, "extra": Holder(shards)}, Place(rank, WORLD_SIZE, 0, 1))
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(source))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
