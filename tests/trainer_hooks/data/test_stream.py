"""ElasticStream in one process."""

import gc
import multiprocessing
import os
import random
import signal
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.trainer_hooks.data.streams import (
    LENGTHS,
    Packer,
    Stateful,
    collate_large,
    endless,
    flat,
    large,
    noisy,
    numbers,
    take_epochs,
    take_step,
    take_with_restarts,
    uneven,
)
from trainer_hooks import ElasticLoader, ElasticStream
from trainer_hooks.data.streams import packing, reading
from trainer_hooks.data.streams.order import Order
from trainer_hooks.data_source import Supervision, is_data_source
from trainer_hooks.training_data import TrainingData

STREAMS = len(LENGTHS)


def stream(source=uneven, streams=STREAMS, global_batch=12, **options):
    return ElasticStream(source, streams, global_batch, **{"micro_batch": 5, **options})


def resumed(data, after, source=None, **options):
    for _ in range(after):
        take_step(data)
    second = stream(source or data.source, data.streams, **options)
    second.load_state_dict(data.state_dict())
    return second


def test_the_order_takes_from_each_live_stream_in_turn():
    generator = random.Random(0)
    for _ in range(200):
        lengths = [generator.randrange(6) for _ in range(generator.randint(1, 6))]
        turns = [s for turn in range(6) for s, length in enumerate(lengths) if turn < length]
        for cursor in range(len(turns) + 3):
            counts = Order(len(lengths), 0, 0).counts(cursor, dict(enumerate(lengths)))
            assert counts == [turns[:cursor].count(s) for s in range(len(lengths))]


def test_the_order_and_the_state_are_those_of_format_1():
    data = stream(noisy, shuffle=8, seed=3, collate_fn=list)
    steps = [take_step(data) for _ in range(9)]
    last = [number for number, _ in steps[-1]]
    assert last == [4016, 4029, 4030, 6021, 6027, 6026, 3020, 3021, 3025, 16, 17, 25]
    assert steps[0][0] == (4001, 0.9024521609398773)
    assert data.state_dict()["block_digests"][0].hex() == "71cbc866e75805c9"


@pytest.mark.parametrize("shuffle", [False, True, 7])
@pytest.mark.parametrize("global_batch", [1, 3, 12, 317, 400])
def test_an_epoch_holds_each_sample_once_in_full_steps(global_batch, shuffle):
    data = stream(global_batch=global_batch, shuffle=shuffle)
    whole, rest = divmod(sum(LENGTHS), global_batch)
    for epoch in (1, 2):
        steps = take_epochs(data, epoch)
        assert sorted(flat(steps)) == numbers()
        assert list(map(len, steps)) == [global_batch] * whole + [rest] * bool(rest)


def test_drop_last_drops_only_a_short_step():
    assert list(map(len, take_epochs(stream(global_batch=100, drop_last=True), 2))) == [100] * 6
    assert len(take_epochs(stream(global_batch=317, drop_last=True), 2)) == 2


def test_endless_streams_never_end_an_epoch():
    data = stream(endless, 5)
    assert sorted(flat(take_step(data) for _ in range(50))) == list(range(600))
    assert data.epoch == 0 and is_data_source(data)


def test_a_shuffle_follows_the_seed_and_the_epoch():
    first, again, other = (stream(shuffle=True, seed=seed) for seed in (1, 1, 2))
    order = take_epochs(first)
    assert order == take_epochs(again)
    assert order not in (take_epochs(other), take_epochs(first, 2), take_epochs(stream()))


@pytest.mark.parametrize("shuffle", [False, 10])
@pytest.mark.parametrize("source", [uneven, noisy, Stateful, Packer])
def test_a_resume_at_any_step_goes_on_with_the_same_samples(source, shuffle, capfd):
    make = partial(stream, source, shuffle=shuffle, global_batch=23)
    make = partial(make, collate_fn=list) if source is noisy else make
    assert take_with_restarts(make, 2) == take_epochs(make(), 2)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"num_workers": 2, "prefetch_factor": 1}])
@pytest.mark.parametrize("source", [noisy, Packer])
def test_workers_change_neither_samples_nor_state(source, options):
    make = partial(stream, source, shuffle=6, collate_fn=list if source is noisy else None)
    plain, parallel = make(), make(**options)
    while plain.epoch < 2:
        assert take_step(parallel) == take_step(plain)
        assert parallel.state_dict() == plain.state_dict()
    parallel.close()
    assert not multiprocessing.active_children()


def test_spawned_workers_resume():
    options = {"collate_fn": collate_large, "num_workers": 1, "multiprocessing_context": "spawn"}
    data = resumed(stream(large, collate_fn=collate_large), 5, **options)
    assert take_epochs(data) == take_epochs(stream())[5:]
    data.close()


def spooled_bytes():
    files = (path for path in Path("/proc/self/fd").iterdir() if path.exists())
    return [512 * f.stat().st_blocks for f in files if "ftd-samples" in os.readlink(f)]


def test_large_samples_pass_between_workers_and_their_memory_is_freed():
    options = {"global_batch": 20, "drop_last": True, "shuffle": 3}
    data = stream(large, collate_fn=collate_large, num_workers=2, prefetch_factor=1, **options)
    gc.collect()
    others = len(spooled_bytes())
    assert take_epochs(data, 6) == take_epochs(stream(**options), 6)
    # What drop_last has dropped would be 100 samples, and what is read ahead is fewer.
    assert 0 < sum(spooled_bytes()) < 100 * 192_000
    data.close()
    gc.collect()
    assert len(spooled_bytes()) == others


def test_another_batch_size_goes_on_from_the_first_unconsumed_sample():
    first = flat(take_epochs(stream())[:7])
    rest = flat(take_epochs(resumed(stream(), 7, global_batch=50, micro_batch=None)))
    assert sorted(first + rest) == numbers()


def test_a_stateful_stream_is_not_read_again_from_its_start():
    reads = []
    take_step(resumed(stream(Stateful), 20, partial(Stateful, reads=reads)))
    assert {number // 1000 for number in reads} == {3, 6}  # the others are used up
    assert min(number % 1000 for number in reads) > 55


def test_each_step_reads_about_as_much():
    reads, by_step = [], []
    data = stream(lambda index, count: map(reads.append, range(10**6)), 64, 64, collate_fn=list)
    for _ in range(400):
        reads.clear()
        take_step(data)
        by_step.append(len(reads))
    assert max(by_step[1:]) <= 3 * 64


class WithStatefulIterator:
    def __init__(self, index, count, reads):
        self.open = partial(StatefulIterator, index, count, reads)

    def __iter__(self):
        return self.open()


class StatefulIterator(Stateful):
    def __iter__(self):
        return self

    def __next__(self):
        return next(super().__iter__())


def test_the_state_may_be_the_iterators():
    reads = []
    data = resumed(stream(partial(WithStatefulIterator, reads=reads)), 20)
    reads.clear()
    assert take_epochs(data) == take_epochs(stream())[20:]
    assert min(number % 1000 for number in reads) > 55


def test_a_large_state_is_taken_less_often():
    make = partial(stream, partial(Stateful, padding=10_000))
    assert take_with_restarts(make, every=3) == take_epochs(stream())
    data, positions = make(), set()
    while data.epoch == 0:
        take_step(data)
        positions.add(data.state_dict()["state_positions"][3])
    assert len(positions) == 4  # the start, and then every 40 samples or so


def test_a_state_that_loses_tokens_is_named_once_and_loses_none(capfd):
    forgetful = partial(stream, partial(Packer, forgets=True))
    whole = take_epochs(forgetful())
    assert take_epochs(resumed(forgetful(), 11)) == whole[11:]
    assert capfd.readouterr().err.count("is read again from its start") == 1
    assert take_with_restarts(forgetful, every=2) == whole


def test_a_changed_source_is_named_and_a_shorter_one_refused(capfd):
    take_step(resumed(stream(), 9, lambda index, count: (n + 1 for n in uneven(index, count))))
    assert capfd.readouterr().err.count("yields other samples than before") == 1
    with pytest.raises(ValueError, match=r"stream 0 is shorter than before .* --fresh"):
        take_step(resumed(stream(), 9, lambda index, count: list(uneven(index, count))[:9]))


def test_a_random_stream_with_a_state_is_named_and_not_read_again(capfd):
    class Random(Stateful):
        def __iter__(self):
            return (number + random.SystemRandom().random() for number in super().__iter__())

    reads = []
    take_step(resumed(stream(Random), 20, partial(Random, reads=reads)))
    assert min(number % 1000 for number in reads) > 55
    assert "yields other samples than before" in capfd.readouterr().err


@pytest.mark.parametrize("workers", [0, 2])
def test_long_skipping_is_a_phase_and_is_said_once(monkeypatch, workers):
    monkeypatch.setattr(reading, "SKIP_SLICE_S", 0)
    notices, phases = [], []

    @contextmanager
    def phase(name):
        phases.append(name)
        yield

    data = resumed(stream(), 15, num_workers=workers)
    data.report_to(Supervision(notices.append, phase, nullcontext))
    assert take_epochs(data) == take_epochs(stream())[15:]
    assert len(phases) > 5 and len(notices) == 1 and "read again" in notices[0]
    data.close()


def test_steps_that_are_not_read_count_too():
    data, whole = stream(), take_epochs(stream(), 2)
    for _ in range(30):
        data.advance()
    first, again = data.micro_batches(), data.micro_batches()
    assert data.epoch == 1 and len(first) == len(again) == 3
    assert take_step(data) == whole[30]


def test_skip_to_and_close():
    data, whole = stream(shuffle=True), take_epochs(stream(shuffle=True), 3)
    assert data.skip_to(1) == 0
    assert take_step(data) == whole[27]
    data.close()
    assert take_step(data) == whole[28]
    assert data.skip_to(2) and take_step(data) == whole[54]


def test_the_trainers_generators_are_left_alone():
    def draws(between):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        between()
        return torch.rand(()).item(), random.random(), np.random.random()

    data = stream(noisy, collate_fn=lambda samples: random.sample(samples, len(samples)))
    assert draws(lambda: take_epochs(data)) == draws(lambda: None)


def test_weights_follow_tokens_and_a_batch_without_any_is_replaced():
    def count(batch):
        return (batch >= 18).sum()

    data = stream(endless, 1, count=count, micro_batch=4)
    assert [(batch[0].item(), w) for batch, w in data.micro_batches()] == [(16, 0)] * 3
    data.advance()
    pairs = [(batch[0].item(), weight) for batch, weight in data.micro_batches()]
    assert pairs == [(16, 0), (16, 2 / 6), (20, 4 / 6)]


class SplitsAmongWorkers(IterableDataset):
    def __init__(self):
        self.generator, self.epoch = random.Random(0), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order, info = self.generator.sample(range(50), 50), get_worker_info()
        share = order[info.id :: info.num_workers] if info else order
        return (100 * self.epoch + number for number in share)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_iterable_dataset_is_one_whole_stream(workers):
    def make():
        return TrainingData(SplitsAmongWorkers(), 12, 1, shuffle=True, num_workers=workers)

    order = list(SplitsAmongWorkers())
    assert flat(take_with_restarts(make, 2, every=4)) == order + [100 + n for n in order]


def test_an_iterable_may_forward_its_attributes():
    class Forwards:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __iter__(self):
            return iter(self.inner)

    steps = take_with_restarts(lambda: stream(Forwards(Stateful(0, 1)), None), 2, every=3)
    assert flat(steps) == [*range(LENGTHS[0])] * 2


def test_each_epoch_of_a_stateful_iterable_begins_at_its_start():
    class Keeps:
        def __init__(self):
            self.left = deque(range(30))

        def __iter__(self):
            while self.left:
                yield self.left.popleft()

        def state_dict(self):
            return {"left": self.left}

        def load_state_dict(self, state):
            self.left = state["left"]

    assert flat(take_with_restarts(lambda: stream(Keeps(), None), 3, 4)) == [*range(30)] * 3


def test_workers_are_set_up_and_collate():
    def set_up(number):
        os.environ["NUMBER"] = str(number)

    def collate(samples):
        return [os.environ["NUMBER"]]

    data = stream(num_workers=2, worker_init_fn=set_up, collate_fn=collate)
    assert set(flat(take_epochs(data))) == {"0", "1"}
    data.close()


def test_a_workers_error_and_death_are_raised_and_a_retry_resumes(tmp_path):
    def failing(index, count):
        raise KeyError("no such shard")

    data = stream(failing, num_workers=1)
    with pytest.raises(KeyError, match="no such shard"):
        data.micro_batches()
    data.close()

    def dying_once(index, count):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return uneven(index, count)

    data = resumed(stream(), 5, dying_once, num_workers=1)
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        data.micro_batches()
    assert take_epochs(data) == take_epochs(stream())[5:]
    data.close()


def test_samples_and_states_survive_packing():
    whole = torch.arange(10_000.0).view(100, 100)
    tensors = [
        whole[3],
        whole[:4, :2].T,
        whole[0, 0],
        whole[:0],
        whole[1].bfloat16(),
        whole[1] > 150,
    ]
    packed = packing.pack(tensors)
    assert max(map(len, packed)) < 1000
    [decoded] = packing.decode_state(packing.encode_state([tensors]))
    for copies in (packing.unpack(packed), decoded):
        torch.testing.assert_close(copies, tensors, rtol=0, atol=0)
    samples = [*tensors, np.arange(3), np.float32(2), {1: "a"}, {"a"}, "b", object()]
    assert len({packing.digest([sample]) for sample in samples}) == len(samples)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"streams": 3}, "streams=7 but now has streams=3"),
        ({"seed": 1}, "seed=0 but now has seed=1"),
        ({"shuffle": 9}, "shuffle=0 but now has shuffle=9"),
    ],
)
def test_a_change_of_the_order_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        stream(**change).load_state_dict(stream().state_dict())


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (stream().state_dict() | {"format": 2}, "has format 2"),
        (stream().state_dict() | {"states": []}, "damaged"),
        ({"format": 1}, "lacks block_digests"),
        (ElasticLoader(range(3), 1).state_dict(), "saved by an ElasticLoader"),
    ],
)
def test_a_foreign_state_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        stream().load_state_dict(state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": uneven(0, 1)}, "only once"),
        ({"source": DataLoader([1])}, "pass it the dataset"),
        ({"source": "data/*.parquet"}, "cannot read a str"),
        ({"source": lambda index, count: None}, "returned a NoneType"),
        ({"source": lambda index, count: []}, "all streams are empty"),
        ({"global_batch": 400, "drop_last": True}, "would drop them all"),
        ({"streams": 0}, "streams must be at least 1"),
        ({"shuffle": -1}, "shuffle must be at least 1"),
        ({"batch_size": 4}, "ElasticStream takes no batch_size"),
        ({"prefetch_factor": 4}, "num_workers"),
        ({"count": 3}, "count must be a function"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stream(**arguments).micro_batches()


def test_the_loader_points_to_the_stream():
    with pytest.raises(TypeError, match="ElasticStream"):
        ElasticLoader(SplitsAmongWorkers(), 4)
