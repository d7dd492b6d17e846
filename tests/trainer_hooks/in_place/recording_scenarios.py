"""Set-ups with collectives. Each is a script as `set_ups.Trainer` takes it."""

import copy
import os
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.trainer_hooks.in_place.set_ups import member_alone, member_and_standby
from trainer_hooks import PerRank
from trainer_hooks.in_place.set_up import playback
from trainer_hooks.in_place.set_up import weights as recorded_weights

WIDE = 128  # A layer this wide is too large to record, with the room that `outcomes` leaves.


def total(value):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor)
    return tensor.item()


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def usual(t):
    if t.rank != 0:
        dist.barrier()
    if t.rank == 0:
        dist.barrier()
    if t.rank == 0:
        name = [f"run-{os.getpid()}"]
        dist.broadcast_object_list(name)
    else:
        name = [None]
        dist.broadcast_object_list(name)
    seed = torch.randint(2**40, ())
    dist.broadcast(seed, 0)
    samples = total(len(range(t.rank, 101, t.size)))
    assert gathered("settings") == ["settings"] * t.size
    dist.gather_object(t.rank, [None] * t.size if t.rank == 0 else None)
    dist.reduce(torch.ones(1), 0)
    # As Inductor does when it finds a graph in its cache.
    dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=1))
    small = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    first = small.module[0].weight.tolist()
    yield {"small": small, "large": DDP(nn.Linear(WIDE, WIDE))}
    dist.barrier()
    yield name, seed.item(), samples, first


def hosts(t):
    names = gathered(f"host-{os.getpid()}" * (t.rank + 1))
    yield {}
    yield names


def sharded(t):
    mesh = init_device_mesh("cpu", (t.size,))
    model = nn.Sequential(nn.Linear(WIDE, WIDE), nn.Linear(WIDE, 3))
    weights = copy.deepcopy(model.state_dict()) if t.rank == 0 else {}
    fully_shard(model, mesh=mesh)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, weights, options=options)
    parallel = parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel())
    own = nn.ParameterList([distribute_tensor(torch.randn(4, 4), mesh, [Shard(0)])])
    table = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]).to_local()
    noise = distribute_tensor(torch.randn(2), mesh, [Replicate()]).to_local()
    assert table.tolist() == torch.arange(4.0).chunk(t.size)[t.rank].tolist()
    yield {"model": model, "parallel": parallel, "own": own}
    yield noise.tolist()


def provably_harmless(t):
    model = nn.Sequential(nn.Linear(WIDE, WIDE), nn.BatchNorm1d(2))
    if t.size > 1:
        for tensor in model.state_dict().values():
            dist.broadcast(tensor, 0)
    torch.manual_seed(0)
    teacher = DDP(nn.Linear(WIDE, WIDE))
    table = torch.randn(WIDE * WIDE)
    dist.broadcast(table, 0)
    yield {"model": model}
    yield table.sum().item(), teacher.module.weight.sum().item()


def scattered(t, wrap=None):
    part = torch.zeros(3)
    dist.scatter(part, [torch.full((3,), float(n)) for n in range(t.size)] if t.rank == 0 else None)
    yield {"part": wrap({"part": part})} if wrap else {}


def scattered_into_the_state(t):
    yield from scattered(t, dict)


def scattered_per_rank(t):
    yield from scattered(t, PerRank)


def received(t):
    value = torch.ones(2)
    dist.send(value, 1) if t.rank == 0 else dist.recv(value, 0)
    yield {}


def other_group(t):
    group, _ = dist.new_subgroups(2)
    host = torch.tensor([t.rank // 2 * (t.rank % 2 == 0)])
    dist.broadcast(host, t.rank // 2 * 2, group)
    yield {}


def large_object(t):
    dist.broadcast_object_list([os.urandom(100_000)])
    yield {}


def large_tensor(t):
    dist.broadcast(torch.randn(WIDE, WIDE) + 1, 0)
    yield {}


def from_the_last_rank(t):
    dist.broadcast_object_list([os.urandom(4)], src=t.size - 1)
    yield {}


def mean(t):
    total(0.25)
    yield {}


def random_teacher(t):
    teacher = DDP(nn.Linear(WIDE, WIDE))
    yield {}
    del teacher


def reference_copy(t):
    model = DDP(nn.Linear(WIDE, WIDE))
    reference = copy.deepcopy(model.module)
    yield {"model": model}
    del reference


def unsaved_buffer(t):
    model = nn.Linear(WIDE, WIDE)
    model.register_buffer("projection", torch.randn(4), persistent=False)
    yield {"model": DDP(model)}


def skips_one(t):
    for value in [1, 2][t.stands_by :]:
        total(value)
    yield {}


def adds_one(t):
    kept = torch.ones(2)
    if t.size > 1:
        dist.broadcast(torch.ones(2), 0)
    dist.broadcast(kept, 0)
    yield {"kept": {"kept": kept}}


def takes_another_branch(t):
    if t.stands_by:
        dist.all_reduce(torch.tensor(1))
    else:
        dist.all_reduce(torch.tensor(2))
    yield {}


def catches_the_error(t):
    with suppress(Exception):
        if t.size > 1:
            total(1)
    yield {}


def after_supervise(t):
    yield {}
    total(1)


ONE_TO_TWO = {"size": 1, "standby_size": 2}
PLAYED = {
    "usual": (usual, {}),
    "usual, from rank 1": (usual, {"recorder": 1}),
    "usual, from a world of one": (usual, ONE_TO_TWO),
    "hosts": (hosts, {}),
    "sharded": (sharded, {}),
    "sharded, from rank 1": (sharded, {"recorder": 1}),
    "sharded, from a world of one": (sharded, ONE_TO_TWO),
    "provably harmless": (provably_harmless, {}),
    "provably harmless, from a world of one": (provably_harmless, ONE_TO_TWO),
    "scattered into the state": (scattered_into_the_state, {}),
}
# With the call that the reason names, some of its words, and whether a member knows of it.
REFUSED = {
    scattered: ({}, "scatter", "a result of its own", True),
    scattered_per_rank: ({}, "scatter", "a result of its own", True),
    large_object: ({}, "broadcast_object_list", "too large", True),
    received: ({}, "recv", "a result of its own", False),
    other_group: ({"size": 4}, "broadcast", "was no part", False),
    large_tensor: ({}, "broadcast", "too large", False),
    from_the_last_rank: ({}, "broadcast_object_list", "as its source", False),
    hosts: (ONE_TO_TWO, "all_gather_object", "gathers from 2 ranks", False),
    mean: (ONE_TO_TWO, "all_reduce", "a mean would be wrong", False),
    random_teacher: ({}, "DistributedDataParallel", "Linear.weight gets", False),
    reference_copy: ({}, "DistributedDataParallel", "a copy of Linear.weight", False),
    unsaved_buffer: ({}, "DistributedDataParallel", "Linear.projection", False),
    skips_one: ({}, "all_reduce", "more often", False),
    adds_one: (ONE_TO_TWO, "broadcast", "matches no collective", False),
    takes_another_branch: ({}, "all_reduce", "matches no collective", False),
    catches_the_error: (ONE_TO_TWO, "all_reduce", "matches no collective", False),
    after_supervise: ({}, "all_reduce", "move it before", False),
}


def costs(t):
    """Counts the bytes that are copied or hashed, for weights in the state."""
    read = []
    for module in (playback, recorded_weights):
        module.digest_of = module.bytes_of = lambda tensors, *_: read.extend(tensors) or b""
    yield {"model": DDP(nn.Linear(WIDE, WIDE))}
    yield sum(tensor.nbytes for tensor in read)


def outcomes():
    playback.SMALL = 1024
    playback.ROOM.update(large=20_000, weights=20_000)
    found = {name: member_and_standby(script, **how) for name, (script, how) in PLAYED.items()}
    for script, (how, *_) in REFUSED.items():
        found[f"refused {script.__name__}"] = member_and_standby(script, **how)
    return found | {"costs": member_alone(costs)}
