import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import ChainDataset, DataLoader

from tests.trainer_hooks.data.samples import take_steps
from trainer_hooks.loader import ElasticLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def as_rank(rank, ranks):
    return mock.patch.multiple(
        dist,
        is_initialized=lambda: True,
        get_rank=lambda group=None: rank,
        get_world_size=lambda group=None: ranks,
    )


def run_generation(state, ranks, steps, **options):
    """Resume every rank from `state`; return each step's samples and the next state."""
    samples = [[] for _ in range(steps)]
    weights = [0.0] * steps
    states = []
    for rank in range(ranks):
        loader = ElasticLoader(range(101), 14, 3, seed=5, **options)
        loader.load_state_dict(state)
        with as_rank(rank, ranks):
            for step in range(steps):
                for batch, weight in loader.micro_batches():
                    assert type(weight) is float
                    samples[step] += batch.tolist() if weight else []
                    weights[step] += weight
                loader.advance()
        states.append(loader.state_dict())
        loader.close()
    assert weights == pytest.approx([ranks] * steps)
    assert states == [states[0]] * ranks
    return samples, states[0]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_resizing_through_4_3_and_5_ranks_changes_no_step(num_workers):
    alone = ElasticLoader(range(101), 14, seed=5)
    state, history = alone.state_dict(), []
    for ranks, steps in [(4, 5), (3, 6), (5, 5)]:
        samples, state = run_generation(state, ranks, steps, num_workers=num_workers)
        history += samples

    assert [sorted(step) for step in history] == [sorted(step) for step in take_steps(alone, 16)]
    assert (alone.steps_per_epoch, alone.epoch, alone.state_dict()) == (8, 2, state)
    for epoch in history[:8], history[8:]:
        assert sorted(itertools.chain(*epoch)) == list(range(101))
    assert sorted(history[0]) != sorted(history[8])


@pytest.mark.parametrize("num_workers", [0, 2])
def test_steps_that_are_skipped_repeated_abandoned_or_rewound_shift_nothing(num_workers):
    expected = take_steps(ElasticLoader(range(31), 9), 8)
    loader = ElasticLoader(range(31), 9, 2, num_workers=num_workers)
    start = loader.state_dict()

    loader.advance()
    assert take_steps(loader, 1) == expected[1:2]
    list(loader.micro_batches())
    assert take_steps(loader, 1) == expected[2:3]
    next(iter(loader.micro_batches()))
    loader.advance()
    assert take_steps(loader, 2) == expected[4:6]
    loader.close()
    assert take_steps(loader, 2) == expected[6:8]
    loader.load_state_dict(start)
    assert take_steps(loader, 8) == expected
    loader.close()


def test_a_new_global_batch_continues_from_the_same_sample():
    before, after = ElasticLoader(range(101), 14), ElasticLoader(range(101), 25)
    steps = take_steps(before, 3)
    after.load_state_dict(before.state_dict())
    steps += take_steps(after, 3)
    assert sorted(itertools.chain(*steps)) == list(range(101))
    assert after.epoch == 1


def test_drop_last_never_yields_a_short_step():
    loader = ElasticLoader(range(10), 3, shuffle=False, drop_last=True)
    assert loader.steps_per_epoch == 3
    assert take_steps(loader, 5) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 1, 2], [3, 4, 5]]

    larger = ElasticLoader(range(10), 5, shuffle=False, drop_last=True)
    larger.load_state_dict(loader.state_dict())
    assert (larger.epoch, take_steps(larger, 1)) == (2, [[0, 1, 2, 3, 4]])


def test_a_trillion_samples_resume_without_being_listed():
    loader = ElasticLoader(range(10**12), 8)
    loader.load_state_dict(loader.state_dict() | {"epoch": 9, "cursor": 10**12 - 3})
    assert [len(step) for step in take_steps(loader, 2)] == [3, 8]


def test_the_world_may_appear_after_the_first_read():
    loader = ElasticLoader(range(8), 4, shuffle=False)
    assert take_steps(loader, 1) == [[0, 1, 2, 3]]
    with as_rank(1, 2):
        assert take_steps(loader, 1) == [[6, 7]]


def test_micro_batches_without_tokens_are_swapped_for_ones_with_tokens():
    tokens = [0, 3, 1, 0, 0, 0, 0, 0, 2]
    loader = ElasticLoader(tokens, 3, 1, shuffle=False, count=torch.sum)
    for expected in [
        [(3, 0.0), (3, 0.75), (1, 0.25)],
        [(2, 0.0), (2, 0.0), (2, 0.0)],
        [(2, 0.0), (2, 0.0), (2, 1.0)],
    ]:
        assert [(batch.item(), weight) for batch, weight in loader.micro_batches()] == expected
        loader.advance()


def test_the_search_for_tokens_ends_when_there_are_none():
    loader = ElasticLoader([0, 0], 2, count=torch.sum)
    assert [weight for _, weight in loader.micro_batches()] == [0.0]


@pytest.mark.parametrize("tokens", [-1, float("nan"), float("inf")])
def test_an_impossible_token_count_is_refused(tokens):
    with pytest.raises(ValueError, match="count returned"):
        ElasticLoader(range(4), 2, count=lambda batch: tokens).micro_batches()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset_length": 11}, "dataset_length=11 but now has dataset_length=10"),
        ({"seed": 1}, "seed=1 but now has seed=0"),
        ({"shuffle": False}, "shuffle=False but now has shuffle=True"),
        ({"format": 2}, "format 2"),
        ({"cursor": 10}, "damaged"),
    ],
)
def test_state_from_another_order_is_refused(change, message):
    loader = ElasticLoader(range(10), 4)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({"dataset": ChainDataset([])}, "map-style"),
        ({"dataset": iter([1])}, "map-style"),
        ({"dataset": DataLoader([1])}, "the dataset itself"),
        ({"dataset": []}, "empty"),
        ({"global_batch": 0}, "global_batch must be at least 1"),
        ({"micro_batch": 2.0}, "micro_batch must be an integer"),
        ({"global_batch": 11, "drop_last": True}, "lower global_batch"),
        ({"batch_size": 2}, "global_batch="),
        ({"sampler": [0]}, "Subset"),
        ({"batch_sampler": [[0]]}, "micro_batch="),
        ({"generator": torch.Generator()}, "seed="),
        ({"in_order": False}, "leave it out"),
        ({"count": 5}, "function"),
        ({"group": "dp"}, "1-D DeviceMesh"),
        ({"num_worker": 2}, "num_worker"),
    ],
)
def test_bad_arguments_are_refused_with_the_fix(arguments, fix):
    with pytest.raises((TypeError, ValueError), match=fix):
        ElasticLoader(**{"dataset": range(10), "global_batch": 4} | arguments)
