"""The CUDA path. `torch.cuda._sleep` holds a stream up, as a slow kernel or collective would."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
import torch
from torch import nn, optim

from tests.trainer_hooks.state.support import (
    ALONE,
    MemorySource,
    assert_same,
    files_in,
    network,
    new_buffer,
    restore,
    save,
    state_dicts,
    take,
    train,
    training_state,
    write_rescued,
)
from trainer_hooks.state import Snapshotter, TornCapture

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

SECONDS_OF_CYCLES = 6_000_000_000
each_optimizer = pytest.mark.parametrize("optimizer", [optim.Adam, partial(optim.Adam, fused=True)])


def cuda_state(optimizer=optim.Adam):
    return training_state(optimizer, network().cuda())


def backward(state):
    """Draws on the device, since a transfer from the host would wait for the stream."""
    state["optimizer"].zero_grad()
    state["model"](torch.randn(6, 4, device="cuda")).square().mean().backward()


def warmed_up(optimizer=optim.Adam):
    state = cuda_state(optimizer)
    for _ in range(2):
        backward(state)
        state["optimizer"].step()
    return state


def hold_up(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SECONDS_OF_CYCLES)


def test_buffers_are_pinned_from_a_side_thread_until_closed():
    torch.cuda.init()
    with ThreadPoolExecutor(1) as pool:
        buffer = pool.submit(new_buffer, 1 << 20, torch.cuda.current_device()).result()
    view = torch.frombuffer(buffer.memory, dtype=torch.uint8)
    assert view.is_pinned()
    buffer.close()
    assert not view.is_pinned()


@each_optimizer
def test_training_continues_with_state_on_the_right_devices(optimizer):
    first = warmed_up(optimizer)
    source = save(first)
    train(first, 2)
    second = restore(cuda_state(optimizer), source)
    train(second, 2)
    assert_same(state_dicts(second), state_dicts(first))
    steps = [next(iter(s["optimizer"].state.values()))["step"] for s in (first, second)]
    assert steps[0].device == steps[1].device


@each_optimizer
def test_only_the_optimizer_waits_for_the_background_copy(optimizer):
    state = warmed_up(optimizer)
    expected = copy.deepcopy(state_dicts(state))
    with closing(Snapshotter(state, ALONE)) as snapshotter:
        assert snapshotter.device is not None and not snapshotter.can_rescue
        capture = snapshotter.prepare()
        with closing(new_buffer(capture.nbytes, snapshotter.device)) as buffer:
            hold_up(snapshotter._copier._side)
            finish = capture.write(buffer)
            backward(state)
            torch.cuda.current_stream().synchronize()
            assert not snapshotter._copier._side.query()
            state["optimizer"].step()
            contents = finish()
            source = MemorySource(contents.layout, files_in(buffer, contents))
    assert_same(state_dicts(restore(cuda_state(optimizer), source)), expected)


def test_a_change_before_the_optimizer_voids_one_snapshot_only():
    state = warmed_up()
    with closing(Snapshotter(state, ALONE)) as snapshotter:
        capture = snapshotter.prepare()
        with closing(new_buffer(capture.nbytes, snapshotter.device)) as buffer:
            finish = capture.write(buffer)
            state["model"][0].weight.detach().mul_(0.5)
            snapshotter.boundary(1)
            with pytest.raises(TornCapture, match=r"model\.0\.weight"):
                finish()
            expected = take(snapshotter).files
            finish = snapshotter.prepare().write(buffer)
            state["model"][0].weight.detach().mul_(0.5)
            assert files_in(buffer, finish()) == expected


@each_optimizer
def test_a_rescue_goes_by_the_device_when_the_cpu_has_run_ahead(optimizer):
    state = {**warmed_up(optimizer), "scaler": torch.amp.GradScaler()}
    state["scaler"].scale(torch.ones((), device="cuda"))
    with closing(Snapshotter(state, ALONE, rescue=True)) as snapshotter:
        snapshotter.boundary(2)
        expected = take(snapshotter)
        with closing(new_buffer(1 << 20, snapshotter.device)) as buffer:
            hold_up(torch.cuda.current_stream())
            for step in (3, 4):
                backward(state)
                state["optimizer"].step()
                snapshotter.boundary(step)
            rescued = snapshotter.freeze(0)
            assert rescued.step == 2
            assert files_in(buffer, rescued.write(0, buffer)) == expected.files
            torch.cuda.synchronize()
            assert rescued.write(0, buffer) is None


def test_a_rescue_waits_for_the_device_to_reach_the_boundary():
    state = warmed_up()
    with closing(Snapshotter(state, ALONE, rescue=True)) as snapshotter:
        snapshotter.boundary(2)
        hold_up(torch.cuda.current_stream())
        backward(state)
        state["optimizer"].step()
        snapshotter.boundary(3)
        rescued = snapshotter.freeze(60)
        assert rescued.step == 3
        assert write_rescued(rescued, 0, snapshotter.device).files == take(snapshotter).files


def test_a_write_through_data_vetoes_a_rescue():
    state = {"target": nn.Linear(64, 64).cuda()}
    with closing(Snapshotter(state, ALONE, rescue=True)) as snapshotter:
        snapshotter.boundary(0)
        state["target"].weight.data.mul_(0.5)
        torch.cuda.synchronize()
        assert snapshotter.freeze(0) is None
