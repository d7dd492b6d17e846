import hashlib
import os
import threading
import time
from itertools import cycle

import pytest
from msgspec.structs import replace

from ftd.protocol.job.in_place import Parked
from ftd.protocol.job.progress import Progress
from trainer_hooks.monitoring import stall_sampler
from trainer_hooks.monitoring.stall_sampler import StallSampler


@pytest.fixture(autouse=True)
def no_waits_between_samples(monkeypatch):
    monkeypatch.setattr(stall_sampler, "STALLED_S", 0)
    monkeypatch.setattr(stall_sampler, "REST_S", 0)


def steady_sampler():
    """One that sees no change of stack, and so has only the CPU to go by."""
    made = StallSampler(0, None)
    made._frames = lambda: ["train.py:1 in <module>"]
    return made


def poll(sampler, progress):
    return replace(progress, **sampler.poll(progress))


@pytest.mark.parametrize(("one_in", "works"), [(1, True), (4, True), (6, False), (50, False)])
def test_a_thread_that_is_seldom_seen_running_is_not_at_work(one_in, works):
    sampler, progress = steady_sampler(), Progress(step=1, step_s=0)
    sampler._runs_without_the_gil = cycle([True] + [False] * (one_in - 1)).__next__
    for _ in range(200):
        progress = poll(sampler, progress)
    assert (progress.work > 0) == works


SITE = "/env/lib/python3.12/site-packages"
SLEEPS = "/env/lib/python3.12/threading.py:355 in wait"


@pytest.mark.parametrize(
    ("device", "spins", "inner_frames", "waits_for"),
    [
        (0, True, [], "device"),
        (0, False, [f"{SITE}/torch/cuda/streams.py:1 in synchronize"], "device"),
        (0, False, [f"{SITE}/torch/autograd/graph.py:1 in _engine_run_backward"], "peers"),
        (0, False, [f"{SITE}/torch/utils/data/dataloader.py:1 in _get_data", SLEEPS], "nothing"),
        (0, False, [f"{SITE}/trainer_hooks/links/daemon_client.py:1 in arrive", SLEEPS], "peers"),
        (None, True, [], "nothing"),
        (None, False, [f"{SITE}/torch/distributed/distributed_c10d.py:1 in barrier"], "peers"),
        (
            None,
            False,
            [f"{SITE}/torch/nn/parallel/distributed.py:1 in f", "m.py:1 in f"],
            "nothing",
        ),
    ],
)
def test_a_stalled_rank_says_what_it_waits_for(device, spins, inner_frames, waits_for):
    sampler, progress, said = StallSampler(0, device), Progress(step=1), set()
    sampler._frames = lambda: ["train.py:1 in <module>", *inner_frames]
    sampler._runs_without_the_gil, sampler._allocations = lambda: spins, lambda: 0
    for _ in range(20):
        progress = poll(sampler, progress)
        said |= {sample.waits_for for sample in progress.stall_samples}
    assert said - {""} == {waits_for}
    assert (progress.work > 0) == (spins and device is None)


@pytest.mark.alone
def test_a_long_operation_is_seen_from_the_core_that_it_runs_on():
    samplers, made, done = [], threading.Event(), threading.Event()

    def train():
        samplers.append(steady_sampler())
        made.set()
        data = bytes(64 << 20)
        while not done.is_set():
            hashlib.sha256(data)

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        assert made.wait(30)
        progress, deadline = Progress(step=1, step_s=0), time.monotonic() + 30
        while not progress.work:
            assert time.monotonic() < deadline, "the work was never seen"
            done.wait(0.02)  # a sampler that never rests is preempted, which frees the core too
            progress = poll(samplers[0], progress)
    finally:
        done.set()
        trainer.join(30)
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    ("inner", "parked", "waits_for"),
    [
        ("trainer_hooks/in_place/handles.py:{} in wait", None, "peers"),
        ("trainer_hooks/loop/supervised.py:{} in arrive", None, "peers"),
        ("trainer_hooks/in_place/world.py:{} in commit", None, "barrier"),
        ("trainer_hooks/links/daemon_client.py:{} in park", Parked(1), "barrier"),
    ],
)
def test_a_rank_that_polls_for_its_peers_is_waiting_and_not_at_work(inner, parked, waits_for):
    sampler, progress, lines = StallSampler(0, None), Progress(step=1, parked=parked), cycle("12")
    sampler._frames = lambda: ["train.py:1 in <module>", f"{SITE}/{inner.format(next(lines))}"]
    sampler._runs_without_the_gil = lambda: True
    for _ in range(20):
        progress = poll(sampler, progress)
    [sample] = progress.stall_samples
    assert (sample.waits_for, progress.work) == (waits_for, 0)
