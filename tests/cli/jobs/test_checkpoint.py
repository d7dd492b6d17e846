"""`ftd checkpoint verify` and `export`, on checkpoints of real state."""

import copy
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace
from torch import nn

from ftd.protocol.snapshots import BLOCK_BYTES, rank_file, shared_file
from ftd.store import export
from tests.cli.sharded_rank import WORLD_SIZE, whole_state
from tests.cli.stored_jobs import stored_job
from tests.cli.support import ROOT, assert_fails
from tests.store.support import use_environment
from tests.trainer_hooks.state.support import (
    Holder,
    assert_same,
    merged,
    network,
    save,
    train,
    training_state,
)
from trainer_hooks.state import PerRank, Place
from trainer_hooks.state.encoding.files import DTYPE_NAMES

EXPORT = ("checkpoint", "export", "store/lm")
VERIFY = ("checkpoint", "verify", "store/lm")
NO_TORCH = "import sys; sys.modules['torch'] = sys.modules['numpy'] = None"


def load(path):
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return torch.load(path, weights_only=True)


def weights(model):
    return copy.deepcopy(dict(model.state_dict()))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def large():
    return save({"model": nn.Linear(1024, 1024)})


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.cli.sharded_rank"]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, str(rank), folder], cwd=ROOT, env=env)
        for rank in range(WORLD_SIZE)
    ]
    try:
        assert [process.wait(280) for process in ranks] == [0] * WORLD_SIZE
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    return merged([pickle.loads(path.read_bytes()) for path in folder.glob("*.pickle")])


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
async def test_a_model_loads_its_export(shell, job, name):
    state = training_state()
    train(state)
    wanted = weights(state["model"])
    await job.commit(1, save({**state, "model_ema": network()}))
    train(state)
    await job.commit(2, save(state))
    assert "of step 1" in shell.out(*EXPORT, "--step", "1", "--only", "model", name)
    fresh = network()
    fresh.load_state_dict(load(shell.folder / name))
    assert_same(weights(fresh), wanted)


async def test_the_default_is_the_newest_with_flat_keys_and_needs_no_torch(shell, job):
    state = training_state(model=nn.Linear(4, 2, bias=False))
    await job.commit(0, save(state))
    train(state)
    await job.commit(1, save({**state, "mine": PerRank(Holder(torch.ones(3)))}))
    shell.out(*EXPORT, "-o", "all.safetensors", setup=NO_TORCH)
    moments = state["optimizer"].state[state["model"].weight]
    wanted = {f"optimizer.state.weight.{key}": value for key, value in moments.items()}
    wanted["model.weight"] = state["model"].weight.detach()
    assert_same(load(shell.folder / "all.safetensors"), wanted)
    assert_fails(shell.run(*EXPORT, "all.pt", setup=NO_TORCH), "needs PyTorch")


@pytest.mark.parametrize("name", ["odd.safetensors", "odd.pt"])
async def test_every_dtype_and_odd_shapes(shell, job, name):
    tensors = {label: torch.arange(3).to(dtype) for dtype, label in DTYPE_NAMES.items()}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3), "t": torch.randn(2, 3).T}
    commit = await job.commit(1, save({"odd": Holder(tensors)}))
    await export.export_checkpoint(job.store, commit, shell.folder / name, "odd.value")
    assert_same(load(shell.folder / name), tensors)


async def test_buffers_that_differ_between_ranks_are_rank_0s(shell, job):
    models = [nn.BatchNorm1d(3) for _ in range(2)]
    for model in models:
        model(torch.randn(5, 3))
    # The shared files come from the other host.
    hosts = [save({"model": model}, Place(rank, 2, 0, 1)) for rank, model in enumerate(models)]
    commit = await job.commit(1, merged(hosts))
    await export.export_checkpoint(job.store, commit, shell.folder / "m.pt", "model")
    assert_same(load(shell.folder / "m.pt"), weights(models[0]))


async def test_shards_are_merged_also_across_windows(shell, job, shards, monkeypatch):
    commit = await job.commit(1, shards)
    model, tensors = whole_state()
    wanted = {f"model.{key}": value for key, value in weights(model).items()}
    wanted |= {f"extra.value.{key}": value for key, value in tensors.items()}
    shell.out(*EXPORT, "whole.safetensors")
    assert_same(load(shell.folder / "whole.safetensors"), wanted)
    monkeypatch.setattr(export, "WINDOW_BYTES", BLOCK_BYTES)
    await export.export_checkpoint(job.store, commit, shell.folder / "whole.pt")
    assert_same(load(shell.folder / "whole.pt"), wanted)


async def test_shards_that_leave_a_gap_are_refused(shell, job, shards):
    partial = copy.copy(shards)
    partial.files = {name: data for name, data in shards.files.items() if name != rank_file(3)}
    partial.layout = replace(shards.layout, world_size=3)
    await job.commit(1, partial)
    assert_fails(shell.run(*EXPORT, "x.safetensors"), "leave part of its shape")
    assert "leave part of its shape" in shell.run(*VERIFY).stdout


async def test_memory_does_not_grow_with_the_checkpoint(shell, job):
    size = 3 * export.WINDOW_BYTES
    await job.commit(1, save({"big": Holder(torch.ones(size, dtype=torch.uint8))}))
    setup = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    report = shell.out(*EXPORT, "big.safetensors", setup=setup)
    peak_kib = int(report.partition("VmHWM:")[2].split()[0])
    assert peak_kib * 1024 < size < (shell.folder / "big.safetensors").stat().st_size


async def test_a_failed_export_leaves_the_old_file_and_nothing_else(shell, job):
    await job.commit(1, large())
    commit = await job.commit(2, large())
    flip_a_bit(shell.folder / "store/lm" / commit.folder / shared_file(0))
    (out := shell.folder / "out").mkdir()
    (out / "m.safetensors").write_text("old")
    assert_fails(shell.run(*EXPORT, "out/m.safetensors"), "does not match its digest")
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    intact = (*EXPORT, "--step", "1")
    assert_fails(shell.run(*intact, "out/m.safetensors", setup=full), "cannot write out/m.")
    assert_fails(shell.run(*intact, "out/m.safetensors", "--only", "mod"), "tensors: model")
    assert_fails(shell.run(*intact, "out"), "is not a plain file")
    assert_fails(shell.run(*intact, "absent/m.pt"), "cannot write absent/m.pt")
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("m.safetensors", "old")]


async def test_a_write_that_fails_inside_torch_save_is_one_message(shell, job):
    await job.commit(1, large())
    shell.out(*EXPORT, "m.safetensors")
    # Room for the merged tensors, but not for the archive around them.
    room = (shell.folder / "m.safetensors").stat().st_size
    full = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    assert_fails(shell.run(*EXPORT, "m.pt", setup=full), "cannot write m.pt: File too large")


async def test_exporting_non_finite_state_warns(shell, job):
    await job.commit(1, save({"x": Holder(torch.tensor(torch.nan))}), nonfinite=("x.value",))
    result = shell.run(*EXPORT, "x.safetensors")
    assert (result.returncode, result.stderr) == (0, "ftd: step 1 is NON-FINITE: x.value\n")


async def test_verify_names_each_kind_of_damage(shell, job):
    assert_fails(shell.run(*VERIFY), "has no checkpoints")
    commits = [await job.commit(step, large()) for step in range(5)]
    good, flipped, holed, bare, swapped = (shell.folder / "store/lm" / c.folder for c in commits)
    assert shell.out(*VERIFY).count(": ok\n") == 5
    flip_a_bit(flipped / shared_file(0))
    (holed / rank_file(0)).unlink()
    (bare / "manifest.json").unlink()
    shutil.rmtree(swapped)
    shutil.copytree(good, swapped)
    result = shell.run(*VERIFY)
    assert_fails(result, "4 of 5 checkpoints failed")
    for problem in ("its digest", f"{rank_file(0)} does not", "manifest.json does", "holds step 0"):
        assert problem in result.stdout
    assert shell.out(*VERIFY, "--step", "0") == f"step 0 ({commits[0].folder}): ok\n"
    assert_fails(shell.run(*VERIFY, "--step", "9"), "no checkpoint '9'")


async def test_a_terminal_sees_progress(shell, job):
    await job.commit(1, large())
    assert "verifying step 1" in shell.on_terminal(*VERIFY)
    assert "4.0/4.0 MiB" in shell.on_terminal(*EXPORT, "m.safetensors")


async def test_on_s3(shell, seaweed, monkeypatch):
    model = nn.Linear(1024, 1024)
    use_environment(monkeypatch, seaweed.env)
    location = f"s3://{seaweed.bucket}/runs/lm"
    async with stored_job(location) as job:
        await job.commit(5, save({"model": model}))
    assert [c["step"] for c in shell.json("checkpoint", "list", location)] == [5]
    assert shell.out("checkpoint", "verify", location).endswith(": ok\n")
    shell.out("checkpoint", "export", location, "--only", "model", "m.safetensors")
    assert_fails(shell.run("history", f"{location}x"), "there is no job", "are: lm\n")
    assert_same(load(shell.folder / "m.safetensors"), weights(model))
