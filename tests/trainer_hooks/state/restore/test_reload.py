"""A restore into a process that has trained gives what a new process would get."""

import gc
from contextlib import closing

import pytest
import torch
from torch import nn

from ftd.protocol.consistency import Section
from tests.trainer_hooks.state.support import (
    ALONE,
    Holder,
    MemorySource,
    assert_same,
    files_in,
    network,
    new_buffer,
    save,
    state_dicts,
    take,
    train,
)
from trainer_hooks.state import PerRank, Place, Snapshotter, StateError


def build():
    torch.manual_seed(0)
    model = network()
    model.register_buffer("lazy", None)
    model[3].requires_grad_(False)
    optimizer = torch.optim.Adam(model[:3].parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer, "sums": {"n": 0}, "own": PerRank(Holder(0))}


def wander(state):
    """Changes the state's structure, as the stages of a long run do."""
    model, optimizer = state["model"], state["optimizer"]
    model[3].requires_grad_(True)
    model[1].eval()
    model.lazy = torch.ones(2)
    optimizer.add_param_group({"params": model[3].parameters()})
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    state["sums"] |= {"n": 9, "best": 1.0}
    state["own"].obj.value += 5
    train(state, 2)


def started(state, place, said, fresh=()):
    snapshotter = Snapshotter(state, place, in_place=True, notify=lambda *n: said.append(n))
    snapshotter.begin(fresh=fresh)
    return closing(snapshotter)


def outcome(state, snapshotter):
    files = take(snapshotter).files
    train(state, 2)
    return state_dicts(state), files, [module.training for module in state["model"].modules()]


@pytest.mark.parametrize("fresh", [(), ("sums",), ("optimizer",), ("optimizer.param_groups",)])
@pytest.mark.parametrize("place", [ALONE, Place(2, 3, 0, 1)], ids=["same", "new rank"])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_second_restore_is_like_a_first(steps, place, fresh):
    saved = build()
    train(saved, steps)
    saved["sums"]["n"], saved["own"].obj.value = 3, 4
    source, said = save(saved, step=steps), []
    with started(state := build(), place, [], fresh) as snapshotter:
        snapshotter.restore(source)
        expected = outcome(state, snapshotter)
    with started(state := build(), ALONE, said, fresh) as snapshotter:
        snapshotter.restore(source)
        for _ in range(2):
            snapshotter.boundary(steps)
            wander(state)
            snapshotter.boundary(steps + 2)
            said.clear()
            snapshotter.move(place)
            snapshotter.restore(source)
        assert not said
        assert_same(outcome(state, snapshotter), expected)


def test_what_must_start_as_built_and_cannot_is_named():
    def built():
        return {"own": PerRank(Holder(torch.zeros(1 << 16)))}

    source = save(built())
    with started(state := built(), ALONE, []) as snapshotter:
        snapshotter.boundary(0)
        state["own"].obj.value += 1
        snapshotter.move(Place(1, 2, 0, 1))
        with pytest.raises(StateError, match=r"own\.value has to start as the script built it"):
            snapshotter.restore(source)


def test_restores_fill_the_same_memory_and_leave_nothing_behind(request):
    gc.freeze()  # so that only what is made from here on is searched
    request.addfinalizer(gc.unfreeze)

    def tensors():
        return sum(type(obj) is torch.Tensor for obj in gc.get_objects())

    def addresses():
        moments = [table["exp_avg"] for table in state["optimizer"].state.values()]
        return [t.data_ptr() for t in (*moments, *state["model"].state_dict().values())]

    with started(state := build(), ALONE, []) as snapshotter:
        train(state)
        source, before, counts = take(snapshotter, 1), addresses(), []
        for number in range(1, 51):
            snapshotter.boundary(1)
            train(state)
            snapshotter.restore(source)
            if number in (2, 50):
                gc.collect()
                counts.append(tensors())
        assert addresses() == before
        assert counts[0] == counts[1] > 0


def frozen_state():
    torch.manual_seed(0)
    return {"base": nn.Linear(1024, 1024).requires_grad_(False)}


def test_a_restore_leaves_a_snapshot_under_way_whole():
    with started(state := frozen_state(), ALONE, []) as snapshotter:
        old = take(snapshotter)
        state["base"].weight.add_(1)
        snapshotter.boundary(1)
        with closing(new_buffer(snapshotter.prepare().nbytes)) as buffer:
            for _ in range(3):
                snapshotter.prepare().write(buffer)()
            expected = take(snapshotter).files
            finish = snapshotter.prepare().write(buffer)
            snapshotter.restore(old)
            assert files_in(buffer, finish()) == expected
            contents = snapshotter.prepare().write(buffer)()
            again = MemorySource(contents.layout, files_in(buffer, contents))
        assert again.files["shared-00001.safetensors"] == old.files["shared-00001.safetensors"]


def test_after_a_move_snapshots_fit_the_new_place_and_frozen_weights_stay_put():
    section, place = Section("other", "weights"), Place(1, 2, 0, 1)
    state = frozen_state() | {"other": nn.Linear(600, 600)}
    state["optimizer"] = torch.optim.SGD(state["other"].parameters())
    with started(state, Place(0, 3, 0, 1), []) as snapshotter:
        snapshotter.keep_per_rank([section])
        with closing(new_buffer(2 * snapshotter.prepare().nbytes)) as buffer:
            for _ in range(3):
                snapshotter.prepare().write(buffer)()
            snapshotter.move(place)
            finish = snapshotter.prepare().write(buffer)
            assert "base.weight" in buffer.holds
            files = files_in(buffer, finish())
    assert files == save(state, place, differing=[section]).files
