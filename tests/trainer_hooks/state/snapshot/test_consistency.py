"""Ranks that differ, played in one process: what each gets back, and what is refused or said."""

import random
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from ftd.protocol.consistency import Section
from tests.trainer_hooks.state.support import (
    Holder,
    assert_same,
    merged,
    restore,
    save,
    state_dicts,
    stock_of,
    take,
    train,
    training_state,
)
from trainer_hooks.state import PerRank, Place, Snapshotter, StateError
from trainer_hooks.state.tensors.compare import checksum

LARGE = 1 << 19  # elements, and so more than every rank saves unasked


def places(size, per_host=1):
    return [Place(rank, size, rank % per_host, per_host) for rank in range(size)]


def save_all(build, size, **options):
    return [save(build(place.rank), place, step=7, **options) for place in places(size)]


def stage(rank, trained=True):
    torch.manual_seed(rank if trained else 99)
    state = training_state(model=nn.Sequential(nn.Linear(4, 3 + rank)))
    train(state, 2 * trained)
    return state


def test_stages_get_their_own_weights_back_and_another_size_is_refused_by_key():
    source = merged(save_all(stage, 3))
    for place in places(3):
        restored = restore(stage(place.rank, trained=False), source, place)
        assert_same(state_dicts(restored), state_dicts(stage(place.rank)))
    with pytest.raises(StateError, match=r"model\.0\.bias differs between ranks 0 and 1"):
        restore(stage(0), source, places(2)[0])


def test_a_stage_whose_entry_no_remaining_rank_has_is_refused_unless_it_is_given_up():
    def build(rank):
        return {f"stage{rank}": nn.Linear(2, 2)}

    source = merged(save_all(build, 3))
    for place in places(2):
        with pytest.raises(StateError, match=r"stage2 has weights on rank 2 .* --fresh stage2"):
            restore(build(place.rank), source, place)
        restore(build(place.rank), source, place, fresh=["stage2"])


@pytest.mark.parametrize("holders", [[2], [1, 2]])
def test_small_values_that_are_dropped_are_named_though_rank_0_has_no_such_entry(holders):
    def build(rank):
        return {"steps": {"n": 3}} | ({"meter": {"sum": rank}} if rank in holders else {})

    source, said = merged(save_all(build, 3)), []
    restore(build(0), source, places(2)[0], said)
    [notice] = said
    assert "values such as meter" in notice and "dropped" in notice


@pytest.mark.parametrize("per_host", [1, 2])
def test_a_large_tensor_is_saved_once_while_it_is_equal_and_for_each_rank_once_it_is_not(per_host):
    def build(rank, differs):
        table = torch.zeros(LARGE)
        table[-1] = rank * differs
        return {"ema": {"table": table}}

    def snapshot(differs, **options):
        return [save(build(p.rank, differs), p, **options) for p in places(2, per_host)]

    equal = merged(snapshot(differs=False))
    assert sum(map(len, equal.files.values())) < 1.1 * 4 * LARGE
    assert stock_of(snapshot(differs=True)).flawed
    source = merged(snapshot(differs=True, differing=[Section("ema", "weights")]))
    for place in places(2, per_host):
        assert_same(restore(build(9, True), source, place), build(place.rank, True))


def test_a_large_entry_of_rank_0_alone_follows_the_role():
    def build(rank, value=1.0):
        return {"steps": {"n": 3}} | ({} if rank else {"ema": {"w": torch.full([LARGE], value)}})

    assert stock_of(save_all(build, 2)).flawed
    source = merged(save_all(build, 2, differing=[Section("ema", "weights")]))
    for place in places(3):
        assert_same(restore(build(place.rank, 0.0), source, place), build(place.rank))


def test_small_values_are_kept_for_each_rank_and_named_at_another_size():
    def build(rank):
        return {"log": Holder({"best": torch.tensor(0.9) if rank == 0 else 0.0, "runs": 1})}

    source, said = merged(save_all(build, 2)), []
    for place in places(2):
        restored = restore({"log": Holder()}, source, place, said)
        assert_same(state_dicts(restored), state_dicts(build(place.rank)))
    assert said == []
    assert restore({"log": Holder()}, source, places(1)[0], said)["log"].value["best"] == 0.9
    assert "from 2 ranks to 1, and the ranks differ in values such as log.value.best:" in said[0]


def test_per_rank_entries_at_another_size_are_named_with_the_way_to_do_it_right():
    source, said = merged(save_all(lambda rank: {"feed": PerRank({"row": rank})}, 3)), []
    restore({"feed": PerRank({})}, source, places(2)[0], said)
    assert "feed is PerRank" in said[0] and "ElasticLoader" in said[0]


def seed(torch_seed, python_seed, numpy_seed):
    torch.manual_seed(torch_seed)
    random.seed(python_seed)
    np.random.seed(numpy_seed)


def draw():
    return torch.rand(1).item(), random.random(), np.random.rand()


def streams(size, source=None, steps=1):
    """Torch's differs by rank, Python's is shared, and NumPy's is shared in pairs."""
    sources, draws, said = [], [], []
    for place in places(size):
        seed(place.rank, 0, place.rank // 2)
        with closing(Snapshotter({}, place, notify=lambda _, text: said.append(text))) as saver:
            if source:
                saver.restore(source)
            draws.append([draw() for _ in range(steps)][-1])
            sources.append(take(saver, steps))
    return sources, list(zip(*draws, strict=True)), said


def test_fresh_cannot_name_a_generator_although_the_ranks_differ_in_it():
    with pytest.raises(StateError, match=r"--fresh random\.torch names nothing"):
        restore({}, merged(streams(2)[0]), places(2)[0], fresh=["random.torch"])


def pattern(numbers):
    return [numbers.index(number) for number in numbers]


@pytest.mark.parametrize("sizes", [(4, 2), (4, 6), (4, 1, 4), (1, 2)])
def test_through_resizes_shared_streams_stay_shared_and_separate_ones_separate(sizes):
    source = None
    for size in sizes:
        sources, (own, shared, paired), _ = streams(size, source)
        source = merged(sources)
    assert pattern(own) == list(range(size))
    assert set(shared) == set(streams(1, steps=len(sizes))[1][1])
    if 1 not in sizes:
        assert pattern(paired) == [rank // 2 * 2 for rank in range(size)]


@pytest.mark.parametrize("lost", [[0], [2], [2, 3]])
def test_after_a_rescue_too_and_what_is_seeded_afresh_is_named(lost):
    before, now = streams(4)[0], streams(4, steps=2)[0]
    known = [Section(f"random.{name}", "random") for name in ("torch", "numpy")]
    survivors = [source for rank, source in enumerate(now) if rank not in lost]
    _, (own, shared, paired), said = streams(4, merged(survivors, known, before))
    undisturbed = streams(4, steps=3)[1]
    assert (pattern(own), shared, pattern(paired)) == ([0, 1, 2, 3], undisturbed[1], [0, 0, 2, 2])
    assert (paired == undisturbed[2]) == (len(lost) == 1)
    [notice] = said
    assert f"seeded afresh: random.torch{', random.numpy' * (len(lost) > 1)};" in notice


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("size", [1, 1021, 5000])
def test_the_checksum_for_devices_sees_one_bit_a_change_of_sign_and_of_order(dtype, size):
    torch.manual_seed(0)
    tensor = (torch.rand(size) * 100 + 1).to(dtype)
    changed = [-tensor, *([tensor.flip(0), tensor.roll(1)] if size > 1 else [])]
    for place in (0, tensor.nbytes // 2, -1):
        changed.append(tensor.clone())
        changed[-1].view(torch.uint8)[place] ^= 128
    assert checksum(tensor) == checksum(tensor.clone())
    assert all(checksum(other) != checksum(tensor) for other in changed)
