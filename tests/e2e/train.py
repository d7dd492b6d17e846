"""Logs each step, and trains until a file named `finish` appears in the test's folder."""

import argparse
import atexit
import gc
import json
import os
import random
import time
from pathlib import Path

import torch
import torch.distributed as dist
import workload
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from trainer_hooks import ElasticLoader, ElasticStream, supervise

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--parallel", default="ddp")
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--snapshot-every", type=int)
parser.add_argument("--persist-every", type=int)
parser.add_argument("--no-rescue", action="store_true")
parser.add_argument("--rescue", action="store_true", help="which CUDA needs to be told")
parser.add_argument("--device", type=torch.device, default="cpu", help="with DDP only")
parser.add_argument("--backend", default="gloo")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--stream", action="store_true", help="in place of the loader")
parser.add_argument("--inject", default="", help="Python to run in each step")
parser.add_argument("--setup", type=float, default=0, help="seconds that each start takes")
parser.add_argument(
    "--uneven", type=float, default=0, help="each rank's step takes up to this more"
)
parser.add_argument(
    "--late", type=float, default=0, help="seconds by which a rank misses a boundary"
)
parser.add_argument("--late-every", type=int, default=1, help="steps; the ranks take turns")
parser.add_argument("--clocked", action="store_true", help="a model with a buffer and buckets")
parser.add_argument(
    "--dawdle", type=float, default=0, help="seconds added to a first step and to a spoilt one"
)
args = parser.parse_args()

# Collecting torch's own objects is most of a warm trainer's exit. The other scripts' exits do it.
atexit.unregister(gc.unfreeze)

host, generation = os.environ["FTD_NODE_NAME"], int(os.environ["FTD_GENERATION"])
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
log_file = os.open(args.folder / "events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def log(event, **fields):
    line = dict(event=event, host=host, generation=generation, rank=rank, world=world, **fields)
    os.write(log_file, (json.dumps(line) + "\n").encode())


log("started", pid=os.getpid(), time=time.time())
if args.device.type == "cuda":
    torch.cuda.set_device(args.device)
dist.init_process_group(args.backend)
time.sleep(args.setup * (rank + 1) / world)  # the last rank keeps the others waiting
model, group = workload.model(args.clocked).to(args.device), None
if args.parallel == "ddp":
    bucket_mb = workload.Clocked.BUCKET_MB if args.clocked else None
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket_mb)
elif args.parallel == "fsdp":
    fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
elif args.parallel == "hsdp":
    fully_shard(model, mesh=init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "fs")))
else:
    mesh = init_device_mesh("cpu", (world // 2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(
        model, mesh["tp"], {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    )
    fully_shard(model, mesh=mesh["dp"])
    group = mesh["dp"]
optimizer, scheduler = workload.optimizer_and_scheduler(model.parameters())
options = {"global_batch": workload.GLOBAL_BATCH, "micro_batch": workload.MICRO_BATCH, "seed": 5}
options |= {"group": group, "num_workers": args.workers}
if args.stream:
    loader = ElasticStream(workload.stream, workload.STREAMS, shuffle=4, **options)
else:
    loader = ElasticLoader(workload.dataset(), **options)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
with supervise(
    state,
    snapshot_every=args.snapshot_every,
    persist_every=args.persist_every,
    rescue=False if args.no_rescue else args.rescue or None,
) as run:
    generation, rank, world = int(os.environ["FTD_GENERATION"]), run.rank, run.world_size
    device, dawdle = str(next(model.parameters()).device), args.dawdle
    log("restored", step=run.step, pid=os.getpid(), device=device, time=time.time())
    for step in run.steps(args.steps):
        rank, world = run.rank, run.world_size
        if generation != int(os.environ["FTD_GENERATION"]):  # it has begun in place
            generation = int(os.environ["FTD_GENERATION"])
            log("restored", step=step, pid=os.getpid())
        with run.attempt():
            time.sleep(0.03 + dawdle + random.Random(f"{step} {rank}").uniform(0, args.uneven))
            exec(args.inject)
            for number, ((ids, x, y), weight) in enumerate(run.micro_batches()):
                # Before the collective, so that a step that others finish is in the log in full.
                is_counted = weight and (group is None or rank % 2 == 0)
                log("batch", step=step, ids=ids.tolist() if is_counted else [])
                x, y = x.to(args.device), y.to(args.device)
                output = model(x, begins_step=number == 0) if args.clocked else model(x)
                (torch.nn.functional.mse_loss(output, y) * weight).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        dawdle = 0
        if run.spoilt:
            log("spoilt", step=step, time=time.time())
            time.sleep(args.dawdle)
            continue
        log("stepped", step=step, time=time.time())
        if rank == 0 and (args.folder / "finish").exists():
            run.stop()
        turn, rest = divmod(step + 1, args.late_every)
        if args.late and rest == 0 and turn % world == rank:
            log("late", step=step)
            time.sleep(args.late)

weights = {
    key.removeprefix("module."): value.full_tensor() if isinstance(value, DTensor) else value.cpu()
    for key, value in model.state_dict().items()
}
if rank == 0:
    torch.save({"weights": weights, "steps": run.step}, args.folder / "final.pt")
dist.barrier()
dist.destroy_process_group()
