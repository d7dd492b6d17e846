"""Monitoring a trainer never blocks it, and never raises into it."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch.nn.parallel import DistributedDataParallel

from ftd.protocol.job.progress import Progress
from trainer_hooks.monitoring import stall_sampler, stopwatch
from trainer_hooks.monitoring.collective_timer import CollectiveTimer
from trainer_hooks.monitoring.stall_sampler import StallSampler
from trainer_hooks.monitoring.stopwatch import FORWARD, Stopwatch

# Each threshold puts the collection at another allocation, and some of those are inside the call.
GARBAGE = """
import gc, threading
from ftd.protocol.job.progress import Progress
from trainer_hooks.monitoring import stall_sampler
from trainer_hooks.state.rescue.threads import outlast_current_operation

stall_sampler.STALLED_S = stall_sampler.PROMPT_CHECK_S = 0

def poll(thread):
    sampler = stall_sampler.StallSampler(0, None)
    return lambda: [sampler.poll(Progress(step=1)) for _ in range(2)]

def outlast(thread):
    return lambda: outlast_current_operation(thread, 0)

for watch in (poll, outlast):
    for threshold in range(1, 60):
        done = threading.Event()
        thread = threading.Thread(target=done.wait)
        thread.start()
        once = watch(thread)
        gc.collect(0)
        cycle = [threading.local()]
        cycle.append(cycle)
        del cycle
        gc.set_threshold(threshold)
        once()
        gc.set_threshold(700)
        done.set()
        thread.join()
        assert gc.isenabled()
gc.disable()
poll(None)()
print(gc.isenabled())
"""


def test_garbage_that_holds_a_thread_local_deadlocks_no_watcher():
    done = subprocess.run(
        [sys.executable, "-c", GARBAGE], capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "False\n", done.stderr


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(stopwatch, "WINDOW_S", 0)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield DistributedDataParallel(torch.nn.Linear(4, 1))
    dist.destroy_process_group()


def train(model, cuda=False):
    """Returns the timings of ten steps."""
    watch, timings = Stopwatch(3, None), []
    with CollectiveTimer(watch, [model], cuda):
        for _ in range(10):
            watch.begin(FORWARD)
            for batch, _ in watch.timed([(torch.ones(4), 1.0)]):
                model(batch).sum().backward()
            dist.barrier()
            timings.append(watch.end())
    assert model.module.bias.grad == 10
    return [timing for timing in timings if timing]


def test_this_torch_has_all_that_timing_needs(model, capfd):
    import torch.distributed.fsdp  # noqa: F401 (only what is loaded is wrapped)

    assert len(train(model, cuda=True)) == 2
    assert "ftd:" not in capfd.readouterr().err


@pytest.mark.parametrize("is_absent", [True, False])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C, "_current_graph_task_id"),
        (torch._C, "_current_autograd_node"),
        (torch.Tensor, "register_hook"),
        (stopwatch._HostClock, "spans"),
    ],
)
def test_timing_turns_itself_off_and_says_so_once(
    model, monkeypatch, capfd, owner, name, is_absent
):
    if is_absent:
        monkeypatch.delattr(owner, name)
    else:
        monkeypatch.setattr(owner, name, Mock(side_effect=TypeError(f"{name} has changed")))
    assert train(model) == []
    (said,) = [line for line in capfd.readouterr().err.splitlines() if line.startswith("ftd:")]
    assert "rank 3 no longer times its steps" in said and name in said


def test_a_wait_that_torch_lacks_is_named_and_the_rest_is_timed(model, monkeypatch, capfd):
    monkeypatch.delattr(dist, "_broadcast_coalesced")
    assert len(train(model)) == 2
    assert capfd.readouterr().err.count("counts waits in _broadcast_coalesced as work") == 1


def test_a_sampler_that_cannot_count_still_says_where_the_rank_is(monkeypatch, capfd):
    monkeypatch.setattr(stall_sampler, "STALLED_S", 0)
    monkeypatch.setattr(stall_sampler, "REST_S", 0)
    monkeypatch.delattr(dist.distributed_c10d, "_world")
    monkeypatch.delattr(torch.cuda, "memory_stats_as_nested_dict")
    sampler, progress = StallSampler(3, 0), Progress(step=1)
    # This file's path has "/trainer_hooks/" in it, so its frames would not count as the user's.
    poll = compile("sampler.poll(progress)", "train.py", "eval")
    for _ in range(5):
        progress = replace(progress, **eval(poll, {"sampler": sampler, "progress": progress}))
    assert "train.py:1" in progress.stall_samples[0].place
    said = capfd.readouterr().err
    assert said.count("no longer counts its collectives") == said.count("allocations") == 1
