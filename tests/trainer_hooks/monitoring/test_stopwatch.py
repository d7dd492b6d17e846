import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from trainer_hooks.monitoring import stopwatch
from trainer_hooks.monitoring.collective_timer import CollectiveTimer
from trainer_hooks.monitoring.stopwatch import BACKWARD, EXCUSED, FORWARD, OTHER, WAITING, Stopwatch


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Checkpointed(torch.nn.Sequential):
    def forward(self, x):
        return checkpoint(self[2], self[1](self[0](x)), use_reentrant=True)


def layers():
    return [torch.nn.Linear(4, 4) for _ in range(3)]


def test_a_window_leaves_out_pauses_and_phases(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stopwatch._HostClock, "mark", lambda self: now[0])
    monkeypatch.setattr(stopwatch, "WINDOW_S", 0)
    watch = Stopwatch(3, None)

    def spend(seconds):
        now[0] += seconds

    def batches():
        spend(1)
        yield {"x": torch.ones(2, 5), "names": ["ab", "cd"]}, 1.0

    timings = []
    for step in range(5):
        watch.begin(OTHER)
        for _ in watch.timed(batches()):
            spend(100 if step == 2 else 2)
            for part, seconds in ((BACKWARD, 3), (WAITING, 4), (EXCUSED, 50), (WAITING, 50)):
                watch.switch(part)
                spend(seconds)
            watch.resume(OTHER)
        spend(5)
        timings.append(watch.end())
    *early, timing = timings
    assert early == [None] * 4
    assert (timing.input_s, timing.forward_s, timing.backward_s, timing.other_s) == (1, 2, 3, 5)
    assert (timing.rank, timing.step_s, timing.load) == (3, 15, 14)


@pytest.mark.parametrize("kind", [torch.nn.Sequential, Checkpointed])
@pytest.mark.parametrize("compiled", [False, True])
def test_ddp_waits_only_after_its_last_gradient(group, kind, compiled):
    model, watch, seen = DistributedDataParallel(kind(*layers())), Stopwatch(0, None), []
    model.module[0].weight.register_post_accumulate_grad_hook(lambda _: seen.append(watch.part))

    def step():
        model(torch.ones(2, 4)).sum().backward()

    with CollectiveTimer(watch, [model], cuda=False):
        watch.begin(FORWARD)
        (torch.compile(step, backend="aot_eager") if compiled else step)()
        dist.barrier()
    assert watch._parts == [FORWARD, BACKWARD, WAITING, OTHER, WAITING, OTHER]
    assert seen == [BACKWARD]


def test_the_hooks_survive_copies_and_leave_nothing_behind(group):
    model = DistributedDataParallel(torch.nn.Sequential(*layers()))
    owners = (torch.autograd, dist, dist.Work, dist.ProcessGroup)
    before = [dict(vars(owner)) for owner in owners]
    watch = Stopwatch(0, None)
    with CollectiveTimer(watch, [model], cuda=True):
        watch.begin(OTHER)
        dist.all_reduce(torch.ones(1))
        assert WAITING in watch._parts
        torch.save(copy.deepcopy(model.module), io.BytesIO())
    assert [dict(vars(owner)) for owner in owners] == before
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_a_timing_after_a_move_has_the_new_rank_and_none_of_the_old_steps(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stopwatch._HostClock, "mark", lambda self: now[0])
    monkeypatch.setattr(stopwatch, "WINDOW_S", 0)
    watch = Stopwatch(3, None)

    def step(seconds):
        watch.begin(OTHER)
        now[0] += seconds
        return watch.end()

    assert [step(1) for _ in range(4)] == [None] * 4
    watch.begin(OTHER)
    watch.move(2)
    *early, timing = [watch.end(), *(step(7) for _ in range(5))]
    assert early == [None] * 5
    assert (timing.rank, timing.step_s) == (2, 7)
