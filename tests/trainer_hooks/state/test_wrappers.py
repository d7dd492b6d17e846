"""Entries that stand for optimizers or schedulers, with no framework."""

from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torch import optim
from torch.optim.lr_scheduler import LambdaLR

from tests.trainer_hooks.state.containers import Optimizers, Schedulers, mixed
from tests.trainer_hooks.state.support import (
    ALONE,
    Holder,
    assert_same,
    network,
    restore,
    save,
    state_dicts,
    take,
    train,
    training_state,
    write_rescued,
)
from trainer_hooks.state import Place, Snapshotter, StateError


class Listing:
    """A container that is no `Optimizer`, and nests its members' state."""

    step, zero_grad = Optimizers.step, Optimizers.zero_grad

    def __init__(self, members):
        self.optimizers = members

    def state_dict(self):
        return {"members": [member.state_dict() for member in self.optimizers]}

    def load_state_dict(self, state):
        for member, own in zip(self.optimizers, state["members"], strict=True):
            member.load_state_dict(own)


class Counting(Optimizers):
    """Has a value of its own, under a key that Adam has too."""

    count = 0

    def step(self, closure=None):
        self.count += 1
        super().step(closure)

    def state_dict(self):
        return super().state_dict() | {"step": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count = state["step"]


class Hiding:
    """Shows its optimizer only as a property."""

    def __init__(self, inner):
        self._held = [inner]

    optimizer = property(lambda self: self._held[0])

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


def build(make=mixed, seed=0):
    torch.manual_seed(seed)
    state = training_state(make, network())
    if hasattr(state["optimizer"], "optimizers"):
        state["scheduler"] = Schedulers(state["optimizer"], lambda step: 1 / (1 + step))
    return state


def advance(state, steps):
    for _ in range(steps):
        train(state)
        if "scheduler" in state:
            state["scheduler"].step()
    return state


def stored_keys(source):
    return {key for data in source.files.values() for key in safetensors.torch.load(data)}


MAKERS = {
    "flat": mixed,
    "nested": partial(mixed, kind=Listing),
    "with a value of its own": partial(mixed, kind=Counting),
    "of one": lambda parameters: Optimizers([optim.Adam(parameters)]),
    "two deep": lambda parameters: Hiding(Hiding(optim.Adam(parameters))),
}


@pytest.mark.parametrize("how", ["snapshot", "rescue", "before the first step"])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_training_goes_on_as_if_undisturbed(make, how):
    expected = state_dicts(advance(build(make), 5))
    state, said, steps = build(make), [], 0 if how == "before the first step" else 3
    with closing(Snapshotter(state, ALONE, notify=lambda *notice: said.append(notice))) as saver:
        for step in range(steps):
            advance(state, 1)
            saver.boundary(step + 1)
        source = write_rescued(saver.freeze(0)) if how == "rescue" else take(saver, steps)
    resumed = restore(build(make, seed=1), source, said=said)
    assert_same(state_dicts(advance(resumed, 5 - steps)), expected)
    assert [text for _, text in said if "before it calls its closure" not in text] == []


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_step_that_has_begun_spoils_the_rescue(make):
    state = advance(build(make), 1)
    with closing(Snapshotter(state, ALONE)) as saver:
        saver.boundary(1)
        assert saver.can_rescue
        state["optimizer"].zero_grad()
        state["optimizer"].step()  # with no gradients, so only the hooks can tell
        assert saver.freeze(0) is None


@pytest.mark.parametrize("wrapped", ["of one", "two deep"])
def test_a_script_may_add_or_drop_a_wrapper(wrapped):
    plain, other = (training_state(make) for make in (optim.Adam, MAKERS[wrapped]))
    train(plain)
    train(other)
    assert stored_keys(save(other)) == stored_keys(save(plain))
    again = restore(build(optim.Adam, seed=1), save(restore(other, save(plain))))
    assert_same(state_dicts(again), state_dicts(plain))


def test_a_container_is_saved_by_parameter_name_and_can_take_the_scripts_rates():
    source = save(trained := advance(build(), 2))
    assert {"optimizer.state.0.weight.exp_avg", "optimizer.state.0.bias.momentum_buffer"} <= (
        stored_keys(source)
    )
    state = restore(build(), source, fresh=["optimizer.param_groups"])
    for member, was, rate in zip(
        state["optimizer"].optimizers, trained["optimizer"].optimizers, (0.01, 0.02), strict=True
    ):
        assert member.param_groups[0]["lr"] == rate != was.param_groups[0]["lr"]
        assert_same(member.state_dict()["state"], was.state_dict()["state"])


def test_a_container_with_other_members_is_refused():
    def adams(parameters):
        container = mixed(parameters)
        container.optimizers[1] = optim.Adam(container.optimizers[1].param_groups[0]["params"])
        return container

    with pytest.raises(StateError, match=r"kind AdamW\+Adam in the script but AdamW\+SGD"):
        restore(build(adams), save(build()))


def test_a_member_that_cannot_be_saved_is_refused_on_entry():
    state = build()
    state["optimizer"].optimizers[1].__class__ = type("ZeroRedundancyOptimizer", (optim.SGD,), {})
    with pytest.raises(StateError, match=r"^optimizer\.optimizers\.1: .*fully_shard"):
        Snapshotter(state, ALONE)


def test_a_container_that_was_saved_as_any_other_object_still_loads():
    trained, saved = advance(build(MAKERS["nested"]), 2), Holder()
    saved.state_dict = trained["optimizer"].state_dict
    state = restore(build(MAKERS["nested"], seed=1), save(trained | {"optimizer": saved}))
    assert_same(state_dicts(state), state_dicts(trained))


def test_a_members_own_keys_and_its_tensor_rate_come_back():
    def make(parameters):
        container = mixed(parameters, Listing)
        container.optimizers[0].param_groups[0].update(lr=torch.tensor(0.5), capturable=True)
        container.optimizers[0].register_state_dict_post_hook(
            lambda _, saved: saved["param_groups"][0].update(
                lr=saved["param_groups"][0]["lr"].item()
            )
        )
        return container

    before, after = training_state(make), training_state(make)
    before["optimizer"].optimizers[0].param_groups[0]["lr"].fill_(0.25)
    for number, member in enumerate(before["optimizer"].optimizers):
        member.state["k"] = {"count": number}
    members = after["optimizer"].optimizers
    rate = members[0].param_groups[0]["lr"]
    restore(after, save(before))
    assert members[0].param_groups[0]["lr"] is rate and rate == 0.25
    assert [member.state["k"] for member in members] == [{"count": 0}, {"count": 1}]


def test_a_wrapper_that_gains_a_value_is_rescued_with_it():
    class Gaining(Hiding):
        more = None

        def state_dict(self):
            return self.optimizer.state_dict() | ({"more": self.more} if self.more else {})

        def load_state_dict(self, state):
            self.more = state.pop("more", None)
            self.optimizer.load_state_dict(state)

    state, resumed = (build(lambda parameters: Gaining(optim.Adam(parameters))) for _ in "12")
    with closing(Snapshotter(state, ALONE)) as saver:
        for step in range(1, 5):
            advance(state, 1)["optimizer"].more = step == 4 and "at 4"
            saver.boundary(step)
        restore(resumed, write_rescued(saver.freeze(0)))
    assert resumed["optimizer"].more == "at 4"


@pytest.mark.parametrize(
    ("ranks", "total", "warns"), [(2, 50, True), (2, 100, False), (1, 50, False)]
)
def test_a_schedule_whose_function_changes_with_the_size_is_named_and_never_called(
    ranks, total, warns
):
    calls = []

    def scheduled(total):
        state = training_state()
        schedule = LambdaLR(state["optimizer"], lambda step: calls.append(step) or 1 - step / total)
        return state | {"scheduler": schedule}

    said = []
    restore(scheduled(total), save(scheduled(100)), Place(0, ranks, 0, ranks), said)
    assert calls == [0, 0]  # by the schedulers, as they were made
    assert len(said) == warns
    assert all(
        "scheduler may depend on the number of ranks (total from 100 to 50)" in s for s in said
    )


@pytest.mark.parametrize("path", ["self.total", "self.options.steps"])
def test_a_schedules_length_is_found_in_attributes_and_dicts_too(path):
    def scheduled(total):
        state = training_state()
        self = SimpleNamespace(total=total, options={"steps": total})
        functions = {
            "self.total": lambda step: 1 - step / self.total,
            "self.options.steps": lambda step: 1 - step / self.options["steps"],
        }
        return state | {"scheduler": LambdaLR(state["optimizer"], functions[path])}

    said = []
    restore(scheduled(50), save(scheduled(100)), Place(0, 2, 0, 2), said)
    assert len(said) == 1 and f"({path} from 100 to 50)" in said[0]
