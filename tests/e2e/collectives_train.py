"""Logs each step's collectives, gradients and metrics, and waits for a fault where it is told to.

A file named `order-RANK` holds a step's parity and the number of one of its collectives. That rank
logs "waiting" just before that collective. If `cut` then appears, it cuts its own connections.
"""

import atexit
import gc
import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import workload
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from trainer_hooks import ElasticLoader, supervise
from trainer_hooks.in_place import barrier
from trainer_hooks.in_place.handles import Handle

folder, parallel = Path(sys.argv[1]), sys.argv[2]
log_file = os.open(folder / "events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
atexit.unregister(gc.unfreeze)  # for a quick exit


def log(event, **fields):
    names = "FTD_GENERATION", "RANK", "WORLD_SIZE"
    generation, rank, world = (int(os.environ[name]) for name in names)
    fields |= {"generation": generation, "rank": rank, "world": world, "pid": os.getpid()}
    line = {"event": event, "host": os.environ["FTD_NODE_NAME"], **fields}
    os.write(log_file, (json.dumps(line) + "\n").encode())


class Collectives:
    """Sees every collective that the training thread begins, and each round of the barrier."""

    def __init__(self):
        self.step, self.part, self.seen, self._stop_at = None, "set-up", [], None
        run, agree, receive = Handle.run, barrier.Barrier.agree, barrier.receive

        def watched_run(handle, name, *rest):
            self._reach(f"{self.part}: {name}")
            return run(handle, name, *rest)

        def watched_agree(each, token):
            self._rounds_left = (dist.get_world_size() - 1).bit_length()
            self._reach("barrier: before it")
            agreed = agree(each, token)
            log("barrier", step=self.step, passed=bool(agreed))
            return agreed

        def watched_receive(*arguments):
            heard = receive(*arguments)
            if threading.current_thread() is threading.main_thread():
                self._rounds_left -= 1
                if self._rounds_left:
                    self._reach("barrier: between rounds")
            return heard

        Handle.run, barrier.Barrier.agree = watched_run, watched_agree
        barrier.receive = watched_receive

    def begin(self, step):
        self.step, self.part, self.seen, self._stop_at = step, "loader", [], None
        with suppress(FileNotFoundError):
            order = folder / f"order-{dist.get_rank()}"
            parity, number = json.loads(order.read_text())
            if step % 2 == parity:
                order.unlink()
                self._stop_at = number

    def _reach(self, label):
        if len(self.seen) == self._stop_at:
            log("waiting", step=self.step, label=label)
            await_fault()
        self.seen.append(label)


def await_fault():
    """Unless the process is killed meanwhile. After a freeze it goes on, and writes to peers."""
    while not (faults := [path for path in (folder / "cut", folder / "thawed") if path.exists()]):
        time.sleep(0.005)
    faults[0].unlink()
    for each in psutil.Process().net_connections("tcp") if faults[0].name == "cut" else ():
        with suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as connection:
            if each.raddr:
                connection.shutdown(socket.SHUT_RDWR)


def log_gradients(*_):
    gradients = [each.grad for each in model.parameters()]
    local = [each.to_local() if isinstance(each, DTensor) else each for each in gradients]
    log("gradients", step=run.step, values=[each.tolist() for each in local])


def mean_over_ranks(value):
    value = value.clone()
    dist.all_reduce(value)
    return value.item() / run.world_size


log("started")
collectives = Collectives()
dist.init_process_group("gloo")
model = workload.model(clocked=True)
if parallel == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=model.BUCKET_MB)
else:
    shape = dist.get_world_size() // 2, 2
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "fs"))
    fully_shard(model.layers[2], mesh=mesh)
    fully_shard(model, mesh=mesh)
optimizer, scheduler = workload.optimizer_and_scheduler(model.parameters())
loader = ElasticLoader(
    workload.dataset(), workload.GLOBAL_BATCH, 4, count=lambda b: int(workload.tokens(b[0]).sum())
)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
with supervise(state) as run:
    optimizer.register_step_pre_hook(log_gradients)
    for step in run.steps(10**6):
        collectives.begin(step)
        loss, metrics = torch.zeros((), dtype=torch.float64), {}
        with run.attempt():
            time.sleep(0.01)
            for number, ((ids, x, y), weight) in enumerate(run.micro_batches()):
                log("batch", step=step, ids=ids.tolist() if weight else [])
                collectives.part = "forward"
                part = workload.token_loss(model(x, begins_step=number == 0), y, ids) * weight
                collectives.part = "backward"
                part.backward()
                loss += part.detach()
            # On odd steps, a rank that has passed the barrier needs nobody to finish the step.
            if step % 2 == 0:
                collectives.part = "before the optimizer"
                metrics["before"] = mean_over_ranks(loss)
                collectives.part = "clip"
                torch.nn.utils.clip_grad_norm_(model.parameters(), workload.MAX_NORM)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if step % 2 == 0:
                collectives.part = "after the optimizer"
                metrics["after"] = mean_over_ranks(loss)
        if run.spoilt:
            continue
        clock = next(model.buffers()).item()
        log("stepped", step=step, collectives=collectives.seen, metrics=metrics, clock=clock)
        if run.rank == 0 and (folder / "finish").exists():
            run.stop()

weights = {
    key.removeprefix("module."): value.full_tensor() if isinstance(value, DTensor) else value
    for key, value in model.state_dict().items()
}
if run.rank == 0:
    torch.save({"weights": weights, "steps": run.step}, folder / "final.pt")
dist.barrier()
dist.destroy_process_group()
