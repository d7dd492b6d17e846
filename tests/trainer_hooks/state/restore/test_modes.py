"""Submodules that training has put in or out of evaluation mode."""

from contextlib import closing

import pytest
from torch import nn

from tests.trainer_hooks.state.support import ALONE, restore, take, write_rescued
from trainer_hooks.state import Snapshotter


def built(evaluating=()):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout())
    for index in evaluating:
        model[index].eval()
    return {"model": model}


def modes(state):
    return [part.training for part in state["model"]]


@pytest.mark.parametrize("how", ["snapshot", "snapshot in an evaluation", "rescue"])
def test_they_come_back(how):
    state = built(evaluating=[2])
    with closing(Snapshotter(state, ALONE)) as snapshotter:
        state["model"][1].eval()
        state["model"][2].train()
        snapshotter.boundary(1)
        if how != "snapshot":
            state["model"].eval()
        source = write_rescued(snapshotter.freeze(1)) if how == "rescue" else take(snapshotter)
    assert modes(restore(built(evaluating=[2]), source)) == [True, False, True]


def test_what_training_has_not_changed_stays_as_the_script_builds_it():
    state = built(evaluating=[2])
    with closing(Snapshotter(state, ALONE)) as snapshotter:
        state["model"].eval()
        source = take(snapshotter)
    assert modes(restore(built(evaluating=[1]), source)) == [True, False, True]
