"""A script that knows nothing of ftd: it saves with `torch.save`, every so often and on SIGTERM."""

import atexit
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import workload
from torch.utils.data import DataLoader

SAVE_EVERY = 10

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


signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
log("started", pid=os.getpid(), restarts=int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
atexit.register(log, "exiting")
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
shares = (ids_at(later)[rank::world] for later in range(step, 10**6))
for _, x, y in DataLoader(workload.dataset(), batch_sampler=shares, num_workers=1):
    time.sleep(0.03)
    weight = len(x) * world / workload.GLOBAL_BATCH
    (torch.nn.functional.mse_loss(model(x), y) * weight).backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    log("stepped", step=step)
    step += 1
    votes = torch.tensor([len(signals), int((folder / "finish").exists())])
    dist.all_reduce(votes)
    if votes.any() or step % SAVE_EVERY == 0:
        save("final.pt" if votes[1] else "checkpoint.pt")
    if votes.any():
        break
dist.barrier()
dist.destroy_process_group()
