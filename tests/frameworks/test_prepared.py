"""What `accelerator.prepare` and `fabric.setup` return, as entries of the state."""

import gc
from contextlib import closing

import msgspec
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DataLoaderConfiguration
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader
from transformers import get_cosine_schedule_with_warmup

from tests.trainer_hooks.state.support import (
    ALONE,
    assert_same,
    network,
    restore,
    save,
    state_dicts,
    take,
    write_rescued,
)
from tests.trainer_hooks.state.test_wrappers import stored_keys
from trainer_hooks import ElasticLoader
from trainer_hooks.state import Place, Snapshotter, StateError
from trainer_hooks.state.entries import inventory, modules

STEPS = 40


@pytest.fixture(autouse=True)
def forget_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def prepare(framework, model=None, make=optim.Adam, scaler=None):
    """Returns the state, and the function for a backward pass."""
    torch.manual_seed(0)
    model = network() if model is None else model
    optimizer, backward = make(model.parameters()), torch.Tensor.backward
    scheduler = schedulers.StepLR(optimizer, 1, 0.9)
    if framework == "accelerate":
        accelerator = Accelerator(cpu=True)
        accelerator.scaler, backward = scaler, accelerator.backward
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    elif framework == "fabric":
        plugins = scaler and MixedPrecision("16-mixed", "cpu", scaler)
        fabric = Fabric(accelerator="cpu", plugins=plugins)
        (model, optimizer), backward = fabric.setup(model, optimizer), fabric.backward
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}, backward


def step(state, backward, scale=1.0):
    backward(state["model"](torch.randn(6, 4)).float().square().mean() * scale)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def trained(framework, **options):
    step(*(prepared := prepare(framework, **options)))
    return prepared[0]


def notices(state, backward):
    said = []
    with closing(Snapshotter(state, ALONE, notify=lambda _, text: said.append(text))) as saver:
        for number in (1, 2):
            step(state, backward)
            saver.boundary(number)
    return said


def partly_compiled():
    return nn.Sequential(torch.compile(network(), backend="eager"), nn.Linear(2, 2))


@pytest.mark.parametrize("framework", ["accelerate", "fabric"])
class TestWrappers:
    def test_a_script_may_add_or_drop_them(self, framework):
        plain, wrapped = trained(None), trained(framework)
        assert stored_keys(save(wrapped)) == stored_keys(save(plain))
        source = save(restore(prepare(framework)[0], save(plain)))
        assert_same(state_dicts(restore(prepare(None)[0], source)), state_dicts(plain))

    def test_they_do_not_hide_a_change_of_optimizer(self, framework):
        with pytest.raises(StateError, match="of kind SGD in the script but Adam"):
            restore(prepare(framework, make=optim.SGD)[0], save(trained(framework)))

    def test_a_step_is_rescued_and_so_is_one_that_the_scaler_skipped(self, framework):
        def build():
            scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
            state, backward = prepare(framework, scaler=scaler)
            return state | {"scaler": scaler}, backward

        for scales in ([1, float("inf")], [float("inf"), 1, 1]):
            (state, backward), said = build(), []
            with closing(Snapshotter(state, ALONE, notify=lambda *n, s=said: s.append(n))) as saver:
                for number, scale in enumerate(scales, 1):
                    step(state, backward, scale)
                    saver.boundary(number)
                source = write_rescued(saver.freeze(0))
            assert (source.step, state["scaler"].get_scale(), said) == (len(scales), 2, [])
            assert_same(state_dicts(restore(build()[0], source)), state_dicts(state))

    def test_a_step_that_has_begun_spoils_the_rescue(self, framework):
        state = trained(framework)
        with closing(Snapshotter(state, ALONE)) as saver:
            saver.boundary(1)
            assert saver.can_rescue
            state["optimizer"].step()  # with no gradients, so only the hooks can tell
            assert saver.freeze(0) is None

    def test_a_scaler_that_is_not_in_the_state_is_named(self, framework):
        [notice] = notices(*prepare(framework, scaler=torch.amp.GradScaler("cpu")))
        assert "GradScaler that is not in the state" in notice

    def test_a_prepared_loader_is_named_unless_a_data_source_feeds_the_steps(self, framework):
        state, backward = prepare(framework)
        gc.collect()
        assert notices(state, backward) == []
        loader = DataLoader(range(8))
        if framework == "fabric":
            loader = Fabric(accelerator="cpu").setup_dataloaders(loader)
        else:
            loader = Accelerator(cpu=True).prepare(loader)
        [notice] = notices(state, backward)
        assert "a restart loses the position" in notice
        assert notices(state | {"loader": ElasticLoader(range(8), 2)}, backward) == []
        del loader
        gc.collect()

    def test_a_checkpoint_with_the_kinds_and_keys_of_the_first_release_loads(
        self, framework, monkeypatch
    ):
        state, encode = trained(framework, model=partly_compiled()), inventory.Inventory.encode

        def as_released(*arguments):
            encoded = encode(*arguments)
            structure = msgspec.msgpack.decode(encoded.structure)
            del structure["real_kinds"], structure["origin"]["schedules"]
            assert structure["kinds"]["optimizer"] == type(state["optimizer"]).__name__
            return encoded._replace(structure=msgspec.msgpack.encode(structure))

        with monkeypatch.context() as patch:
            patch.setattr(inventory.Inventory, "encode", as_released)
            patch.setattr(modules.internals, "is_fabric_module", lambda module: False)
            source = save(state)
        assert ("model.0._orig_mod.0.weight" in stored_keys(source)) == (framework == "fabric")
        assert "model.0.0.weight" in stored_keys(save(state))
        resumed = restore(prepare(framework, partly_compiled())[0], source)
        assert_same(state_dicts(resumed), state_dicts(state))


def test_fabrics_modules_may_be_in_a_container():
    def contained(state):
        return state | {"model": nn.ModuleDict({"net": state["model"]})}

    source = save(state := contained(trained("fabric")))
    assert stored_keys(source) == stored_keys(save(contained(trained(None))))
    assert_same(state_dicts(restore(contained(prepare("fabric")[0]), source)), state_dicts(state))


def test_a_prepared_loader_in_the_state_is_named():
    state, backward = prepare(None)
    stateful = DataLoaderConfiguration(use_stateful_dataloader=True)
    state["data"] = Accelerator(cpu=True, dataloader_config=stateful).prepare(DataLoader(range(8)))
    [notice] = notices(state, backward)
    assert notice.startswith("data is a DataLoader that Accelerate has prepared")


def chained(optimizer, n):
    parts = [
        schedulers.LinearLR(optimizer, 0.1, total_iters=5 * n),
        schedulers.LambdaLR(optimizer, lambda step: 1 - step / (STEPS * n)),
    ]
    return schedulers.SequentialLR(optimizer, parts, [5 * n])


SCHEDULES = {
    "function": lambda optimizer, n: get_cosine_schedule_with_warmup(optimizer, 4 * n, STEPS * n),
    "plateaus": lambda optimizer, n: schedulers.LambdaLR(
        optimizer, lambda s: 1 - (s >= 35 * n) / 2
    ),
    "attribute": lambda optimizer, n: schedulers.CosineAnnealingLR(optimizer, STEPS * n),
    "bounded": lambda optimizer, n: schedulers.OneCycleLR(optimizer, 0.1, STEPS * n),
    "chained": chained,
}


def rates(schedule, sizes, said=None, **options):
    """Returns each step's rate in a job that spends equal times at these sizes."""
    found, source = [], None
    for ranks in sizes:
        accelerator = Accelerator(cpu=True, **options)
        optimizer = optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)
        optimizer, scheduler = accelerator.prepare(optimizer, schedule(optimizer, ranks))
        state = {"optimizer": optimizer, "scheduler": scheduler, "data": ElasticLoader([0], 1)}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                AcceleratorState, "num_processes", property(lambda _, n=ranks: n), raising=False
            )
            tell = (lambda *notice: said.append(notice)) if said is not None else lambda *_: None
            with closing(Snapshotter(state, Place(0, ranks, 0, 1), notify=tell)) as saver:
                if source:
                    saver.restore(source)
                for _ in range(STEPS // len(sizes)):
                    found.append(optimizer.param_groups[0]["lr"])
                    optimizer.step()
                    scheduler.step()
                source = take(saver, len(found))
    return found


@pytest.mark.parametrize("sizes", [(3, 2, 2, 4, 3), (1, 3), (64, 63)], ids=str)
@pytest.mark.parametrize("multiplied", [True, False])
@pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)
def test_resizes_change_no_rate_of_a_prepared_scheduler(make, multiplied, sizes):
    def schedule(optimizer, ranks):
        return make(optimizer, ranks if multiplied else sizes[0])

    said = []
    assert rates(schedule, sizes, said) == rates(schedule, sizes[:1])
    assert any("ftd keeps it at" in text for _, text in said)
    assert "inexact" not in dict(said)


def test_a_function_that_follows_the_size_in_another_way_is_named_with_the_fix():
    said = []
    rates(lambda optimizer, n: get_cosine_schedule_with_warmup(optimizer, 9, 99 * n), (3, 2), said)
    [(kind, text)] = said
    assert kind == "inexact" and "step_scheduler_with_optimizer=False" in text


def test_with_that_fix_the_rates_are_those_of_one_process():
    def schedule(optimizer, ranks):
        return SCHEDULES["function"](optimizer, 1)

    said = []
    assert rates(schedule, (3, 2), said, step_scheduler_with_optimizer=False) == rates(
        schedule, [1]
    )
    assert said == []
