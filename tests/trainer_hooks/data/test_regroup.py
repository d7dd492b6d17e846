"""A change of ranks within a process, and micro-batches of one shape. The ranks are threads."""

import multiprocessing
import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import pytest
import torch

from trainer_hooks import ElasticLoader, ElasticStream
from trainer_hooks.data.peers import Peers
from trainer_hooks.data.sampling import Share
from trainer_hooks.training_data import TrainingData

here = threading.local()


class Interrupted(BaseException):
    pass


class Group:
    """Each rank's collective number `fails_at` raises."""

    def __init__(self, size, fails_at=None):
        self.size, self.fails_at = size, fails_at
        self.values, self.barrier = [None] * size, threading.Barrier(size, timeout=60)

    def gather(self, value):
        here.calls += 1
        if here.calls == self.fails_at:
            raise Interrupted
        self.values[here.rank] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values

    def read(self, loaders):
        def read_one(rank):
            here.group, here.rank, here.calls = self, rank, 0
            return [(batch.tolist(), weight) for batch, weight in loaders[rank].micro_batches()]

        with ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(read_one, range(self.size)))


@pytest.fixture(autouse=True)
def ranks_are_threads(monkeypatch):
    for name, method in {
        "share": property(lambda _: Share(here.rank, here.group.size)),
        "gather": lambda _, value: here.group.gather(value),
        "sum": lambda _, values: list(map(sum, zip(*here.group.gather(values), strict=True))),
        "swap": lambda _, parcels: [sent[here.rank] for sent in here.group.gather(parcels)],
    }.items():
        monkeypatch.setattr(Peers, name, method)


def loader(**options):
    return ElasticLoader(range(31), 12, 4, **options)


def stream(**options):
    return ElasticStream(lambda index, count: range(index, 31, count), 5, 12, 4, **options)


def sample_weights(ranks):
    """Each sample's weight in the averaged gradient."""
    weights = Counter()
    for batch, weight in (pair for pairs in ranks for pair in pairs if pair[1]):
        weights.update(dict.fromkeys(batch, weight / len(batch) / len(ranks)))
    return dict(weights)


def undisturbed(make):
    alone, steps = make(), []
    for _ in range(4):
        steps.append(pytest.approx(sample_weights(Group(1).read([alone]))))
        alone.advance()
    return steps


@pytest.mark.parametrize("make", [loader, stream])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_fixed_shape_is_the_same_at_every_size_and_the_weights_are_exact(make, size):
    loaders = [make(fixed_shape=True) for _ in range(size)]
    for step, expected in enumerate(undisturbed(make)):
        ranks = Group(size).read(loaders)
        assert sample_weights(ranks) == expected
        shapes = [4] * -(-3 // size) if step != 2 else [4, 3]
        assert [[len(batch) for batch, _ in pairs] for pairs in ranks] == [shapes] * size
        for each in loaders:
            each.advance()


@pytest.mark.parametrize("kind", [ElasticLoader, ElasticStream])
@pytest.mark.parametrize(("micro_batch", "text"), [(None, "needs micro_batch"), (5, "multiple")])
def test_a_shape_that_cannot_be_fixed_is_refused(kind, micro_batch, text):
    with pytest.raises(ValueError, match=text):
        kind(range(31), global_batch=12, micro_batch=micro_batch, fixed_shape=True)


@pytest.mark.parametrize("make", [loader, stream])
@pytest.mark.parametrize("fails_at", [1, 2, 3, None])
def test_a_spoilt_step_is_dealt_again_to_survivors_and_joiners(make, fails_at):
    loaders = [make(count=len) for _ in range(3)]
    for expected, size in zip(undisturbed(make), [2, 4, 4, 1], strict=True):
        with suppress(Interrupted):
            Group(len(loaders), fails_at).read(loaders)
        loaders = loaders[1 : size + 1]
        joiners = [make(count=len) for _ in range(size - len(loaders))]
        for joiner in joiners:
            joiner.load_state_dict(loaders[0].state_dict())
        loaders += joiners
        for each in loaders:
            each.regroup()
        assert sample_weights(Group(size).read(loaders)) == expected
        for each in loaders:
            each.advance()


@pytest.mark.parametrize("make", [loader, stream])
def test_workers_follow_a_change_of_ranks(make):
    expected = undisturbed(make)
    here.group, here.rank, here.calls = Group(1), 0, 0
    with closing(make(num_workers=1)) as survivor:
        start = survivor.state_dict()
        list(survivor.micro_batches())
        workers = set(multiprocessing.active_children())
        survivor.advance()
        (joiner := make()).load_state_dict(survivor.state_dict())
        survivor.regroup()
        assert sample_weights(Group(2).read([joiner, survivor])) == expected[1]
        survivor.load_state_dict(start)
        survivor.regroup()
        assert sample_weights(Group(1).read([survivor])) == expected[0]
        assert workers and set(multiprocessing.active_children()) == workers


def test_large_samples_that_were_read_ahead_are_freed():
    def source(index, count):
        return (torch.full((1 << 14,), value) for value in range(index, 1000, count))

    here.group, here.rank, here.calls = Group(1), 0, 0
    with closing(ElasticStream(source, 2, 4, 4, num_workers=2)) as data:
        held = []
        for _ in range(3):
            data.regroup()
            [(batch, _)] = data.micro_batches()
            assert sorted(batch[:, -1].tolist()) == [0, 1, 2, 3]
            held.append(os.fstat(data._team.spool._file).st_blocks * 512)
        data._team.start_over()
        assert max(held) > os.fstat(data._team.spool._file).st_blocks == 0


def test_a_source_that_cannot_regroup_is_closed_and_given_its_state():
    calls = []

    class Source:
        epoch = micro_batches = advance = skip_to = None
        state_dict = staticmethod(lambda: {"at": 3})
        load_state_dict = calls.append
        close = staticmethod(partial(calls.append, "close"))

    TrainingData(Source(), None, 1).regroup()
    assert calls == ["close", {"at": 3}]
