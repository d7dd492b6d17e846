"""The demo's training script. The undisturbed run is the same one under plain `python`."""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from ftd.demo.journal import record_step
from ftd.demo.model import ByteTransformer, HelpPages
from trainer_hooks import ElasticLoader, supervise


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--journal", type=Path, required=True)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--stop-file", type=Path, help="stop once this file exists")
    parser.add_argument("--step-seconds", type=float, default=0, help="the least a step takes")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--backend", default="gloo")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    host = os.environ.get("FTD_NODE_NAME", "local")
    device = args.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group(args.backend)

    torch.manual_seed(0)
    # In float64, which has no TF32 or fused attention, so that only rounding differs between runs.
    transformer = ByteTransformer().to(device, torch.float64)
    model = DistributedDataParallel(transformer) if dist.is_initialized() else transformer
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + step / 100) ** -0.5)
    # No world size divides 23, so ranks always get unequal shares.
    loader = ElasticLoader(HelpPages(), global_batch=23, micro_batch=8, seed=0)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with supervise(state) as run:
        for step in run.steps(args.steps):
            began, step_loss = time.monotonic(), 0.0
            with run.attempt():
                for (inputs, targets), weight in run.micro_batches():
                    logits = model(inputs.to(device)).flatten(0, 1)
                    loss = cross_entropy(logits, targets.to(device).flatten()) * weight
                    loss.backward()
                    step_loss += loss.item()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if run.spoilt:
                continue
            if run.rank == 0 and (step + 1) % 50 == 0:  # any process may become rank 0
                print(f"step {step + 1} finished on {run.world_size} ranks")
            record_step(args.journal, step + 1, host, step_loss)
            if args.stop_file and args.stop_file.exists():
                run.stop()
            time.sleep(max(0, began + args.step_seconds - time.monotonic()))

    if run.rank == 0:
        np.savez(args.weights, **{k: v.cpu().numpy() for k, v in transformer.state_dict().items()})
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
