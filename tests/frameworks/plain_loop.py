"""A plain loop over what Accelerate or Fabric has prepared, logging as tests/e2e/train.py does."""

import json
import os
import sys
import time
from pathlib import Path

import torch

from tests.e2e import workload
from trainer_hooks import ElasticLoader, supervise


def schedule(optimizer, multiple=1):
    """Warms up, and then falls to 0 in 2,000 steps."""
    warm, total = 4 * multiple, 2000 * multiple
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: max(0, min((step + multiple) / warm, 1 - step / total))
    )


def main(folder, framework):
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    place = {"host": os.environ["FTD_NODE_NAME"], "generation": int(os.environ["FTD_GENERATION"])}
    events = os.open(folder / "events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def log(event, **fields):
        line = dict(event=event, rank=rank, world=world, **place, **fields)
        os.write(events, (json.dumps(line) + "\n").encode())

    log("started", pid=os.getpid())
    model = net = workload.model()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    if framework == "accelerate":
        from accelerate import Accelerator

        driver = Accelerator(cpu=True)
        scheduler = schedule(optimizer, driver.num_processes)
        model, optimizer, scheduler = driver.prepare(model, optimizer, scheduler)
    else:
        from lightning.fabric import Fabric

        driver = Fabric(
            accelerator="cpu",
            strategy="ddp",
            precision="64-true",
            devices=int(os.environ["LOCAL_WORLD_SIZE"]),
            num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        )
        driver.launch()
        torch.set_default_dtype(torch.float64)  # which Fabric casts the model's output to
        model, optimizer = driver.setup(model, optimizer)
        scheduler = schedule(optimizer)
    wrappers = [
        m for m in model.modules() if isinstance(m, torch.nn.parallel.DistributedDataParallel)
    ]
    loader = ElasticLoader(workload.dataset(), workload.GLOBAL_BATCH, workload.MICRO_BATCH, seed=5)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with supervise(state, snapshot_every=1000) as run:
        log("restored", step=run.step)
        for step in run.steps(2000):
            time.sleep(0.05)
            syncs = []
            for (ids, x, y), weight in run.micro_batches():
                log("batch", step=step, ids=ids.tolist() if weight else [])
                syncs += [wrapper.require_backward_grad_sync for wrapper in wrappers]
                driver.backward(torch.nn.functional.mse_loss(model(x), y) * weight)
            rate = optimizer.param_groups[0]["lr"]
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            log("stepped", step=step, rate=rate, syncs=syncs)
            if rank == 0 and (folder / "finish").exists():
                run.stop()
    if rank == 0:
        torch.save({"weights": net.state_dict(), "steps": run.step}, folder / "final.pt")
    if world > 1:
        torch.distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
