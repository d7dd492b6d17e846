"""A script that has changed, or whose structure grows, and entries that are plain dicts."""

import os
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.trainer_hooks.state.support import (
    ALONE,
    Holder,
    assert_same,
    restore,
    save,
    state_dicts,
    take,
    train,
    write_rescued,
)
from trainer_hooks.state import Snapshotter, StateError
from trainer_hooks.state.entries.origin import changed_files, own_code


def build(lr=0.1, decay=0.0, gamma=0.5, **more):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = optim.AdamW(model[1].parameters(), lr=lr, weight_decay=decay)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, gamma)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, **more}


def run(state, source=None, work=lambda state: None, launch="first", fresh=()):
    """Returns the snapshot after two steps and `work`, and what was said."""
    said = []
    with closing(Snapshotter(state, ALONE, notify=lambda _, text: said.append(text))) as saver:
        saver.begin(launch, fresh)
        saver.restore(source) if source else saver.start_afresh()
        for _ in range(2):
            train(state)
            state["scheduler"].step()
        work(state)
        return take(saver, 2), said


def test_a_restart_of_the_same_script_says_nothing():
    assert run(build(), run(build())[0])[1] == []


def test_one_notice_names_each_overridden_value_and_is_not_repeated(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr", "0.1", "--hf-token", "hf_abc"])
    first, _ = run(build())
    assert not any(b"hf_abc" in data for data in first.files.values())
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr", "0.001", "--hf-token", "hf_xyz"])
    second, [notice] = run(build(0.001, 0.05, 0.9), first, launch="second")
    for words in [
        "the arguments have changed (--lr 0.1 to 0.001)",
        "optimizer.param_groups.0.lr is 0.025, not 0.001",
        "weight_decay is 0.0, not 0.05",
        "scheduler.gamma is 0.5, not 0.9",
        "--fresh optimizer.param_groups --fresh scheduler",
    ]:
        assert words in notice
    assert run(build(0.001, 0.05, 0.9), second, launch="second")[1] == []


def test_fresh_options_keep_the_moments_and_act_once():
    fresh, trained = ["optimizer.param_groups"], build()
    first, _ = run(trained)
    state = restore(build(0.001, 0.05), first, fresh=fresh)
    [group] = state["optimizer"].param_groups
    assert (group["lr"], group["weight_decay"]) == (0.001, 0.05)
    assert_same(*(state_dicts(each)["optimizer"]["state"] for each in (state, trained)))

    second, _ = run(build(0.001, 0.05), first, fresh=fresh)
    for lr, launch, expected in [
        (0.001, "first", 0.00025),  # a requeue
        (0.002, "first", 0.00025),  # a rate that follows the world size
        (0.002, "second", 0.002),
    ]:
        run(state := build(lr, 0.05), second, launch=launch, fresh=fresh)
        assert state["optimizer"].param_groups[0]["lr"] == expected / 4


def test_a_fresh_entry_may_be_new_or_gone_and_is_restored_from_then_on():
    first, _ = run(build(old={"n": 1}))
    with pytest.raises(StateError, match=r"ema is in the script but not .*--fresh ema"):
        restore(build(ema={"n": 0}), first, fresh=["old"])
    fresh = ["ema", "old"]
    second, _ = run(build(ema={"n": 0}), first, lambda s: s["ema"].update(n=5), fresh=fresh)
    assert restore(build(ema={"n": 0}), second, fresh=fresh)["ema"] == {"n": 5}


@pytest.mark.parametrize("resumes", [False, True])
def test_a_fresh_key_that_names_nothing_is_refused(resumes):
    with pytest.raises(
        StateError, match=r"--fresh optimiser names nothing.*optimizer\.param_groups"
    ):
        run(build(), run(build())[0] if resumes else None, fresh=["optimiser"])


@pytest.mark.parametrize("as_group", [False, True])
def test_parameters_that_training_unfroze_and_added_come_back(as_group):
    def frozen():
        state = build()
        state["model"][0].requires_grad_(False)
        return state

    def grow(state):
        backbone = list(state["model"][0].requires_grad_(True).parameters())
        if as_group:
            state["optimizer"].add_param_group({"params": backbone, "lr": 0.003})
        else:
            state["optimizer"].param_groups[0]["params"] += backbone
        train(state)

    source, _ = run(trained := frozen(), work=grow)
    state = restore(frozen(), source)
    assert state["model"][0].weight.requires_grad
    assert_same(state_dicts(state), state_dicts(trained))


def test_a_fresh_module_of_another_shape_needs_a_fresh_optimizer():
    source, state = run(build())[0], build()
    state["model"][1].bias.data = torch.zeros(5)
    with pytest.raises(StateError, match=r"model\.1\.bias in its old shape.*--fresh optimizer too"):
        restore(state, source, fresh=["model"])


@pytest.mark.parametrize(
    ("then", "now", "said"),
    [
        ("--n 12 --lr .1", "--n=18 --wd .1", "--n 12 to 18, --lr .1 is gone, --wd .1 is new"),
        ("a.yaml lr=1", "b.yaml lr=2 --amp", "a.yaml to b.yaml, lr 1 to 2, --amp is new"),
    ],
)
def test_arguments_are_compared_by_option(monkeypatch, then, now, said):
    monkeypatch.setattr(sys, "argv", ["train.py", *then.split()])
    first, _ = run(build())
    monkeypatch.setattr(sys, "argv", ["train.py", *now.split()])
    assert run(build(), first, launch="second")[1][0].endswith(f"have changed ({said})")


def test_a_group_that_the_script_has_dropped_is_not_put_back():
    state = build()
    state["optimizer"].add_param_group({"params": state["model"][0].parameters()})
    with pytest.raises(StateError, match="has 1 param_groups in the script but 2"):
        restore(build(), save(state))


def test_a_dict_and_what_it_holds_are_restored_in_place():
    def progress():
        return {"losses": [], "w": torch.zeros(2, requires_grad=True), "a": np.zeros(2), "tmp": 1}

    def work(state):
        state["progress"].update(losses=[0.5], w=torch.ones(2, requires_grad=True), a=np.ones(2))
        del state["progress"]["tmp"]

    source, _ = run(build(progress=progress()), work=work)
    held = progress() | {"patience": 3}
    losses, w, a = held["losses"], held["w"], held["a"]
    restore(build(progress=held), source)
    assert (losses, w.tolist(), a.tolist()) == ([0.5], [1, 1], [1, 1])
    assert held.keys() == {"losses", "w", "a", "patience"} and held["w"] is w


def test_a_dict_that_shows_the_models_tensors_does_not_write_over_them():
    def work(state):
        state["best"].update(weights={k: v * 0 for k, v in state["model"].state_dict().items()})

    source, _ = run(trained := build(best={}), work=work)
    state = build(best={})
    state["best"]["weights"] = dict(state["model"].state_dict())
    assert_same(state_dicts(restore(state, source)), state_dicts(trained))


class AppState:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        saved = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
        set_state_dict(self.model, self.optimizer, **saved)


@pytest.mark.parametrize("restores", [False, True])
def test_asking_get_state_dict_for_a_fresh_adam_changes_no_result(restores):
    def trained(prepare):
        state = build(decay=0.1)
        prepare({"app": AppState(state["model"], state["optimizer"])})
        torch.manual_seed(1)
        train(state, 3)
        return state_dicts(state)

    def prepare(state):
        source = save(state)
        if restores:
            restore(state, source)

    assert_same(trained(prepare), trained(lambda state: None))


class Forwarding:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


class Subclassed(Forwarding, optim.Optimizer):
    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)

    def step(self, closure):
        self.optimizer.step(closure)

    def zero_grad(self):
        self.optimizer.zero_grad()


def test_a_wrapper_that_only_saves_and_loads_gets_a_group_back_that_training_added():
    def wrapped():
        model, holder = nn.Linear(2, 2), Holder()
        holder.optimizer = inner = optim.SGD([model.weight], lr=0.1)
        holder.state_dict, holder.load_state_dict = inner.state_dict, inner.load_state_dict
        return {"model": model, "optimizer": holder}

    state = wrapped()
    with closing(Snapshotter(state, ALONE)) as saver:
        state["optimizer"].optimizer.add_param_group({"params": [state["model"].bias], "lr": 0.5})
        source = take(saver, 2)
    assert_same(state_dicts(restore(wrapped(), source)), state_dicts(state))


@pytest.mark.parametrize("wrap", [Forwarding, Subclassed])
def test_a_wrapped_optimizer_and_a_disabled_scaler_are_rescued_with_no_warning(wrap):
    def wrapped():
        state = build(scaler=torch.amp.GradScaler(enabled=False))
        return state | {"optimizer": wrap(state["optimizer"])}

    state, said = wrapped(), []
    with closing(Snapshotter(state, ALONE, notify=lambda *notice: said.append(notice))) as saver:
        train(state, 2)
        saver.boundary(2)
        source = write_rescued(saver.freeze(0))
    assert_same(state_dicts(restore(wrapped(), source)), state_dicts(state))
    assert said == []


def test_a_wrapper_that_was_saved_as_any_other_object_still_loads():
    train(trained := build(), 2)
    saved = Holder()
    saved.state_dict = trained["optimizer"].state_dict
    state = build()
    restore(
        state | {"optimizer": Forwarding(state["optimizer"])}, save(trained | {"optimizer": saved})
    )
    assert_same(state_dicts(state), state_dicts(trained))


def test_an_optimizer_that_is_not_in_the_state_is_named_once():
    state, said = build(), []
    with closing(
        Snapshotter({"model": state["model"]}, ALONE, notify=lambda _, t: said.append(t))
    ) as saver:
        for step in (1, 2):
            train(state)
            saver.boundary(step)
    [notice] = said
    assert "(AdamW) steps but is not in the state" in notice


def test_state_that_is_costly_to_keep_turns_rescue_off_by_name():
    state = build(index=Holder({key: [key] for key in range(50_000)}))
    with closing(Snapshotter(state, ALONE)) as saver:
        for step in range(1, 6):
            saver.boundary(step)
        assert saver.no_rescue.startswith("keeping index at each boundary adds")


@pytest.mark.parametrize(
    ("name", "base", "advice"),
    [
        ("DeepSpeedEngine", nn.Module, "save_checkpoint"),
        ("FullyShardedDataParallel", nn.Module, "fully_shard"),
        ("ZeroRedundancyOptimizer", Holder, "fully_shard"),
    ],
)
def test_wrappers_that_hide_state_are_refused_on_entry(name, base, advice):
    entry = type("Mine", (type(name, (base,), {}),), {})()
    with pytest.raises(StateError, match=f"^model: .*{advice}"):
        Snapshotter({"model": entry}, ALONE)


def test_code_is_compared_by_content_and_a_file_edited_during_start_up_counts(
    tmp_path, monkeypatch
):
    files = {name: tmp_path / f"{name}.py" for name in ("same", "edited", "early", "generated")}
    started = time.time() - 50
    for name, path in files.items():
        path.write_text("x = 1")
        os.utime(path, (0, started + (1 if name in ("early", "generated") else -1)))
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(path)))
    code = {name: digest for name, digest in own_code(started).items() if str(tmp_path) in name}
    for name, text in [("same", "x = 1"), ("edited", "x = 2"), ("generated", "x = 1")]:
        files[name].write_text(text)
    assert list(changed_files(code, started + 10)) == [str(files["early"]), str(files["edited"])]
