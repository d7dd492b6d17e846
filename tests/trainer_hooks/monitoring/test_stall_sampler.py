import hashlib
import os
import threading
import time
from itertools import cycle

import pytest
from msgspec.structs import replace

from ftd.protocol.job.progress import Progress
from trainer_hooks import witness
from trainer_hooks.witness import Witness


@pytest.fixture(autouse=True)
def no_waits_between_looks(monkeypatch):
    monkeypatch.setattr(witness, "STALLED_S", 0)
    monkeypatch.setattr(witness, "REST_S", 0)


def steady_witness():
    """One that sees no change of stack, and so has only the CPU to go by."""
    made = Witness(0, None)
    made._frames = lambda: ["train.py:1 in <module>"]
    return made


def look(watcher, progress):
    return replace(progress, **watcher.look(progress))


@pytest.mark.parametrize(("one_in", "works"), [(1, True), (4, True), (6, False), (50, False)])
def test_a_thread_that_is_seldom_seen_running_is_not_at_work(one_in, works):
    watcher, progress = steady_witness(), Progress(step=1, step_s=0)
    watcher._runs_without_the_gil = cycle([True] + [False] * (one_in - 1)).__next__
    for _ in range(200):
        progress = look(watcher, progress)
    assert (progress.work > 0) == works


@pytest.mark.alone
def test_a_long_operation_is_seen_from_the_core_that_it_runs_on():
    watchers, made, done = [], threading.Event(), threading.Event()

    def train():
        watchers.append(steady_witness())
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
            done.wait(0.02)  # a watcher that never rests is preempted, which frees the core too
            progress = look(watchers[0], progress)
    finally:
        done.set()
        trainer.join(30)
        os.sched_setaffinity(0, cores)
