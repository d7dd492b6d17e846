"""A rescue gives exactly the state of a boundary, or nothing."""

import copy
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial, wraps

import numpy as np
import pytest
import torch
from torch import nn, optim

from ftd.protocol.snapshots import rank_file, shared_file
from tests.trainer_hooks.state.support import (
    ALONE,
    Holder,
    assert_same,
    merged,
    network,
    restore,
    save,
    state_dicts,
    take,
    train,
    training_state,
    write_rescued,
)
from trainer_hooks.state import Place, Snapshotter
from trainer_hooks.state.rescue.threads import outlast_current_operation
from trainer_hooks.state.snapshot import plan, sections


@pytest.fixture
def attach():
    with ExitStack() as stack:
        yield lambda state, place=ALONE, **options: stack.enter_context(
            closing(Snapshotter(state, place, **options))
        )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def is_parked(thread):
    frame = sys._current_frames().get(thread.ident)
    while frame is not None and frame.f_code.co_name != "_park":
        frame = frame.f_back
    return frame is not None


def in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def full_state():
    model = network()
    body = optim.Adam(model[:2].parameters(), lr=torch.tensor(0.01), fused=True)
    return {
        "model": model,
        "ema": optim.swa_utils.AveragedModel(model),
        "body": body,
        "head": optim.SGD(model[3].parameters(), lr=0.1, momentum=0.9),
        "scheduler": optim.lr_scheduler.ExponentialLR(body, 0.9),
        "loader": Holder({"seen": [], "sum": torch.zeros(())}),
    }


PHASES = ["start", "data", "forward", "backward", "body", "between", "head", "lr", "ema", "end"]
BEFORE_OPTIMIZERS = PHASES[:4]


class Trainer:
    """Trains on a thread, notes what a snapshot at each boundary holds, and can pause anywhere."""

    def __init__(self, attach, pause_at=None):
        self.state, self.pause_at = full_state(), pause_at
        self.snapshotter, self.expected = attach(self.state), {}
        self.paused, self.resume = threading.Event(), threading.Event()
        for name in ("body", "head"):
            self.state[name].register_step_post_hook(lambda *_, name=name: self.reach(name))
        self.thread = in_background(self.run)

    def reach(self, phase):
        if (self.step, phase) == self.pause_at:
            self.paused.set()
            self.resume.wait()

    def run(self):
        state = self.state
        for self.step in range(10_000):
            self.expected[self.step] = take(self.snapshotter).files
            self.snapshotter.boundary(self.step)
            self.reach("start")
            batch = torch.randn(6, 4) + random.random() + np.random.rand()
            state["loader"].value["seen"].append(self.step)
            state["loader"].value["sum"] += batch.sum()
            self.reach("data")
            output = state["model"](batch)
            self.reach("forward")
            output.register_hook(lambda _: self.reach("backward"))
            output.square().mean().backward()
            state["body"].step()
            self.reach("between")
            state["head"].step()
            state["scheduler"].step()
            self.reach("lr")
            state["ema"].update_parameters(state["model"])
            self.reach("ema")
            state["model"].zero_grad()
            self.reach("end")

    def assert_rescues(self, rescued):
        assert write_rescued(rescued).files == self.expected[rescued.step]


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("phase", PHASES)
def test_a_trainer_that_is_stuck_anywhere(attach, phase, step):
    trainer = Trainer(attach, (step, phase))
    assert trainer.paused.wait(60)
    rescued = trainer.snapshotter.freeze(0)
    if phase in BEFORE_OPTIMIZERS:
        assert rescued.step == step
        trainer.assert_rescues(rescued)
    else:
        assert rescued is None


@pytest.mark.parametrize("phase", PHASES)
def test_a_trainer_that_runs_on_is_parked_at_a_safe_place(attach, phase):
    trainer = Trainer(attach, (1, phase))
    assert trainer.paused.wait(60)
    with ThreadPoolExecutor(1) as pool:
        freezing = pool.submit(trainer.snapshotter.freeze, 60)
        wait_until(lambda: trainer.snapshotter._rescuer._frozen)
        trainer.resume.set()
        rescued = freezing.result()
    wait_until(lambda: is_parked(trainer.thread))
    assert rescued.step == (1 if phase in BEFORE_OPTIMIZERS else 2)
    trainer.assert_rescues(rescued)


def pause_after_lines(trainer, count):
    """Pauses the trainer once it has run `count` more lines, be they PyTorch's or ours."""
    remaining = iter(range(count))

    def trace(frame, event, argument):
        # Pausing with the lock held would only keep freeze() from starting.
        exempt = frame.f_code.co_filename.endswith(("rescue.py", "marks.py", "threading.py"))
        if not (exempt or trainer.paused.is_set()) and next(remaining, None) is None:
            trainer.paused.set()
            trainer.resume.wait()
        return trace

    return trace


@pytest.mark.parametrize("seed", range(30))
def test_a_freeze_at_any_line_races_the_trainer_and_is_never_torn(attach, seed):
    class Traced(Trainer):
        def reach(self, phase):
            if phase == "start" and self.step == 1:
                sys.settrace(pause_after_lines(self, random.Random(seed).randrange(4000)))

    trainer = Traced(attach)
    assert trainer.paused.wait(60)
    with ThreadPoolExecutor(1) as pool:
        freezing = pool.submit(trainer.snapshotter.freeze, 60)
        trainer.resume.set()
        trainer.assert_rescues(freezing.result())
    wait_until(lambda: is_parked(trainer.thread))


def large_state():
    state = training_state(partial(optim.Adam, fused=True))
    state["model"].register_buffer("queue", torch.zeros(100_000))
    state["target"] = nn.Linear(64, 64)
    state["lookup"] = nn.Embedding(500, 8, max_norm=0.1)
    state["shadow"] = Holder([torch.zeros(100_000)])
    train(state)
    return state


def weight(state):
    return state["model"][0].weight


def stray_step(state):
    weight(state).grad = torch.zeros_like(weight(state))
    weight(state).grad[1, -1] = 1  # beyond any probe
    optim.Adam([weight(state)], fused=True).step()


RESTRUCTURINGS = {
    "optimizer reset": lambda s: s["optimizer"].state.clear(),
    "new momentum": lambda s: s["optimizer"].state[weight(s)].update(exp_avg=torch.ones(8, 4)),
    "new parameter": lambda s: setattr(s["model"][3], "bias", nn.Parameter(torch.ones(2))),
    "new group": lambda s: s["optimizer"].add_param_group({"params": [s["target"].bias]}),
    "new module": lambda s: s["target"].add_module("more", nn.BatchNorm1d(2)),
}
MUTATIONS = {
    "clamp": lambda s: weight(s).detach().clamp_(-0.01, 0.01),
    "data": lambda s: weight(s).data.mul_(0.5),
    "numpy": lambda s: weight(s).detach().numpy().fill(1),
    "swap": lambda s: setattr(weight(s), "data", weight(s).data + 1),
    "target network": lambda s: s["target"].weight.data.lerp_(torch.ones(64, 64), 0.1),
    "large buffer": lambda s: s["model"].queue[777:778].fill_(1),
    "max_norm": lambda s: s["lookup"](torch.tensor([123])),
    "object": lambda s: s["shadow"].value[0].data.add_(1),
    "optimizer state": lambda s: s["optimizer"].state[weight(s)]["exp_avg"].zero_(),
    **RESTRUCTURINGS,
}


@pytest.mark.parametrize("name", RESTRUCTURINGS)
def test_rescue_resumes_after_a_change_of_structure(attach, name):
    snapshotter = attach(state := large_state())
    for step in range(20):
        snapshotter.boundary(step)
        if step == 3:
            RESTRUCTURINGS[name](state)
    assert write_rescued(snapshotter.freeze(0)).files == take(snapshotter).files


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_change_before_the_freeze_vetoes(attach, name):
    snapshotter = attach(state := large_state())
    snapshotter.boundary(1)
    MUTATIONS[name](state)
    assert snapshotter.freeze(0) is None


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_change_after_the_freeze_vetoes_the_write(attach, name):
    snapshotter = attach(state := large_state())
    snapshotter.boundary(1)
    rescued = snapshotter.freeze(0)
    assert write_rescued(rescued) is not None
    MUTATIONS[name](state)
    assert write_rescued(rescued) is None


def test_an_optimizer_outside_the_state_counts_only_if_it_trains_the_state(attach):
    snapshotter = attach(state := large_state())
    snapshotter.boundary(1)
    train(training_state())
    assert not snapshotter.updates.stepped
    stray_step(state)
    assert snapshotter.updates.stepped and snapshotter.freeze(0) is None


def test_an_optimizer_that_steps_inside_backward_vetoes(attach):
    model = nn.Linear(4, 2)
    early = optim.Adam([model.bias], fused=True)
    model.bias.register_post_accumulate_grad_hook(lambda _: early.step())
    snapshotter = attach({"model": model, "early": early})
    snapshotter.boundary(0)
    model(torch.ones(4)).sum().backward()
    assert snapshotter.freeze(0) is None


def fail_in_closure(state, call=1, by_keyword=False):
    """Takes a step whose closure raises after the backward pass of its `call`th call."""
    calls = []

    def closure():
        state["optimizer"].zero_grad()
        loss = state["model"](torch.randn(6, 4)).square().mean()
        loss.backward()
        calls.append(1 / (len(calls) + 1 - call))
        return loss

    step = state["optimizer"].step
    with pytest.raises(ZeroDivisionError):
        step(closure=closure) if by_keyword else step(closure)


TORCH_OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:] and kind != optim.SparseAdam
]


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("kind", [*TORCH_OPTIMIZERS, type("Subclass", (optim.Adam,), {})])
def test_a_fault_in_the_first_call_of_a_closure_is_rescued(attach, kind, by_keyword):
    snapshotter = attach(state := training_state(kind, nn.Linear(4, 2, bias=False)))
    train(state, 2)
    snapshotter.boundary(2)
    expected = take(snapshotter)
    fail_in_closure(state, by_keyword=by_keyword)
    assert not snapshotter.updates.unfinished
    assert write_rescued(snapshotter.freeze(0)).files == expected.files


def test_a_fault_in_a_later_call_of_a_closure_vetoes(attach):
    snapshotter = attach(state := training_state(partial(optim.LBFGS, max_iter=3)))
    train(state)
    snapshotter.boundary(1)
    fail_in_closure(state, call=2)
    assert snapshotter.updates.unfinished and snapshotter.freeze(0) is None


class Perturbing(optim.SGD):
    """Like SAM, it moves the weights first: here where neither a version nor a sample shows it."""

    @wraps(optim.SGD.step)
    def step(self, closure):
        self.param_groups[0]["params"][0].data[-1, -1] += 1
        return super().step(closure)


def test_an_optimizer_that_may_move_weights_before_its_closure_vetoes_and_is_named(attach):
    state, said = training_state(Perturbing, nn.Linear(4, 64)), []
    snapshotter = attach(state, notify=lambda _, text: said.append(text))
    snapshotter.boundary(0)
    fail_in_closure(state)
    assert snapshotter.freeze(0) is None
    assert "Perturbing.step() may change the weights before" in said[0]


def test_a_trainer_that_is_frozen_inside_its_closure_never_updates(attach):
    snapshotter = attach(state := training_state())
    train(state)
    snapshotter.boundary(1)
    expected, rescues = take(snapshotter), []

    def closure():
        state["model"](torch.randn(6, 4)).sum().backward()
        rescues.append(snapshotter.freeze(0))

    thread = threading.Thread(target=state["optimizer"].step, args=[closure], daemon=True)
    thread.start()
    wait_until(lambda: is_parked(thread))
    assert write_rescued(rescues[0]).files == expected.files


def test_a_compiled_optimizer_step_is_seen(attach):
    snapshotter = attach(state := training_state(partial(optim.SGD, lr=0.1)))
    compiled = torch.compile(lambda: state["optimizer"].step(), backend="eager")
    state["model"](torch.randn(6, 4)).sum().backward()
    for step in range(3):
        snapshotter.boundary(step)
        compiled()
        assert snapshotter.updates.stepped


class Restless(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("total", torch.zeros(()))
        self.calls = []

    def forward(self, x):
        self.total = self.total + x.sum()
        self.calls.append(len(self.calls))
        return super().forward(x)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


def skip_step(state):
    state["scaler"].scale(state["model"](torch.ones(4)).sum() * torch.inf).backward()
    state["scaler"].step(state["optimizer"])
    state["scaler"].update()


UNDONE = {
    "reassigned buffer and extra state": lambda s: s["model"](torch.ones(4)),
    "skipped step": skip_step,
    "spare Gaussian": lambda _: np.random.randn(),
    "Python's generator": lambda _: random.random(),
    "Python's spare Gaussian": lambda _: random.gauss(),
    "new lr": lambda s: s["optimizer"].param_groups[0].update(lr=5.0),
}


@pytest.mark.parametrize("next_boundary", [False, True])
@pytest.mark.parametrize("name", UNDONE)
def test_small_changes_are_undone_or_followed(attach, name, next_boundary):
    state = {**training_state(model=Restless()), "scaler": torch.amp.GradScaler("cpu")}
    snapshotter = attach(state)
    train(state)
    np.random.seed(0)
    np.random.randn()
    random.seed(0)
    random.gauss()
    snapshotter.boundary(1)
    expected = take(snapshotter)
    UNDONE[name](state)
    if next_boundary:
        snapshotter.boundary(2)
        expected = take(snapshotter)
    assert write_rescued(snapshotter.freeze(0)).files == expected.files


def test_lbfgs_is_rescued_between_its_steps(attach):
    snapshotter = attach(state := training_state(partial(optim.LBFGS, lr=0.01, max_iter=3)))
    train(state, 2)
    snapshotter.boundary(2)
    expected = copy.deepcopy(state_dicts(state))
    state["model"](torch.randn(6, 4))
    source = write_rescued(snapshotter.freeze(0))
    assert_same(state_dicts(restore(training_state(optim.LBFGS), source)), expected)


def test_a_survivor_writes_the_parts_of_a_dead_sibling(attach, monkeypatch):
    monkeypatch.setattr(plan, "MIN_PART_BYTES", 1024)
    monkeypatch.setattr(sections, "OWN_COPY_BYTES", 0)
    snapshotter = attach(state := large_state(), Place(1, 2, 1, 2))
    snapshotter.boundary(1)
    rescued = snapshotter.freeze(0)
    sibling, own = write_rescued(rescued, 0), write_rescued(rescued, 1)
    assert list(sibling.files) == [shared_file(0), shared_file(2)]
    assert list(own.files) == [shared_file(1), shared_file(3), rank_file(1)]
    assert own.layout == save(state, Place(0, 2, 0, 2)).layout
    assert_same(state_dicts(restore(large_state(), merged([sibling, own]))), state_dicts(state))


class OwnFormat(optim.SGD):
    def state_dict(self):
        return super().state_dict()


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (training_state, {"rescue": False}),
        (lambda: {"replay": Holder(np.zeros(1 << 18))}, {}),
    ],
)
def test_no_rescue(attach, build, options):
    snapshotter = attach(build(), **options)
    snapshotter.boundary(0)
    assert not snapshotter.can_rescue and snapshotter.freeze(0) is None


def test_nothing_to_rescue_before_a_boundary_or_after_a_restore(attach):
    assert attach(training_state()).freeze(0) is None
    snapshotter = attach({"x": Holder(1)})
    snapshotter.boundary(0)
    snapshotter.restore(save({"x": Holder(2)}))
    assert snapshotter.freeze(0) is None


def test_an_operation_under_way_is_outlasted():
    # An in-place operation that has written its first row, but has not yet bumped the version.
    target, left, right = torch.zeros(1500, 1500), torch.ones(1500, 1500), torch.ones(1500, 1500)
    threads = torch.get_num_threads()
    reader, writer = os.pipe()

    def work():
        torch.set_num_threads(1)
        target.addmm_(left, right)
        os.read(reader, 1)

    thread = in_background(work)
    try:
        wait_until(lambda: target.numpy()[0, 0] != 0)
        assert outlast_current_operation(thread, 60)
        assert target._version == 1
        assert outlast_current_operation(thread, 60)  # asleep, as in a collective
    finally:
        os.write(writer, b"x")
        thread.join()
        torch.set_num_threads(threads)
        os.close(reader)
        os.close(writer)
