"""What test_groups.py runs on real gloo ranks."""

import atexit
import copy
import gc
import os
import random
import signal
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from ftd.protocol.failures import describe
from ftd.protocol.job.progress import WAITS_FOR_PEERS
from tests.trainer_hooks.in_place import nccl_scenarios
from tests.trainer_hooks.in_place.group_rig import contact, main, scenario, until
from trainer_hooks import internals
from trainer_hooks.in_place import world as worlds
from trainer_hooks.in_place.stores import TcpRendezvous
from trainer_hooks.in_place.world import Handle, Interrupted, OnFailure
from trainer_hooks.monitoring.breaker import CircuitBreaker
from trainer_hooks.monitoring.collective_timer import CollectiveTimer
from trainer_hooks.monitoring.stall_sampler import StallSampler, _collective_counts
from trainer_hooks.monitoring.stopwatch import WAITING

# gloo ends a wait for a message that broke off halfway only at the group's timeout.
SLEEPERS_WAKE = timedelta(seconds=10)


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

    name, operators = world.group_name, torch.ops._c10d_functional
    operators.all_gather_into_tensor_out(mine, size, name, out=(gathered := torch.empty(size)))
    assert operators.wait_tensor(gathered).tolist() == ranks
    assert (
        torch.ops._dtensor.shard_dim_alltoall(whole[None], 0, 1, name).tolist() == [[rank]] * size
    )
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


@scenario(3, generations=3, exits=True)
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


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, inputs):
        return self.second(self.first(inputs).tanh())


@scenario(3, generations=1, killed=[2])
def a_failure_does_what_the_mode_says(rig):
    world, plain = rig.start(), Small()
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


@scenario(3, generations=1)
def a_thawed_peer_writes_nothing(rig):
    world = rig.start()
    tensor, received = torch.ones(1 << 18), torch.zeros(3)
    rig.meet()
    if rig.me == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
        dist.all_reduce(tensor)
        dist.send(torch.ones(3), 0)
        rig.meet()
        return
    until(lambda: rig.is_frozen(2))
    # With its connections left whole, the old collective does run to its end.
    old, cut = dist.group.WORLD.communicators["gloo"], threading.Event()
    old._cut = lambda connections: cut.wait()
    work = dist.all_reduce(tensor, async_op=True)
    (staged,) = old._pending.values()
    threading.Timer(0.05, world.abort, ["a peer is frozen"]).start()
    with pytest.raises(dist.DistNetworkError, match="a peer is frozen"):
        dist.recv(received, 2) if rig.me == 0 else work.wait()
    rig.connect(0, (0, 1))
    assert total() == 2
    if rig.me == 0:
        os.kill(rig.pids[2], signal.SIGCONT)
    until(lambda: not old._busy)
    assert (staged.copy_of(tensor) == 3).all()
    assert (tensor == 1).all() and not received.any()
    rig.meet()
    cut.set()


def resources():
    """Returns this process's threads, descriptors and megabytes."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), pages >> 8


def is_within(threads, descriptors, megabytes):
    now = resources()
    return now[0] <= threads and now[1] <= descriptors and now[2] <= megabytes + 4


ROUNDS, KILLED, ELEMENTS = 50, range(3, 8), 1 << 15


@scenario(8, generations=ROUNDS + 2, killed=KILLED)
def fifty_recoveries_leave_nothing_behind(rig):
    """Processes 0 and 1 live through it all. In each round a third is frozen, killed or aborted."""
    world = rig.start(size=3, rank=min(rig.me, 2), stands_by=True, timeout=SLEEPERS_WAKE)
    victims = [KILLED[n // 10 % 5] if n % 10 == 5 else 2 for n in range(ROUNDS)]
    tensor, dice, before = torch.ones(ELEMENTS), random.Random(rig.me), None
    for number, victim in enumerate(victims):
        if rig.me not in (0, 1, victim):
            continue
        until(lambda: rig.flags[0] >= number or rig.me < 2, patience=4)  # noqa: B023
        rig.connect(number, (0, 1, victim) if number % 2 else (victim, 1, 0))
        assert total() == 3

        def strike(number=number, victim=victim):
            if rig.me == 0:
                time.sleep(dice.uniform(0, 0.01))
                if victim != 2 or number % 2:
                    os.kill(rig.pids[victim], signal.SIGSTOP if victim == 2 else signal.SIGKILL)
                rig.flags[3] = number + 1
            until(lambda: rig.flags[3] > number)
            world.abort("an order to park")

        if rig.me == 0:
            until(lambda: rig.flags[1] == rig.flags[2] == number + 1)  # noqa: B023
        else:
            rig.flags[min(rig.me, 2)] = number + 1
        (striker := threading.Thread(target=strike)).start()
        with pytest.raises(dist.DistNetworkError):
            while True:
                dist.all_reduce(tensor.fill_(1))
                assert (tensor == 3).all()
        assert (tensor == 1).all()
        striker.join()
        if rig.me == 0:
            os.kill(rig.pids[2], signal.SIGCONT)
        if rig.me < 2 and number in (4, ROUNDS - 1):
            until(lambda: all(each.released.is_set() for each in world._communicators), "gloo")
            rig.meet(0, 1)
            rig.connect(ROUNDS + (number > 4), (0, 1))
            assert total() == 2 and world.commit(0)
            # The server's thread waits there once it has opened all that it will.
            until(lambda: rig.me or world._server.stop._cond._waiters)
            before = before or resources()
            until(partial(is_within, *before), "the old threads, descriptors and memory to go")
            rig.meet(0, 1)
        if rig.me == 0:
            rig.flags[0] = number + 1


@scenario(3, generations=3)
def a_stuck_connect_is_cut_short(rig):
    world = rig.start()

    def check_cut_short(is_stuck):
        stuck = list(world._open())
        until(is_stuck)
        threading.Timer(0.05, world.abort, ["enough"]).start()
        with pytest.raises(dist.DistNetworkError):
            total()
        until(lambda: all(each.released.is_set() for each in stuck), "their release")

    rig.meet()
    if rig.me == 2:  # it publishes its addresses, and freezes before it connects to any peer
        TcpRendezvous.wait = lambda *_: (signal.raise_signal(signal.SIGSTOP), 1 / 0)
    rig.connect(0, (0, 1, 2))
    if rig.me != 2:
        store = dist.group.WORLD.communicators["gloo"].link.store
        check_cut_short(lambda: rig.is_frozen(2) and len(store.read) == 3)
        rig.world.connect(rig.me, 2, rig.addresses[1], None)  # nobody answers at this store
        check_cut_short(lambda: True)
    rig.meet(0, 1)
    if rig.me == 0:
        os.kill(rig.pids[2], signal.SIGCONT)
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        rig.connect(2, (0, 1))  # the peer never comes
        with pytest.raises(dist.DistNetworkError, match="timed out"):
            total()
    rig.meet()


@scenario(5, generations=1)
def the_barrier_waits_for_every_rank(rig):
    world = rig.start()
    for late in range(5):
        if rig.me == late:
            until(lambda: sum(rig.flags[:5]) == 5 * late + 4)  # noqa: B023
        rig.flags[rig.me] += 1
        assert world.commit(-late) and min(rig.flags[:5]) > late
        with pytest.raises(RuntimeError, match="disagree"):
            world.commit(rig.me == late)
    # It has no place among the script's collectives.
    value = torch.ones(1)
    work = dist.all_reduce(value, async_op=True) if rig.me else None
    assert world.commit(0)
    work.wait() if work else dist.all_reduce(value)
    assert value == 5
    rig.meet()
    world.has_junk = rig.me == 3
    assert not world.commit(0) and world.failure and world.has_junk == (rig.me == 3)


@scenario(2, generations=1)
def private_copies_last_while_each_step_uses_them(rig):
    world = rig.start()
    free = dist.group.WORLD.communicators["gloo"]._buffers._free
    dist.all_reduce(torch.ones(1 << 16))
    assert world.confirm() and world.confirm() and world.commit(0) and world.confirm()
    assert any(free.values())
    assert world.commit(1) and not free


@scenario(6, generations=3)
def a_spare_takes_any_rank_of_a_mesh(rig):
    is_spare, played = rig.me >= 4, []
    world = rig.start(size=4, rank=2 + rig.me % 2 if is_spare else None, stands_by=is_spare)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    across, within, side = mesh.get_group(0), mesh.get_group(1), dist.new_group(backend="cpu:gloo")
    world.player = lambda shown: shown.outputs[0].fill_(40)
    world.observer = lambda shown: played.append((shown.name, shown.group, shown.outputs[0].item()))
    assert total(10, side) == 40
    assert played == ([] if is_spare else [("allreduce", side, 40)])
    world.observer = None
    geometry = world.geometry([within])
    assert geometry[:3] == (2, True, 0) and world.geometry([across])[:3] == (4, False, 0)
    for generation, order in enumerate([(3, 2), (5, 4, 1, 0, 2, 3)]):
        rig.meet()
        if rig.me not in order:
            continue
        rig.connect(generation, order)
        rank, size = order.index(rig.me), len(order)
        later = [dist.new_group([first, first + 1]) for first in range(0, size, 2)][rank // 2]
        block = [rank - rank % 2, rank - rank % 2 + 1]
        groups = {across: range(rank % 2, size, 2), within: block, side: range(size), later: block}
        for group, ranks in groups.items():
            assert dist.get_process_group_ranks(group) == list(ranks)
            assert group.rank() == dist.get_rank(group) == ranks.index(rank)
            assert total(2**rank, group) == sum(2**peer for peer in ranks)
        dist.destroy_process_group(later)
        assert world.geometry([within]) == geometry
    dist.all_gather_object(seen := [None] * 3, _collective_counts()[1], across)
    assert len(set(seen)) == 1
    dist.new_group([0, 2])
    assert world.geometry([within]).pinned == 3
    rig.meet()


@scenario(2, generations=2)
def compiled_code_goes_on(rig):
    world, plain, graphs = rig.start(), Small(), []

    def backend(graph, inputs):
        graphs.append(dist.get_rank())  # as the compiler's logs do
        return graph

    ddp = torch.compile(DistributedDataParallel(copy.deepcopy(plain)), backend=backend)
    sharded = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (2,)))
    sharded, side = torch.compile(sharded, backend=backend), dist.new_group()

    @torch.compile(backend=backend, fullgraph=True)
    def summed(tensor):
        dist.all_reduce(tensor := tensor + 1)
        dist.all_reduce(tensor, group=side)
        return tensor

    def check():
        check_mean(ddp, plain)
        assert summed(torch.ones(1)) == 8 and world.commit(0)
        return [g.full_tensor().tolist() for g in gradients(sharded, rig.me)], len(graphs)

    check()
    before = check()
    rig.meet()
    world.abort("a test")
    rig.connect(0, (0, 1))
    assert check() == before and len(graphs) >= 2
    rig.meet()
    if rig.me == 1:
        rig.connect(1, (1,))
        check_mean(ddp, plain)
        assert len(graphs) == before[1]


@scenario(2, generations=1)
def a_compiled_rank_or_size_does_not_go_stale(rig):
    rig.start()
    side = dist.new_group()

    @torch.compile(backend="eager", fullgraph=True)
    def numbers(tensor):
        return tensor * dist.get_world_size(), tensor * side.size(), tensor * dist.get_rank(side)

    assert numbers(torch.ones(1)) == (2, 2, rig.me)
    rig.meet()
    if rig.me == 1:
        rig.connect(0, (1,))
        assert numbers(torch.ones(1)) == (1, 1, 0)


@scenario(2)
def the_monitors_see_a_wait_in_a_handle(rig):
    world, parts = rig.start(), []
    stopwatch = SimpleNamespace(breaker=CircuitBreaker(0, ""))
    stopwatch.switch, stopwatch.resume = lambda part: parts.append(part), lambda part: None
    with CollectiveTimer(stopwatch, [], cuda=False) as timer:
        assert total() == 2 and world.commit(0)
    assert parts == [WAITING, WAITING] and not timer._lacking
    assert _collective_counts() == (("0", 2),)
    if rig.me == 1:
        until(lambda: rig.flags[0])
    else:
        sampler = StallSampler(0, None)

        def watch():
            until(lambda: any("in_place/works.py" in frame for frame in sampler._frames()))
            until(lambda: sampler._waits_for(sampler._frames()) == WAITS_FOR_PEERS)
            rig.flags[0] = 1

        threading.Thread(target=watch).start()
    assert total() == 2


@scenario(2, exits=True)
def a_process_exits_with_a_collective_under_way(rig):
    rig.start()
    if not (child := os.fork()):  # its exit must leave the shared sockets alone
        atexit._run_exitfuncs()
        os._exit(0)
    os.waitpid(child, 0)
    assert total() == 2
    dist.all_reduce(
        torch.ones(1), group=[dist.new_group(), dist.new_group()][rig.me], async_op=True
    )
    rig.meet()


@scenario(1)
def what_cannot_be_replaced_stays_stock(rig):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 - registers a backend

    world = rig.start(backend=None)
    assert isinstance(dist.group.WORLD, Handle) and total() == 1 and not world.obstacle
    assert not isinstance(dist.new_group(backend="fake"), Handle)
    assert world.obstacle == "the script uses the fake backend"
    nccl = dist.group.WORLD.request._replace(backends={"cpu": "gloo", "cuda": "nccl"})
    assert world.make_group(nccl) is None and "--in-place-nccl" in world._objection(nccl)
    dist.destroy_process_group()

    world.obstacle, os.environ["TORCH_GLOO_LAZY_INIT"] = "", "1"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    del os.environ["TORCH_GLOO_LAZY_INIT"]
    assert type(dist.group.WORLD) is type(dist.new_group()) is dist.ProcessGroup
    assert total() == 1 and "TORCH_GLOO_LAZY_INIT" in world.obstacle

    worlds._world = None
    assert "before ftd" in worlds.install(contact(0, 1)).obstacle
    dist.destroy_process_group()
    worlds._world, dist.distributed_c10d._new_process_group_helper = None, lambda size: None
    assert "does not know" in worlds.install(contact(0, 1)).obstacle


@scenario(4, generations=1)
def split_groups_are_axes(rig):
    world = rig.start()
    pairs = dist.split_group(split_ranks=[[0, 1], [2, 3]])
    assert total(rig.me, pairs) == (1, 5)[rig.me // 2]
    assert world.geometry([pairs])[:3] == (2, True, 0)
    rig.meet()
    rig.connect(0, (3, 0, 1, 2))
    assert total(rig.me, pairs) == 3
    alone = dist.split_group(pairs, split_ranks=[[0], [1]])
    assert total(rig.me, alone) == rig.me and world.geometry([pairs]).pinned >= 2
    rig.meet()


if __name__ == "__main__":
    import torch._dynamo  # once, and not in each rank

    main(globals() | vars(nccl_scenarios))
