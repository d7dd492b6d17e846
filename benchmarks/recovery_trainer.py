"""One small data-parallel job: with the hooks, without, and for torchft. See recovery.py."""

# ruff: noqa: E402
import os
import sys
import time

STYLE, HOST, FOLDER, BALLAST_MIB, SETUP_S = sys.argv[1:]


def mark(stage: str) -> None:
    with open(f"{FOLDER}/trace", "ab", buffering=0) as trace:
        trace.write(f"{time.time()} {os.getpid()} {stage}\n".encode())


mark("started")  # before torch is imported

import json
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # now, lest a slow lazy import run into a short timeout
import torch.distributed as dist
from recovery_workload import BALLAST_TENSORS, COMPILE_VARIABLE, HURRY, SAVE_EVERY, STEP_S
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset, default_collate

from ftd.demo.journal import record_step

BATCH, FEATURES, SAMPLES = 48, 64, 4800
TIMEOUT = timedelta(seconds=5)
COMPILES = COMPILE_VARIABLE in os.environ
MICRO_BATCH = 4 if COMPILES else BATCH  # one shape for two, three or four ranks


def delay(part: str) -> None:
    """Loses the time that the benchmark has ordered this trainer to lose in that part."""
    order = f"{FOLDER}/delay-{os.getpid()}-{part}"
    if os.path.exists(order):
        time.sleep(json.loads(Path(order).read_text()))


def collate(samples):
    delay("input")
    return default_collate(samples)


class Activation(nn.GELU):
    def forward(self, inputs):
        delay("forward")
        inputs.register_hook(lambda gradient: delay("backward"))
        return super().forward(inputs)


def set_up() -> None:
    """Stands in for loading data and building a large model."""
    ends = time.monotonic() + float(SETUP_S)
    while (left := ends - time.monotonic()) > 0 and not Path(FOLDER, HURRY).exists():
        time.sleep(min(left, 0.1))


def build():
    set_up()
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(SAMPLES, FEATURES), torch.randn(SAMPLES, 1))
    activation = nn.GELU() if COMPILES else Activation()  # whose delays would break the graph
    network = nn.Sequential(nn.Linear(FEATURES, 128), activation, nn.Linear(128, 1))
    return dataset, network, torch.optim.Adam(network.parameters())


def compiled(model: nn.Module) -> nn.Module:
    return torch.compile(model) if COMPILES else model


def frames_compiled() -> int:
    """Of all that Dynamo has traced, whether or not a graph came of it."""
    return sum(torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values())


def ballast() -> nn.Module:
    """Frozen weights, which make the state large and leave the steps short."""
    elements = int(BALLAST_MIB) * 2**20 // 4 // BALLAST_TENSORS
    return nn.ParameterList(
        nn.Parameter(torch.empty(elements), requires_grad=False) for _ in range(BALLAST_TENSORS)
    )


def find_gradients(model, micro_batches) -> float:
    time.sleep(STEP_S)  # stands in for an accelerator's work
    for number, ((inputs, targets), weight) in enumerate(micro_batches):
        if COMPILES and number == 0:
            delay("forward")
        loss = nn.functional.mse_loss(model(inputs), targets) * weight
        loss.backward()
    return loss.item()


def share(dataset, step: int, rank: int, world_size: int, no_sync=nullcontext):
    first = step * BATCH % SAMPLES
    tensors = dataset[first + rank : first + BATCH : world_size]
    pieces = list(zip(*(tensor.split(MICRO_BATCH) for tensor in tensors), strict=True))
    for piece in pieces:
        with nullcontext() if piece is pieces[-1] else no_sync():
            # Copied, since compiled code would be compiled again for another stride.
            yield [tensor.contiguous() for tensor in piece], 1 / len(pieces)


def train_with_hooks():
    from trainer_hooks import ElasticLoader, supervise  # the others should not pay for this import

    dist.init_process_group("gloo")
    dataset, network, optimizer = build()
    model = compiled(DistributedDataParallel(network))
    shape = {"micro_batch": MICRO_BATCH, "fixed_shape": True} if COMPILES else {}
    loader = ElasticLoader(dataset, global_batch=BATCH, collate_fn=collate, **shape)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if int(BALLAST_MIB):
        state["ballast"] = ballast()
    mark("built")
    with supervise(state) as run:
        mark("restored")
        if run.step == 0 and int(BALLAST_MIB):
            for weights in state["ballast"]:
                weights.fill_(1)
        frames = frames_compiled()
        for step in run.steps(10**9):
            with run.attempt():
                loss = find_gradients(model, run.micro_batches())
                optimizer.step()
                optimizer.zero_grad()
            if frames != (frames := frames_compiled()):
                mark("compiled")
            assert run.rank == int(os.environ["RANK"])  # which the journal goes by
            if not run.spoilt:
                yield step + 1, loss


def train_plainly():
    dist.init_process_group("gloo", timeout=TIMEOUT)
    dataset, network, optimizer = build()
    model = compiled(DistributedDataParallel(network))
    step, checkpoint = 0, Path(FOLDER, "checkpoint.pt")
    mark("built")
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    mark("restored")
    while True:
        batches = share(dataset, step, dist.get_rank(), dist.get_world_size(), model.no_sync)
        loss = find_gradients(model, batches)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        yield step, loss
        if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(saved, unfinished := checkpoint.with_suffix(".tmp"))
            os.replace(unfinished, checkpoint)


def train_with_torchft():
    from recovery_torchft import loopback_manager

    dataset, network, optimizer = build()
    model = compiled(network)
    if COMPILES:  # before it joins, or the others would wait and time out
        find_gradients(model, share(dataset, 0, 0, 1))
    with loopback_manager(HOST, model, optimizer, TIMEOUT) as manager:
        while True:
            manager.start_quorum()
            optimizer.zero_grad()
            # Asking for this step's rank would wait for the quorum, which is meant to overlap.
            rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
            loss = find_gradients(model, share(dataset, manager.current_step(), rank, size))
            gradients = [parameter.grad for parameter in model.parameters()]
            bucket = torch.cat([gradient.flatten() for gradient in gradients])
            manager.allreduce(bucket).wait()
            if manager.should_commit():
                parts = bucket.split([gradient.numel() for gradient in gradients])
                for gradient, part in zip(gradients, parts, strict=True):
                    gradient.copy_(part.view_as(gradient))
                optimizer.step()
                os.environ["RANK"] = str(manager.participating_rank() or 0)
                os.environ["WORLD_SIZE"] = str(manager.num_participants())
                yield manager.current_step(), loss


def fill_compilers_cache():
    dataset, network, _ = build()
    find_gradients(compiled(network), share(dataset, 0, 0, 1))
    return ()


if __name__ == "__main__":
    train = {"hooks": train_with_hooks, "plain": train_plainly, "torchft": train_with_torchft}
    train["compile"] = fill_compilers_cache
    for number, loss in train[STYLE]():
        record_step(Path(FOLDER, "steps.jsonl"), number, HOST, loss)
