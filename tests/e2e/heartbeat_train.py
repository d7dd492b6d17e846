"""A script that keeps its own checkpoints, and calls `heartbeat()`."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import workload
from torch.utils.data import DataLoader

from trainer_hooks import heartbeat

SAVE_EVERY = 10
QUIET_S = 3  # longer than the tests' --hang-timeout

folder = Path(sys.argv[1])
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
host, generation = os.environ["FTD_NODE_NAME"], int(os.environ["FTD_GENERATION"])  # for the log
log_file = os.open(folder / "events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def log(event, **fields):
    line = dict(event=event, host=host, generation=generation, rank=rank, world=world, **fields)
    os.write(log_file, (json.dumps(line) + "\n").encode())


def ids_at(step):
    first = step * workload.GLOBAL_BATCH
    return [i % workload.SAMPLES for i in range(first, first + workload.GLOBAL_BATCH)]


def save(name):
    if rank == 0:
        parts = {"weights": network, "optimizer": optimizer, "scheduler": scheduler}
        state = {key: part.state_dict() for key, part in parts.items()}
        torch.save({**state, "steps": step}, folder / "unfinished.pt")
        os.replace(folder / "unfinished.pt", folder / name)


def is_asked(what):
    """Whether the test has asked this host for something, which it then does once."""
    try:
        (folder / f"{what}-{host}").unlink()
    except FileNotFoundError:
        return False
    return True


def load_shard():
    time.sleep(1000)


log("started", pid=os.getpid())
dist.init_process_group("gloo")
network, step = workload.model(), 0
optimizer, scheduler = workload.optimizer_and_scheduler(network.parameters())
if (folder / "checkpoint.pt").exists():
    saved = torch.load(folder / "checkpoint.pt")
    network.load_state_dict(saved["weights"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    step = saved["steps"]
log("restored", step=step)
model = torch.nn.parallel.DistributedDataParallel(network)
metrics = (folder / f"metrics-{generation}-{rank}.txt").open("w")
shares = (ids_at(later)[rank::world] for later in range(step, 10**6))
for _, x, y in DataLoader(workload.dataset(), batch_sampler=shares, num_workers=1):
    if heartbeat([int, np.int64, torch.tensor][rank](step)):
        log("told", step=step)
        if is_asked("slow-save"):
            time.sleep(QUIET_S)
        dist.barrier()
        save("checkpoint.pt")
        sys.exit(rank)  # no code is a failure now
    if is_asked("evaluate"):
        with heartbeat.phase("eval"):
            time.sleep(QUIET_S)
        log("evaluated")
    if is_asked("hang"):
        load_shard()
    time.sleep(0.15 if (folder / f"slow-{host}").exists() else 0.03)
    weight = len(x) * world / workload.GLOBAL_BATCH
    (torch.nn.functional.mse_loss(model(x), y) * weight).backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    print(step, file=metrics)
    log("stepped", step=step)
    step += 1
    votes = torch.tensor(int((folder / "finish").exists()))
    dist.all_reduce(votes)
    if votes:
        break
    if step % SAVE_EVERY == 0:
        save("checkpoint.pt")
if rank == 0:
    time.sleep(QUIET_S)
    save("final.pt")
dist.destroy_process_group()
