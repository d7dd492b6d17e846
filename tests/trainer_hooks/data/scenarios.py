"""Run as a program: four gloo ranks play every scenario, and each writes its findings as JSON."""

import json
import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # Slow, so imported once before the ranks fork.
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import TensorDataset

from trainer_hooks.data.sampling import shuffled
from trainer_hooks.loader import ElasticLoader
from trainer_hooks.loop.accumulation import accumulate

RANKS = 4
# Each epoch ends with a step of two samples, fewer than there are ranks.
LENGTH, GLOBAL_BATCH, STEPS = 41, 13, 8
IGNORED = -100


def new_dataset(*, ragged=False):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(LENGTH, 5, 3, generator=generator, dtype=torch.float64)
    targets = torch.randint(4, (LENGTH, 5), generator=generator)
    if ragged:
        # Half of the samples have no token at all.
        lengths = torch.randint(-4, 6, (LENGTH, 1), generator=generator)
        targets[torch.arange(5) >= lengths] = IGNORED
    return TensorDataset(inputs, targets)


def new_model(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), *middle, nn.Linear(8, 4)).double()


def count_tokens(batch):
    return (batch[1] != IGNORED).sum()


def mean_loss(model, inputs, targets):
    losses = nn.functional.cross_entropy(model(inputs).mT, targets, reduction="none")
    return losses.sum() / count_tokens((inputs, targets))


def flat_weights(model):
    tensors = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def replay(dataset):
    """The same steps as whole batches, with no loader, weights or process group."""
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    orders = [torch.tensor(shuffled(LENGTH, 0, epoch, 0, LENGTH)) for epoch in range(2)]
    for indices in [step for order in orders for step in order.split(GLOBAL_BATCH)]:
        optimizer.zero_grad(set_to_none=False)
        if count_tokens(dataset[indices]):
            mean_loss(model, *dataset[indices]).backward()
        optimizer.step()
    return flat_weights(model)


def train(model, loader, held_as=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9, foreach=False)
    modules = [model if held_as is None else held_as]
    for _ in range(STEPS):
        for batch, weight in accumulate(loader.micro_batches(), modules):
            (mean_loss(model, *batch) * weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        loader.advance()
    loader.close()


def error_against_replay(model, micro_batch=2, **options):
    dataset = new_dataset(ragged="count" in options)
    train(model, ElasticLoader(dataset, GLOBAL_BATCH, micro_batch, **options))
    return (flat_weights(model) - replay(dataset)).abs().max().item()


def sharded(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def errors():
    line = init_device_mesh("cpu", (RANKS,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    trio = dist.new_group([1, 2, 3])
    found = {
        "ddp": error_against_replay(DDP(new_model())),
        "ddp_unsplit": error_against_replay(DDP(new_model()), None),
        "ddp_workers": error_against_replay(DDP(new_model()), num_workers=1),
        "ddp_find_unused": error_against_replay(DDP(new_model(), find_unused_parameters=True)),
        "ddp_static_graph": error_against_replay(DDP(new_model(), static_graph=True)),
        "ddp_tokens": error_against_replay(DDP(new_model()), 1, count=count_tokens, num_workers=1),
        "fsdp": error_against_replay(sharded(new_model(), line)),
        "fsdp_tokens": error_against_replay(sharded(new_model(), line), count=count_tokens),
        "fsdp_tensor_parallel_tokens": error_against_replay(
            sharded(parallelize_module(new_model(), grid["tp"], plan), grid["dp"]),
            group=grid["dp"],
            count=count_tokens,
        ),
    }
    if dist.get_rank() > 0:
        found["ddp_subgroup"] = error_against_replay(
            DDP(new_model(), process_group=trio), group=trio
        )
    return found


def all_reduces(hold):
    """How often a DDP model with buffers all-reduces, if the state holds it as `hold` says."""
    model = DDP(new_model(nn.BatchNorm1d(5)))
    buckets = []

    def counting(group, bucket):
        buckets.append(bucket.index())
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, counting)
    held, called = hold(model)
    train(called, ElasticLoader(new_dataset(), GLOBAL_BATCH, 1), held)
    return buckets.count(0)


def sync_flags():
    model = DDP(new_model())
    batches = [(None, 1.0)] * 3

    def flags():
        return [model.require_backward_grad_sync for _ in accumulate(batches, [model, model])]

    found = {"whole_step": flags()}
    for _ in accumulate(batches, [model]):
        break
    found["after_break"] = model.require_backward_grad_sync
    still_referenced = accumulate(batches, [model])
    next(still_referenced)
    found["after_abandoning"] = flags()
    with model.no_sync():
        found["inside_no_sync"] = flags()
    with mock.patch.object(model, "modules", wraps=model.modules) as walk:
        flags()
    found["later_walks"] = walk.call_count
    return found


def refusal_of_a_grid():
    try:
        ElasticLoader(range(4), 4, group=init_device_mesh("cpu", (2, 2)))
    except ValueError as error:
        return str(error)


def play(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=RANKS, rank=rank
    )
    findings = {
        "errors": errors(),
        "all_reduces": {
            "bare": all_reduces(lambda model: (model, model)),
            "nested": all_reduces(lambda model: (nn.ModuleDict({"student": model}), model)),
            "compiled": all_reduces(lambda model: (torch.compile(model, backend="eager"),) * 2),
        },
        "sync_flags": sync_flags(),
        "refusal": refusal_of_a_grid(),
    }
    Path(folder, f"{rank}.json").write_text(json.dumps(findings))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=play, args=(rank, sys.argv[1])) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
