"""Run by each rank of a real gloo group: `RANK WORLD_SIZE FOLDER SCENARIO...`.

Each scenario leaves its traceback, or nothing, in FOLDER/results.
"""

import os
import pickle
import sys
import traceback
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel

from ftd.protocol.snapshots import rank_file
from tests.trainer_hooks.state.containers import Schedulers, mixed
from tests.trainer_hooks.state.support import (
    Holder,
    assert_same,
    merged,
    network,
    restore,
    save,
    take,
    train,
    training_state,
    write_rescued,
)
from tests.versions import torch_is_before
from trainer_hooks.state import PerRank, Place, Snapshotter, StateError

STYLES = ["plain", "fsdp", "hsdp", "fsdp_tp", "columns"]


def place():
    return Place(dist.get_rank(), dist.get_world_size(), dist.get_rank() % 2, host_size())


def host_size():
    return min(2, dist.get_world_size() - dist.get_rank() // 2 * 2)


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def build(style, seed, optimizer=torch.optim.Adam):
    """The sizes leave uneven shards, and the last layer empty ones."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(12, 10), nn.Tanh(), nn.Linear(10, 7), nn.LayerNorm(7), nn.Linear(7, 1)
    ).double()
    world_size = dist.get_world_size() if style != "plain" else 1
    if style == "fsdp":
        fully_shard(model, mesh=mesh_of(dp=world_size))
    elif style == "columns":
        fully_shard(
            model,
            mesh=mesh_of(dp=world_size),
            shard_placement_fn=lambda p: Shard(1) if p.shape == (10, 12) else None,
        )
    elif style == "hsdp":
        fully_shard(model, mesh=mesh_of(copies=2, dp=world_size // 2))
    elif style == "fsdp_tp":
        mesh = mesh_of(dp=world_size // 2, tp=2)
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
    shadow = Holder([parameter.detach().clone().mul_(2) for parameter in model.parameters()])
    return {"model": model, "optimizer": optimizer(model.parameters()), "shadow": shadow}


def advance(state, steps):
    for step in steps:
        batch = torch.randn(5, 12, generator=torch.Generator().manual_seed(step))
        state["model"](batch.double()).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


def full_tensor(tensor):
    """Older releases gather the rows of an uneven FSDP2 shard of a TP shard in the wrong order."""
    if not (torch_is_before("2.10") and isinstance(tensor.placements[0], _StridedShard)):
        return tensor.full_tensor()
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, tensor.to_local())
    return torch.cat([shards[rank] for rank in tensor.device_mesh.mesh.T.flatten()])


def whole(state):
    tree = {name: entry.state_dict() for name, entry in state.items()}
    del tree["optimizer"]["param_groups"]
    return torch.utils._pytree.tree_map_only(DTensor, full_tensor, tree)


def shards_are_undone_and_reloaded(folder):
    def addresses():
        return [s["exp_avg"].to_local().data_ptr() for s in state["optimizer"].state.values()]

    state = build("hsdp", 0)
    with closing(Snapshotter(state, place(), in_place=True)) as snapshotter:
        for step in range(3):
            snapshotter.boundary(step)
            state["model"](torch.ones(5, 12).double()).sum().backward()
            state["shadow"].value[0].add_(1)
            assert snapshotter.undo(), snapshotter.why_not_undone
            advance(state, [step])
        assert_at_step(state, 3)
        snapshotter.boundary(3)
        sources, before = [None] * dist.get_world_size(), addresses()
        dist.all_gather_object(sources, take(snapshotter, 3))
        with torch.no_grad():
            state["model"][0].weight.add_(1)
        assert not snapshotter.undo()
        advance(state, [3])
        snapshotter.move(place())
        snapshotter.restore(merged(sources))
        assert addresses() == before
        assert_at_step(advance(state, [3]), 4)


def assert_at_step(state, steps, optimizer=torch.optim.Adam):
    replay = advance(build("plain", 0, optimizer), range(steps))
    torch.testing.assert_close(whole(state), whole(replay), rtol=0, atol=1e-9)


def gather(source):
    sources = [None] * dist.get_world_size()
    dist.all_gather_object(sources, source)
    return merged(sources[::-1])


def saved(folder, style):
    return pickle.loads((folder / style).read_bytes())


def save_each_style(folder):
    for style in STYLES:
        source = gather(save(advance(build(style, 0), range(2)), place(), step=2))
        assert source.layout.sharded == (style != "plain")
        if dist.get_rank() == 0:
            (folder / style).write_bytes(pickle.dumps(source))
    dist.barrier()


def reshard(folder):
    targets = STYLES if dist.get_world_size() % 2 == 0 else ["plain", "fsdp", "columns"]
    for before in STYLES:
        reference = whole(restore(build("plain", 1), saved(folder, before), place()))
        for after in targets:
            state = restore(build(after, 1), saved(folder, before), place())
            assert_same(whole(state), reference)
            assert_at_step(advance(state, [2]), 3)


def with_containers(style, seed, steps=()):
    state = build(style, seed, mixed)
    state["scheduler"] = Schedulers(state["optimizer"], lambda step: 1 / (1 + step))
    return advance_containers(state, steps)


def advance_containers(state, steps):
    for step in steps:
        advance(state, [step])["scheduler"].step()
    return state


def save_containers(folder):
    source = gather(save(with_containers("fsdp_tp", 0, range(2)), place(), step=2))
    if dist.get_rank() == 0:
        (folder / "containers").write_bytes(pickle.dumps(source))
    dist.barrier()


def containers_reshard(folder):
    state = restore(with_containers("fsdp", 1), saved(folder, "containers"), place())
    pair = advance_containers(state, [2, 3]), with_containers("plain", 0, range(4))
    trees = [{name: entry.state_dict() for name, entry in each.items()} for each in pair]
    trees = torch.utils._pytree.tree_map_only(DTensor, full_tensor, trees)
    for tree in trees:
        tree["optimizer"] = {k: v for k, v in tree["optimizer"].items() if v is not None}
    torch.testing.assert_close(*trees, rtol=0, atol=1e-9)


def own_file_suffices(folder):
    source = saved(folder, "fsdp")
    restore(build("fsdp", 1), source, place())
    read = {name for name, _ in source.reads if name.startswith("rank-")}
    assert read == {rank_file(dist.get_rank())}


def replicas_are_saved_once(folder):
    def elements(style):
        files = map(safetensors.torch.load, saved(folder, style).files.values())
        return sum(t.numel() for file in files for k, t in file.items() if not k.startswith("ftd"))

    assert elements("hsdp") == elements("plain")


def only_needed_ranges_are_read(_):
    data = torch.arange(8 << 20, dtype=torch.int32).view(1024, -1)
    source = gather(save({"x": Holder(data)}, place()))
    mesh = mesh_of(dp=dist.get_world_size())
    state = {"x": Holder(distribute_tensor(torch.zeros_like(data), mesh, [Shard(0)]))}
    restore(state, source, place())
    assert state["x"].value.to_local().equal(data.chunk(mesh.size())[dist.get_rank()])
    assert sum(size for _, size in source.reads) < data.nbytes / mesh.size() + (3 << 20)


def a_missing_shard_is_refused(folder):
    source = saved(folder, "fsdp")
    del source.files[rank_file(1)]
    with pytest.raises(StateError, match=r"model\.0\.weight: the checkpoint lacks 36 of the 120"):
        restore(build("plain", 1), source, place())


def factored_state_reshards(_):
    adafactor = torch.optim.Adafactor
    source = gather(save(advance(build("plain", 0, adafactor), range(2)), place()))
    sharded = restore(build("fsdp", 1, adafactor), source, place())
    again = restore(build("fsdp", 2, adafactor), gather(save(sharded, place())), place())
    assert_at_step(again, 2, adafactor)


def odd_dtensors_are_refused(_):
    mesh = mesh_of(dp=dist.get_world_size())
    for placement, message in [
        (Partial(), "placed as"),
        (_StridedShard(0, split_factor=2), "gaps"),
    ]:
        with pytest.raises(StateError, match=f"x.value: .*{message}"):
            save({"x": Holder(DTensor.from_local(torch.ones(4), mesh, [placement]))}, place())
    with pytest.raises(StateError, match="cannot be PerRank"):
        save(
            {"x": PerRank(Holder(DTensor.from_local(torch.ones(4), mesh, [Replicate()])))}, place()
        )
    odd = distribute_tensor(torch.ones(17), mesh, [Shard(0)])
    source = gather(save(build("fsdp", 0), place()))
    made_later = restore({**build("fsdp", 1), "shadow": Holder()}, source, place())
    assert_same(whole(made_later), whole(build("fsdp", 0)))
    source = gather(save({**build("fsdp", 0), "x": Holder(odd)}, place()))
    with pytest.raises(StateError, match=r"x\.value was saved as a DTensor"):
        restore({**build("fsdp", 0), "x": Holder()}, source, place())
    with closing(Snapshotter(build("fsdp", 0), place(), rescue=True)) as snapshotter:
        assert not snapshotter.can_rescue


def computed_shards_are_restored_or_refused(_):
    """Even shards, whose shapes cannot show that their placements are wrong."""
    mesh = mesh_of(dp=2, tp=2)
    torch.manual_seed(0)
    layer = nn.Linear(3, 8)
    expected = 2 * layer.weight.detach()
    fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    state = {"x": Holder(2 * layer.weight.detach())}
    if torch_is_before("2.10"):
        assert not state["x"].value.full_tensor().equal(expected)
        with pytest.raises(StateError, match=r"x\.value: .* cannot be trusted"):
            save(state, place())
    else:
        restored = restore({"x": Holder(torch.zeros(8, 3))}, gather(save(state, place())), place())
        assert restored["x"].value.equal(expected)


def stock_dcp_reshards(folder):
    for style in STYLES:
        if dist.get_rank() == 0:
            (folder / f"{style}-files").mkdir()
            saved(folder, style).write_to(folder / f"{style}-files")
        dist.barrier()
        state = build("fsdp", 1)
        reader = dcp.HuggingFaceStorageReader(str(folder / f"{style}-files"))
        dcp.load({"model": state["model"].state_dict()}, storage_reader=reader)
        expected = restore(build("plain", 1), saved(folder, style), place())
        assert_same(whole(state)["model"], whole(expected)["model"])


def ddp_state():
    model = network()
    model.register_buffer("table", torch.zeros(50_000))
    state = training_state(model=DistributedDataParallel(model))
    torch.manual_seed(dist.get_rank() + int(torch.randint(1 << 30, ())))
    return state


def ddp_continues(_):
    first = ddp_state()
    train(first, 2)
    own = save(first, place())
    keys = safetensors.torch.load(own.files[rank_file(dist.get_rank())])
    assert (f"ftd.rank{dist.get_rank()}.model.table" in keys) == (dist.get_rank() == 0)
    sources = [None] * dist.get_world_size()
    dist.all_gather_object(sources, own)
    train(first)
    # With the shared parts of the last host, whose buffers are not rank 0's.
    second = restore(ddp_state(), merged(sources), place())
    train(second)
    torch.testing.assert_close(second["model"].state_dict(), first["model"].state_dict())
    assert_same(dict(second["model"].named_buffers()), dict(first["model"].named_buffers()))


def survivors_rescue_the_last_step(_):
    """Ends the group, so it runs last."""
    state = ddp_state()
    snapshotter = Snapshotter(state, place())
    train(state, 3)
    snapshotter.boundary(3)
    expected = take(snapshotter)
    if dist.get_rank() == dist.get_world_size() - 1:
        return
    with pytest.raises(RuntimeError):
        state["model"](torch.randn(6, 4)).sum().backward()
    assert write_rescued(snapshotter.freeze(0), place().local_rank).files == expected.files


def main(rank, world_size, folder, *scenarios):
    folder = Path(folder)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/group-of-{world_size}",
        rank=int(rank),
        world_size=int(world_size),
        timeout=timedelta(seconds=60),
    )
    for name in scenarios:
        result = folder / "results" / f"{name}-{world_size}-{rank}"
        try:
            globals()[name](folder)
        except BaseException:
            result.write_text(traceback.format_exc())
            os._exit(1)
        result.write_text("")
    if "survivors_rescue_the_last_step" not in scenarios:
        dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
