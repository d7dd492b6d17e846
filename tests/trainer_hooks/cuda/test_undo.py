"""Undoing a step while the CPU runs ahead of the device."""

import pytest
import torch

from tests.trainer_hooks.cuda.support import backward, on_host, step, warmed_up
from tests.trainer_hooks.state.rescue.test_undo import LARGE, in_place
from tests.trainer_hooks.state.support import assert_same


@pytest.mark.parametrize("rescue", [None, True])
def test_a_step_is_undone_on_the_device(hold, rescue):
    state = {**warmed_up(), "scaler": torch.amp.GradScaler()}
    state["scaler"].scale(torch.ones((), device="cuda"))
    state["model"].register_buffer("queue", torch.zeros(LARGE, device="cuda"))
    with in_place(state, rescue=rescue) as snapshotter:
        state["model"].queue.data.add_(1)
        step(state)
        expected = on_host(state)
        release = hold(torch.cuda.current_stream())
        snapshotter.boundary(1)
        backward(state)
        state["model"].queue.data.add_(1)
        state["scaler"].update(2.0)
        release()
        assert snapshotter.undo(), snapshotter.why_not_undone
        assert_same(on_host(state), expected)
        state["model"][0].weight.data.add_(1)
        assert not snapshotter.undo()
