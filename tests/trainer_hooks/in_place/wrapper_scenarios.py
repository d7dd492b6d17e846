"""Run as `FOLDER [SCENARIO...]`. Each leaves its tracebacks, or nothing, in its `report`."""

import copy
import gc
import inspect
import os
import pickle
import sys
import weakref
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from tests.trainer_hooks.in_place.wrapper_rig import Block, Job, Net, batch, run, whole
from tests.versions import torch_is_before
from trainer_hooks.in_place import internals
from trainer_hooks.in_place.wrappers.heap import Heap
from trainer_hooks.in_place.wrappers.wrappers import CannotFollow, Wrappers
from trainer_hooks.state.entries.inventory import Inventory

SCENARIOS = {}
SMALL_BUCKETS = {"bucket_cap_mb": 300 / 2**20}


def scenario(size, standbys=0, set_up_as=None, cases=None):
    def register(function):
        for case, value in (cases or {"": None}).items():
            body = partial(function, case=value) if cases else function
            name = f"{function.__name__}-{case}".rstrip("-")
            SCENARIOS[name] = partial(run, body, size=size, standbys=standbys, set_up_as=set_up_as)

    return register


def ddp_job(process, spare=False, prepare=None, tolerance=1e-12, **options):
    net, replay = Net(spare), Net(spare)
    ddp = DistributedDataParallel(net, **SMALL_BUCKETS, **options)
    if prepare:
        prepare(ddp, replay)
    return Job(process, net, ddp, replay, tolerance=tolerance)


def halving_hook(group, bucket):
    """Gives half of the average, so that a hook that goes missing shows."""
    bucket.buffer().mul_(0.5)
    return default_hooks.allreduce_hook(group, bucket)


def with_hook(ddp, replay):
    ddp.register_comm_hook(ddp.process_group, halving_hook)
    for parameter in replay.parameters():
        parameter.register_hook(lambda gradient: gradient / 2)


def freeze_late(ddp, replay):
    for net in (ddp.module, replay):
        net.first.requires_grad_(False)


DDP_CASES = {
    "views": {"gradient_as_bucket_view": True, "prepare": with_hook},
    "unused": {"find_unused_parameters": True, "spare": True, "prepare": freeze_late},
    "static": {"static_graph": True, "spare": True},
}


@scenario(3, standbys=1, set_up_as=(4, 5), cases=DDP_CASES)
def ddp_shrinks_and_grows(process, case):
    job = ddp_job(process, **case)
    job.train(4)
    assert len(internals.ddp.bucket_layout(job.model)) > 2 or not process.is_member
    reducer = weakref.ref(job.model.reducer)
    job.spoil(0)
    job.change([1, 2])
    job.train(2)
    assert reducer() is job.model.reducer
    job.change([3, 1, 2, 0])
    assert reducer() is None
    job.train(4)
    assert len(set(job.gathered(job.survey.fingerprint))) == 1
    job.change([2])
    job.train()
    job.change([2, 3])
    job.train(3)


@scenario(3, cases={case: DDP_CASES[case] for case in ("views", "unused", "static")})
def ddp_is_left_within_a_step(process, case):
    job = ddp_job(process, **case)
    job.train()
    # Each of these faults falls on the broadcast that orders the buckets, for one of the cases.
    for steps in (1, 2):
        job.change([0, 1, 2], reloads=True)
        job.train(steps)
        job.spoil(0)
        job.change([0, 1, 2])
    job.train(3)

    def between_micro_batches():
        with job.model.no_sync():
            job.loss(0).backward()
        job.model.require_backward_grad_sync = False
        if job.net.unused and not job.model.static_graph:
            job.net.unused.bias.sum().backward()  # marks it as used

    def evaluating():
        with torch.no_grad():
            job.loss(0)

    stops = [between_micro_batches, lambda: job.loss(0), evaluating]
    for _ in range(3):
        stops.append(stops.pop(0))
        stops[process.number]()
        reducer, token = job.model.reducer, job.wrappers.token()
        job.change([0, 1, 2])
        job.train(2)
        assert (job.model.reducer, job.wrappers.token()) == (reducer, token)


@scenario(2)
def ddp_keeps_its_buckets_and_renews_without_a_leak(process):
    net = Net()
    net.first.requires_grad_(False)
    ddp = DistributedDataParallel(net, **SMALL_BUCKETS, gradient_as_bucket_view=True)
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    wrappers = Wrappers(Inventory({}))
    assert not wrappers.survey().obstacle

    def step():
        net.zero_grad()
        with torch.autocast("cpu"):
            ddp(batch(0, process.number, 0)).sum().backward()
        token = wrappers.token()
        assert process.world.commit(token)
        wrappers.step_ends()
        assert torch.equal(net.last.weight.grad, net.last.weight.grad.half().double())
        return token

    assert step() != step() == step()
    bucket = net.last.weight.grad
    process.regroup([0, 1])
    wrappers.follow(renew=False)
    step()
    assert net.last.weight.grad.data_ptr() == bucket.data_ptr()

    def held():
        gc.collect()
        return len(gc.get_objects())

    reducers, before = weakref.WeakSet(), held()
    for _ in range(50):
        wrappers.follow(renew=True)
        reducers.add(ddp.reducer)
        step()
    assert len(reducers) == 1 and held() - before < 50


@scenario(2, standbys=1)
def ddp_with_sparse_gradients(process):
    net = nn.Sequential(nn.Embedding(3, 1, sparse=True), nn.Linear(1, 1, bias=False))
    nn.init.ones_(net[1].weight)
    ddp, wrappers = DistributedDataParallel(net), Wrappers(Inventory({}))
    assert not wrappers.survey().obstacle
    for members, renew in (([0, 1], False), ([2, 1], True), ([1], False)):
        process.regroup(members)
        if process.is_member:
            wrappers.follow(renew)
            for _ in range(2):
                net.zero_grad()
                ddp(torch.tensor(process.number)).sum().backward()
                assert process.world.commit(wrappers.token())
                wrappers.step_ends()
                expected = [(row in members) / len(members) for row in range(3)]
                assert net[0].weight.grad.to_dense().flatten().tolist() == expected
            ddp(torch.tensor(0))


@scenario(2, standbys=1, cases={"outside": True, "inside": False})
def compiled_ddp_does_not_recompile(process, case):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 100  # so that Dynamo cuts the graph at the buckets
    net = Net()
    wrap, compiled = partial(DistributedDataParallel, **SMALL_BUCKETS), compile_quickly
    job = Job(process, net, compiled(wrap(net)) if case else wrap(compiled(net)), Net())
    job.train(3)
    graphs = compilations()
    assert graphs[0] or not process.is_member
    for members in ([1], [2, 0, 1]):
        job.change(members)
        job.train(3)
    assert compilations() == graphs or process.number == 2, (compilations(), graphs)


def compile_quickly(module):
    return torch.compile(module, backend="eager")


def compilations():
    return counters["stats"]["unique_graphs"], counters["frames"]["total"]


def sharded_job(process, mesh, compiles=False, clips=False, **options):
    net = Net()
    if compiles:
        net.block.compile(backend="eager")
    fully_shard(net.block, mesh=mesh, **options)
    fully_shard(net, mesh=mesh, **options)
    # Older releases add the 1e-6 in clip_grad_norm_ to each shard's part of the norm.
    tolerance = 1e-6 if clips and torch_is_before("2.10") else 1e-12
    return Job(process, net, net, Net(), clips=clips, tolerance=tolerance)


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


@scenario(4, standbys=2, set_up_as=(5, 6))
def hsdp_drops_and_gains_replicas(process):
    mesh = mesh_of(copies=dist.get_world_size() // 2, shards=2)
    copies, shards, flat = mesh["copies"], mesh["shards"], mesh._flatten("all")
    by_mesh = {mesh: "found"}
    job = sharded_job(process, mesh, compiles=True, clips=True)

    def check_meshes():
        rank, size = dist.get_rank(), dist.get_world_size()
        assert mesh.mesh.tolist() == torch.arange(size).view(-1, 2).tolist()
        assert list(mesh.get_coordinate()) == [rank // 2, rank % 2] and by_mesh[mesh]
        assert copies.mesh.tolist() == list(range(rank % 2, size, 2)) and copies == mesh["copies"]
        assert list(shards.get_coordinate()) == [rank % 2] and shards == mesh["shards"]
        assert (flat.size(), flat.get_local_rank()) == (size, rank)
        # The same operations at each size, so that a stale cache would answer.
        rows = distribute_tensor(torch.arange(12.0), flat, [Replicate()], src_data_rank=None)
        rows = rows.redistribute(flat, [Shard(0)])
        assert rows.view(12, 1).full_tensor().flatten().tolist() == list(range(12))
        ones = DTensor.from_local(torch.ones(()), mesh, [Partial(), Partial()])
        assert ones.full_tensor() == size

    job.train(2)
    graphs = compilations()
    assert job.survey.sharded == [mesh.get_group("shards")]
    job.spoil(0)
    # The first standby takes the first place in a block, though it set up in the second.
    for members in ([2, 3], [4, 5, 2, 3, 0, 1]):
        job.change(members)
        job.train()
        if process.is_member:
            check_meshes()
            assert len(set(job.gathered(job.survey.fingerprint))) == 1
    assert compilations() == graphs or process.number > 3


@scenario(3, standbys=1)
def fsdp_takes_a_spare_in_any_place(process):
    job = sharded_job(process, mesh=None, clips=True)
    job.train(2)
    job.spoil(0)
    for members in ([3, 1, 2], [1, 2, 3]):
        twin = job.net.first.weight.detach()
        job.change(members, reloads=True)
        assert twin.to_local().shape == job.net.first.weight.to_local().shape
        del twin  # before torch 2.10, a load gives an uneven shard other memory
        job.train()
    job.process.regroup([1, 2])
    if process.is_member:
        with pytest.raises(CannotFollow, match="over 3 ranks cannot be sharded over 2"):
            job.wrappers.follow(renew=True)


@scenario(4)
def fsdp_moves_what_it_reshards_to_fewer_ranks(process):
    job = sharded_job(process, None, reshard_after_forward=2)
    job.train()
    job.loss(0)
    job.change([3, 2, 1, 0], reloads=True)
    job.train()


@scenario(4)
def fsdp_is_left_within_a_step(process):
    job = sharded_job(process, mesh_of(copies=2, shards=2))
    job.train()

    def between_micro_batches():
        job.net.set_is_last_backward(False)
        job.net.set_reshard_after_backward(False)
        with job.unsynced():
            job.loss(0).backward()

    def before_the_all_reduce():
        job.net.set_requires_all_reduce(False)
        job.loss(0).backward()

    for stop in (between_micro_batches, before_the_all_reduce, lambda: job.loss(0)):
        stop()
        job.change([0, 1, 2, 3])
        job.train()


@scenario(2)
def fsdp_forgets_gradients_that_it_keeps_in_another_precision(process):
    policy = MixedPrecisionPolicy(param_dtype=torch.float32, reduce_dtype=torch.float64)
    job = sharded_job(process, None, mp_policy=policy)
    job.tolerance = 1e-5
    job.train()
    with job.unsynced():
        job.loss(0).backward()
    job.change([1, 0], reloads=True)
    job.train()


@scenario(4, standbys=1)
def tensor_parallelism_follows_within_its_block(process):
    mesh, net = mesh_of(copies=2, shards=1, tp=2), Net()
    parallelize_module(net.block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(net, mesh=mesh["copies", "shards"])
    job = Job(process, net, net, Net(), sharing=2)
    job.train()
    compiled = compile_quickly(lambda x: 2 * x)
    compiled(torch.ones(1))
    for members, reloads in (([2, 3], False), ([4, 1, 3, 2], True)):
        job.change(members, reloads)
        job.train()
    # A graph may have a coordinate in it, so those who have another place compile anew.
    compiled(torch.ones(1))
    assert compilations()[0] == 1 + (process.number in (2, 3, 4))


@scenario(2)
def a_shard_outside_the_state_cannot_move(process):
    job = sharded_job(process, None)
    teacher = fully_shard(Block())
    gc.freeze()  # hides it from a plain search
    job.train()
    job.change([0, 1])
    with pytest.raises(CannotFollow, match="is not in the state"):
        job.change([1, 0], reloads=True)
    assert teacher


@scenario(2)
def a_leftover_shard_stops_no_move_but_cannot_be_used_after_it(process):
    job = sharded_job(process, None)
    loaded = next(job.model.parameters()).detach().clone()
    job.train()
    for members in ([1, 0], [0, 1]):
        job.change(members, reloads=True)
        job.train()
    for use in (lambda: loaded + 1, loaded.full_tensor, loaded.to_local):
        with pytest.raises(CannotFollow, match="that the script uses is not in the state"):
            use()


@scenario(3)
def samplers_follow(process):
    data = list(range(7))
    shared, unshared = DistributedSampler(data, shuffle=False), DistributedSampler(data, 1, 0)
    wrappers = Wrappers(Inventory({}))
    assert len(list(DataLoader(data, sampler=shared))) == 3 and not wrappers.survey().obstacle
    for members, expected in (([2], [data]), ([2, 0], [[0, 2, 4, 6], [1, 3, 5, 0]])):
        process.regroup(members)
        if process.is_member:
            wrappers.follow(renew=False)
            assert list(shared) == expected[dist.get_rank()] and sorted(unshared) == data


@scenario(1)
def without_a_mesh_the_heap_is_searched_only_for_a_new_class(process):
    kept = [DistributedSampler([1])]
    signature = inspect.signature(DistributedSampler)
    Heap()
    with patch.object(gc, "get_objects", side_effect=AssertionError):
        kept += [DistributedSampler([2]), copy.deepcopy(kept[0]), DistributedSampler([3])]
        kept.pop()
        kept.append(pickle.loads(pickle.dumps(kept[0])))
        assert set(Heap().of(DistributedSampler)) == set(kept)
    assert inspect.signature(DistributedSampler).parameters == signature.parameters

    class Own(DistributedSampler):
        def __new__(cls, data):
            return object.__new__(cls)

    for _ in range(2):
        kept.append(Own([1]))
        assert set(Heap().of(DistributedSampler)) == set(kept)
    tensor = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)))
    assert any(found is tensor for found in Heap().of(torch.Tensor))


def small_ddp(**options):
    return DistributedDataParallel(nn.Linear(2, 2), **options)


def doing(built, action):
    return built, action(built)


@scenario(2)
def obstacles_and_fingerprints(process):
    def survey(built, state=None):
        return Wrappers(Inventory(state or {})).survey()

    power = powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook
    loader = lambda: iter(DataLoader(range(9), sampler=DistributedSampler(range(9))))  # noqa: E731
    hsdp = lambda: fully_shard(Block(), mesh=mesh_of(copies=2, shards=1))  # noqa: E731
    for reason, build in {
        "PowerSGDState": lambda: doing(small_ddp(), lambda d: d.register_comm_hook(*power)),
        "join()": lambda: doing(small_ddp(), lambda d: d.join()),
        "replaced": lambda: doing(
            small_ddp(), lambda d: setattr(d.module, "bias", nn.Parameter(torch.ones(2)))
        ),
        "ZeroRedundancyOptimizer": lambda: ZeroRedundancyOptimizer(
            Block().parameters(), torch.optim.Adam
        ),
        "local SGD": lambda: PeriodicModelAverager(2),
        "PipelineStage": lambda: PipelineStage(Block(), process.number, 2, torch.device("cpu")),
        "divide factor": lambda: doing(hsdp(), lambda m: m.set_gradient_divide_factor(2.0)),
        "within a pass": lambda: doing(loader(), next),
        "cannot change": lambda: DistributedSampler(range(9), 3, 0),
    }.items():
        assert reason in survey(build()).obstacle
    gc.collect()
    surveys = [
        survey(None),
        survey(None, {"model": Block()}),
        survey(None, {"model": Block().double()}),
        survey(small_ddp()),
        survey(small_ddp(find_unused_parameters=True)),
        survey(doing(small_ddp(), lambda d: d.register_comm_hook(None, halving_hook))),
        survey(fully_shard(Block())),
    ]
    assert [each.obstacle for each in surveys] == [""] * len(surveys)
    assert len({each.fingerprint for each in surveys}) == len(surveys)


def main(folder, *names):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # What these import is then imported once, and not in each process.
    compile_quickly(Block())(torch.ones(7))
    torch.optim.AdamW(Block().parameters()).step()
    torch.testing.assert_close(whole(torch.ones(1)), torch.ones(1))
    torch.compiler.reset()
    counters.clear()
    gc.freeze()  # as the launcher does
    for name in names or SCENARIOS:
        (own := Path(folder, name)).mkdir()
        (own / "report").write_text("\n".join(SCENARIOS[name](own)))


if __name__ == "__main__":
    main(*sys.argv[1:])
