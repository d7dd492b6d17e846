"""What test_groups.py runs on real gloo ranks."""

import copy
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from ftd.protocol.failures import describe
from tests.trainer_hooks.in_place.group_rig import main, scenario
from trainer_hooks import internals
from trainer_hooks.in_place.world import Handle, Interrupted, OnFailure


def total(value=1.0, group=None):
    tensor = torch.tensor([float(value)])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def check_collectives():
    rank, size = dist.get_rank(), dist.get_world_size()
    ranks, world = list(range(size)), dist.group.WORLD
    mine, summed = torch.tensor([float(rank)]), float(sum(ranks))
    assert total(rank) == summed

    large = torch.full((300, 200), float(rank)).t()
    work = dist.all_reduce(large, dist.ReduceOp.MAX, async_op=True)
    assert work.get_future().wait()[0] is large and work.is_completed()
    assert (large == size - 1).all()
    dist.broadcast(value := mine.clone(), size - 1)
    assert value == size - 1
    dist.reduce(value := mine.clone(), 0)
    assert rank or value == summed
    world.allreduce(tensor=(value := mine.clone())).wait()
    assert value == summed
    with torch.inference_mode():
        assert total(rank) == summed
    dist.all_reduce(weight := nn.Parameter(mine.clone()))
    assert weight == summed
    dist.all_reduce(sparse := torch.eye(size)[rank].to_sparse())
    assert sparse.to_dense().tolist() == [1] * size

    dist.all_gather(parts := [torch.empty(1) for _ in ranks], mine)
    assert torch.cat(parts).tolist() == ranks
    dist.all_gather_into_tensor(whole := torch.empty(size), mine)
    assert whole.tolist() == ranks
    dist.gather(mine, parts := [torch.empty(1) for _ in ranks] if rank == 0 else None, 0)
    assert rank or torch.cat(parts).tolist() == ranks
    dist.scatter(value := torch.empty(1), list(whole.split(1)) if rank == 0 else None, 0)
    assert value == rank
    dist.reduce_scatter_tensor(value, whole)
    assert value == rank * size
    dist.reduce_scatter(value, list((2 * whole).split(1)))
    assert value == 2 * rank * size
    dist.all_to_all_single(swapped := torch.empty(size), whole + 10 * rank)
    assert swapped.tolist() == [rank + 10 * peer for peer in ranks]
    pair = mine.clone(), mine + 1
    with dist._coalescing_manager():
        dist.all_reduce(pair[0]), dist.all_reduce(pair[1])
    assert pair == (summed, summed + size)

    assert functional.all_reduce(mine, "sum", world) + 0 == summed
    assert functional.all_gather_tensor(mine, 0, world).tolist() == ranks
    assert functional.reduce_scatter_tensor(whole, "sum", 0, world) + 0 == rank * size
    assert functional.all_to_all_single(whole, None, None, world).tolist() == [rank] * size

    check_objects_and_messages(rank, size)


def check_objects_and_messages(rank, size):
    world, mine, value = dist.group.WORLD, torch.tensor([float(rank)]), torch.empty(1)
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    assert objects == [{"rank": peer} for peer in range(size)]
    dist.broadcast_object_list(objects := [f"of {rank}"], 0)
    assert objects == ["of 0"]
    if size > 1:
        after, before = (rank + 1) % size, (rank - 1) % size
        ring = [dist.P2POp(dist.isend, mine, after), dist.P2POp(dist.irecv, value, before)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert value == before
        if rank == 0:
            assert dist.recv(value, tag=7) == value == size - 1
        elif rank == size - 1:
            dist.send(mine, 0, tag=7)
    dist.barrier()
    dist.monitored_barrier()
    with pytest.raises((RuntimeError, ValueError), match="invalid root rank"):
        world.broadcast(mine, size)
    assert total() == size


@scenario(3, generations=3)
def every_collective_works_at_each_size(rig):
    world = rig.start()
    assert isinstance(dist.group.WORLD, Handle) and not world.obstacle
    assert dist.get_backend() == "gloo" and dist.get_backend_config() == "cpu:gloo,cuda:gloo"
    check_collectives()
    mesh = init_device_mesh("cpu", (3,))
    sharded = distribute_tensor(torch.arange(7.0), mesh, [Shard(0)])
    assert sharded.redistribute(mesh, [Replicate()]).to_local().tolist() == list(range(7))
    for generation, order in enumerate([(2, 0), (1,), (1, 2, 0)]):
        rig.meet()
        if rig.me in order:
            rig.connect(generation, order)
            assert (dist.get_rank(), dist.get_world_size()) == (order.index(rig.me), len(order))
            check_collectives()
            assert world.commit(5)
    store = dist.distributed_c10d._get_default_store()
    store.set(f"from {dist.get_rank()}", "hello")
    assert store.get("from 2") == b"hello"
    with pytest.raises(RuntimeError, match="disagree"):
        world.commit(rig.me // 2)
    rig.meet()
    dist.destroy_process_group()
    assert not world.handles and not dist.is_initialized()


def gradients(model, rank):
    model.zero_grad()
    model(torch.full((2, 4), rank + 1.0)).square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def check_mean(wrapped, plain):
    each = [[g.clone() for g in gradients(plain, rank)] for rank in range(dist.get_world_size())]
    for got, *wanted in zip(gradients(wrapped, dist.get_rank()), *each, strict=True):
        got = got.full_tensor() if internals.is_dtensor(got) else got
        torch.testing.assert_close(got, torch.stack(wanted).mean(0))


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


@scenario(3, generations=1, killed=[2])
def a_failure_does_what_the_mode_says(rig):
    world, plain = rig.start(), small_model()
    ddp, other = (DistributedDataParallel(copy.deepcopy(plain)) for _ in range(2))
    check_mean(ddp, plain), check_mean(ddp, plain)
    rig.meet()
    if rig.me == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="was aborted") as raised:
        gradients(other, 0)
    assert describe(raised.value).kind == "follow_on" and world.failure
    with pytest.raises(dist.DistNetworkError):
        total()

    world.on_failure = OnFailure.LEAVE
    with pytest.raises(Interrupted):
        total()
    with pytest.raises(Interrupted):
        functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD) + 0
    with pytest.raises(Interrupted):
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    assert not world.commit(0) and not world.has_junk
    assert all(gradient.isfinite().all() for gradient in gradients(ddp, 0)) and world.has_junk

    world.on_failure = OnFailure.VOID
    assert total() != total()
    dist.all_gather_into_tensor(counts := torch.empty(3, dtype=torch.int64), torch.tensor([4]))
    dist.broadcast_object_list(objects := ["mine"], 2)
    assert counts.tolist() == [4, 4, 4] and objects == [None]

    rig.connect(0, (1, 0))
    check_mean(ddp, plain)
    assert world.commit(0) and not world.has_junk and not world.failure


if __name__ == "__main__":
    main(globals())
