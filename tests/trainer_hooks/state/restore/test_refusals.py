"""What cannot come back exactly is refused, by name."""

from collections import defaultdict, namedtuple
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn, optim

from tests.trainer_hooks.state.support import (
    ALONE,
    Holder,
    new_buffer,
    restore,
    save,
    train,
    training_state,
)
from trainer_hooks.state import PerRank, Snapshotter, StateError


class Tagged(torch.Tensor):
    pass


def cyclic():
    value = []
    value.append(value)
    return value


UNSAVEABLE = {
    "function": lambda: len,
    "object": object,
    "dict subclass": lambda: type("Config", (dict,), {})(),
    "local named tuple": lambda: namedtuple("Local", "a")(1),
    "defaultdict": lambda: defaultdict(lambda: 1),
    "tensor key": lambda: {torch.ones(1): 1},
    "object array": lambda: np.array([None]),
    "sparse": lambda: torch.eye(2).to_sparse(),
    "meta": lambda: torch.empty(1, device="meta"),
    "dtype": lambda: torch.empty(1, dtype=torch.float8_e8m0fnu),
    "subclass": lambda: torch.ones(1).as_subclass(Tagged),
    "cycle": cyclic,
}


@pytest.mark.parametrize("name", UNSAVEABLE)
def test_the_first_snapshot_names_what_it_cannot_save(name):
    state = {"stats": Holder({"history": [1, UNSAVEABLE[name]()]})}
    with closing(Snapshotter(state, ALONE)) as snapshotter:
        snapshotter.boundary(0)
        with pytest.raises(StateError, match=r"^stats\.value\.history\.1"):
            snapshotter.prepare()
        assert snapshotter.freeze(0) is None


class WriteOnly(nn.Module):
    def get_extra_state(self):
        return 1


def per_rank_model_with_a_common_optimizer():
    state = training_state()
    return {**state, "model": PerRank(state["model"])}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: [nn.Linear(1, 1)], "must be a dict"),
        (lambda: {"epoch": 3}, "epoch: .* state_dict"),
        (lambda: {"x": PerRank(torch.ones(1))}, "x: .* state_dict"),
        (lambda: {1: Holder()}, "1 cannot name"),
        (lambda: {"ftd": Holder()}, "'ftd' cannot name"),
        (lambda: {"m": nn.LazyLinear(2)}, "m.weight: .* uninitialised"),
        (lambda: {"m": nn.Sequential(WriteOnly())}, "m.0: .* no set_extra_state"),
        (lambda: {"m": nn.Sequential(nn.PReLU()), "m.0": nn.PReLU()}, "m.0.weight names two"),
        (per_rank_model_with_a_common_optimizer, "optimizer trains model, so it must be PerRank"),
    ],
)
def test_bad_entries(build, message):
    with pytest.raises(StateError, match=message):
        save(build())


def layers(*sizes, tie=False):
    model = nn.Sequential(*(nn.Linear(4, size) for size in sizes))
    if tie:
        model[1].weight = model[0].weight
    return model


def with_optimizer(choose, kind=optim.Adam):
    model = layers(4, 4)
    return {"model": model, "optimizer": kind(choose(list(model.parameters())))}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: {"model": layers(4, 4)}, "optimizer is in the checkpoint but not in the script"),
        (lambda: {**with_optimizer(list), "x": Holder()}, "x is in the script but not"),
        (lambda: training_state(model=layers(4)), "model.1.weight are in the checkpoint"),
        (lambda: training_state(model=layers(4, 4, 4)), "model.2.weight are in the script"),
        (lambda: training_state(model=layers(4, 1)), r"model.1.weight has shape \[1, 4\]"),
        (lambda: training_state(model=layers(4, 4).double()), "model.0.weight has dtype"),
        (lambda: training_state(model=layers(4, 4).to("meta")), "model.0.weight is on the meta"),
        (lambda: training_state(model=layers(4, 4, tie=True)), "model.1.weight is tied to"),
        (lambda: with_optimizer(list, optim.SGD), "optimizer is of kind SGD .* but Adam"),
        (lambda: with_optimizer(lambda p: p[1:]), "optimizer.param_groups.0.0.weight is in the c"),
        (lambda: with_optimizer(lambda p: [{"params": [q]} for q in p]), "has 4 param_groups"),
    ],
)
def test_a_script_that_does_not_match_is_refused_and_left_untouched(build, message):
    source, state = save(with_optimizer(list)), build()
    weight = state["model"][0].weight
    before = weight.clone()
    with pytest.raises(StateError, match=message):
        restore(state, source)
    assert weight.is_meta or weight.equal(before)


def test_a_buffer_of_another_shape():
    def build(size):
        return {"model": nn.BatchNorm1d(size, affine=False)}

    with pytest.raises(StateError, match=r"(?s)model.*size mismatch for running_mean"):
        restore(build(3), save(build(4)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "damaged header"),
        (lambda data: b"\xff" * 8 + data[8:], "damaged header"),
        (lambda data: data.replace(b"\xa7version\x02", b"\xa7version\x03"), "format version 3"),
        (
            lambda data: data.replace(b'"model.0.bias":', b'"model.0.bia_":'),
            "model.0.bias: .*lacks",
        ),
    ],
)
def test_damaged_files(damage, message):
    source = save(training_state())
    source.files = {name: damage(data) for name, data in source.files.items()}
    with pytest.raises(StateError, match=message):
        restore(training_state(), source)


def test_errors_of_the_source_pass_through():
    def fail(*_):
        raise ConnectionResetError

    source = save(training_state())
    source.read = fail
    with pytest.raises(ConnectionResetError):
        restore(training_state(), source)


def test_a_capture_refuses_a_small_buffer_and_a_later_step():
    state = training_state()
    with closing(Snapshotter(state, ALONE)) as snapshotter:
        capture = snapshotter.prepare()
        with closing(new_buffer(4096)) as small, pytest.raises(StateError, match="needs"):
            capture.write(small)
        train(state)
        with (
            closing(new_buffer(capture.nbytes)) as buffer,
            pytest.raises(StateError, match="since"),
        ):
            capture.write(buffer)
