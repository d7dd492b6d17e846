"""Undoing a spoilt step in the live state."""

import copy
import random
from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from tests.trainer_hooks.state.support import (
    ALONE,
    Holder,
    assert_same,
    state_dicts,
    take,
    write_rescued,
)
from trainer_hooks.state import PerRank, Snapshotter
from trainer_hooks.state.rescue import spares

LARGE = 1 << 15  # elements


class Restless(nn.Module):
    """Its forward pass changes all that one can."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(LARGE // 4, 4, max_norm=0.5)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
        for name in ("count", "replaced", "rebound"):
            self.register_buffer(name, torch.zeros(()))
        for name in ("queue", "replaced_queue", "constant"):
            self.register_buffer(name, torch.zeros(LARGE))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.register_buffer("cache", torch.zeros(0), persistent=False)
        self.cached, self.calls = 0, []

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state

    def forward(self):
        device = self.count.device
        noise = torch.rand((), device=device) + random.random() + np.random.rand()
        self.count += 1
        self.unsaved += 1
        self.replaced = self.replaced + noise
        self.rebound.data = self.rebound + noise
        self.queue[100 + len(self.calls)] += noise
        self.replaced_queue = self.replaced_queue + noise
        self.calls.append(len(self.calls))
        if self.cached < len(self.calls):
            self.cached = len(self.calls)
            self.cache = torch.ones(self.cached, device=device)
        rows = self.embedding(torch.randint(LARGE // 4, (6,), device=device))
        return (self.layers(rows) * (self.unsaved + self.cache.sum())).square().mean()


def restless_state(device="cpu"):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = Restless().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sums = {"loss": 0.0, "seen": [], "total": torch.zeros((), device=device)}
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "scaler": torch.amp.GradScaler(device, init_scale=4, growth_interval=2),
        "sums": sums | {"table": torch.zeros(LARGE, device=device)},
        "own": PerRank(Holder(0)),
    }


def run_step(state, *, is_spoilt=False):
    loss, sums, scaler = state["model"](), state["sums"], state["scaler"]
    scaler.scale(loss).backward()
    sums["total"] += loss.detach()
    sums["table"] += 1
    sums["seen"].append(len(sums["seen"]))
    state["own"].obj.value += 1
    scaler.unscale_(state["optimizer"])
    if is_spoilt:
        sums["loss"] = sums["junk"] = float("nan")
        state["model"].layers[1].eval()
        state["model"].layers[0].requires_grad_(False)
        state["optimizer"].add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        state["optimizer"].param_groups[0]["lr"] = 5.0
    else:
        scaler.step(state["optimizer"])
        scaler.update()
        state["optimizer"].zero_grad()
        state["scheduler"].step()


@contextmanager
def in_place(state, **options):
    with closing(Snapshotter(state, ALONE, in_place=True, **options)) as snapshotter:
        snapshotter.boundary(0, rescuable=False)
        yield snapshotter


def trained(spoilt_at, **options):
    state = restless_state()
    with in_place(state, **options) as snapshotter:
        for step in range(4):
            for _ in range(2 * (step in spoilt_at)):
                run_step(state, is_spoilt=True)
                state["optimizer"].param_groups.pop()
                state["scheduler"].step()
                state["optimizer"].add_param_group({"params": [nn.Parameter(torch.ones(1))]})
                assert snapshotter.undo(), snapshotter.why_not_undone
            run_step(state)
            snapshotter.boundary(step + 1, rescuable=step != 1)
    return state_dicts(state)


@pytest.mark.parametrize("rescue", [True, False])
def test_undone_steps_leave_no_trace(rescue):
    assert_same(trained({1, 2, 3}, rescue=rescue), trained((), rescue=rescue))


def test_an_undone_step_leaves_a_rescue_point():
    state = restless_state()
    with in_place(state) as snapshotter:
        run_step(state)
        snapshotter.boundary(1)
        expected = take(snapshotter)
        run_step(state, is_spoilt=True)
        assert snapshotter.undo()
        assert write_rescued(snapshotter.freeze(0)).files == expected.files


def linear_state():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.register_buffer("queue", torch.zeros(LARGE))
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1))
    return {"model": model, "optimizer": optimizer}


def test_the_first_step_can_be_undone_and_a_tensor_rate_stays_in_place():
    state = linear_state()
    before, rate = copy.deepcopy(state_dicts(state)), state["optimizer"].param_groups[0]["lr"]
    with in_place(state) as snapshotter:
        state["model"](torch.randn(3, 4)).sum().backward()
        rate.mul_(2)
        assert snapshotter.undo()
    assert_same(state_dicts(state), before)
    assert state["optimizer"].param_groups[0]["lr"] is rate
    assert all(parameter.grad is None for parameter in state["model"].parameters())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda state: state["optimizer"].step(), "its optimizer had begun"),
        (lambda state: state["model"][0].weight.detach().add_(1), "model.0.weight outside"),
        (lambda state: state["model"][0].weight.data.add_(1), "model.0.weight outside"),
        (lambda state: state["model"].queue.data.add_(1), "model.queue, of which"),
        (lambda state: state["model"].append(nn.Linear(1, 1)), "the structure of a module"),
    ],
)
def test_what_cannot_be_undone_is_named(change, reason):
    state = linear_state()
    with in_place(state) as snapshotter:
        change(state)
        state["model"].eval()
        assert not snapshotter.undo()
        assert reason in snapshotter.why_not_undone
        assert state["model"].training
        assert not snapshotter.undo()


@pytest.mark.parametrize("is_early", [True, False])
def test_only_what_changes_before_the_optimizer_has_to_be_affordable(monkeypatch, is_early):
    monkeypatch.setattr(spares, "HOST_BYTES", LARGE)
    state = linear_state()
    with in_place(state) as snapshotter:
        if is_early:
            state["model"].queue += 1
        state["optimizer"].step()
        state["model"].queue += 1
        snapshotter.boundary(1)
        assert snapshotter.can_rescue
        assert ("most of all model.queue" in snapshotter.no_undo) == is_early
        assert snapshotter.undo() != is_early


def test_the_small_digest_covers_what_ranks_should_share():
    state = restless_state()
    with in_place(state) as snapshotter:
        digests = [snapshotter.small_digest()]
        torch.rand(1), state["model"].count.add_(1)
        state["own"].obj.value = 7
        assert snapshotter.small_digest() == digests[0]
        for change in (
            lambda: state["sums"]["total"].add_(1),
            lambda: state["sums"]["seen"].append(1),
            lambda: state["optimizer"].param_groups[0].update(lr=1.0),
            lambda: state["model"].calls.append(1),
        ):
            change()
            digests.append(snapshotter.small_digest())
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize(
    ("written_in", "undone"), [(range(20), [True] * 2), ((13, 14), [False, True])]
)
def test_a_small_write_through_data_is_never_left_in_place(written_in, undone):
    state = linear_state()
    queue, average = state["model"].queue, torch.zeros(LARGE)
    state["average"] = {"weights": average}
    with in_place(state) as snapshotter:
        for step in range(15):
            if step >= 13:
                before = queue.clone()
                queue.data[1000] += 1
                assert snapshotter.undo() == undone[step - 13]
                assert queue.equal(before) or "model.queue" in snapshotter.why_not_undone
            queue.data[1000] += step in written_in
            state["optimizer"].step()
            average.data[1000] += 1  # after the optimizer, so no spoilt step has done it
            snapshotter.boundary(step + 1)
