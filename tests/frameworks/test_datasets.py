"""ElasticStream over `datasets` in streaming mode."""

from types import SimpleNamespace

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.trainer_hooks.data.streams import flat, take_epochs, take_step, take_with_restarts
from trainer_hooks import ElasticStream
from trainer_hooks.training_data import TrainingData

ROWS = [70, 9, 41, 100]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for shard, rows in enumerate(ROWS):
        table = pa.table({"id": range(1000 * shard, 1000 * shard + rows)})
        pq.write_table(table, folder / f"{shard}.parquet", row_group_size=16)
    files = sorted(map(str, folder.iterdir()))
    return datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "cache"))


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that `datasets` would have slept."""
    asked = []
    monkeypatch.setattr(datasets.iterable_dataset, "time", SimpleNamespace(sleep=asked.append))
    return asked


def ids(rows):
    return [int(row["id"]) for row in rows]


def stream(dataset, streams=None, **options):
    return ElasticStream(dataset, streams, 17, 5, collate_fn=ids, **options)


def doubled(batch):
    return {"id": [2 * number + half for number in batch["id"] for half in (0, 1)]}


def negated(dataset):
    return dataset.map(lambda row: {"id": -1 - row["id"]})


def mixed(dataset, **options):
    return datasets.interleave_datasets([dataset, negated(dataset).skip(0)], **options)


def generated(dataset):
    def rows(shards):
        return ({"id": 1000 * shard + row} for shard in shards for row in range(ROWS[shard]))

    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})


# How each is built, its streams, and what is said of it.
PIPELINES = {
    "plain": (lambda d: d, 4, None),
    "generated": (generated, 4, None),
    "torch": (lambda d: d.with_format("torch"), 4, None),
    "batched_map": (lambda d: d.map(doubled, batched=True, batch_size=7), 4, None),
    "filter": (lambda d: d.filter(lambda row: row["id"] % 3), 4, None),
    "concatenated": (lambda d: datasets.concatenate_datasets([d, generated(d)]), 8, None),
    "shuffle": (lambda d: d.shuffle(seed=1, buffer_size=20), 4, "shuffles in its place"),
    "shuffle_map": (lambda d: negated(d.shuffle(seed=1, buffer_size=20)), 4, "in its place"),
    "shuffle_batched": (
        lambda d: d.shuffle(seed=1, buffer_size=20).map(doubled, batched=True, batch_size=7),
        4,
        "in its place",
    ),
    "shuffle_in_mix": (
        lambda d: datasets.concatenate_datasets([d.shuffle(seed=1), generated(d)]),
        8,
        "in its place",
    ),
    "take": (lambda d: d.take(100), 1, "since take()"),
    "skip": (lambda d: d.skip(100), 1, "since skip()"),
    "interleave": (mixed, 1, "since interleave_datasets()"),
    "mixture": (lambda d: mixed(d, probabilities=[0.8, 0.2], seed=0), 1, "since interleave"),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_an_epoch_is_the_datasets_rows_through_any_restart(shards, name, capfd):
    build, streams, remark = PIPELINES[name]
    dataset = build(shards)
    data = stream(dataset, 16)
    first, second = take_epochs(data), take_epochs(data, 2)
    assert data.streams == streams
    assert sorted(flat(first)) == sorted(ids(dataset))
    said = capfd.readouterr().err.splitlines()
    assert [remark in line for line in said] == [True] * bool(remark)
    assert take_with_restarts(lambda: stream(dataset, 16), 2, every=3) == first + second
    assert set(capfd.readouterr().err.splitlines()) == set(said)


def test_workers_do_not_split_a_stream_again_and_epochs_differ(shards):
    dataset = shards.shuffle(seed=1, buffer_size=20)
    data = stream(dataset, 2, num_workers=2)
    first, second = take_epochs(data), take_epochs(data, 2)
    data.close()
    assert first + second == take_epochs(stream(dataset, 2), 2)
    assert first != second and sorted(flat(first)) == sorted(flat(second))


def test_a_split_by_node_is_undone(shards, capfd):
    from datasets.distributed import split_dataset_by_node

    assert take_epochs(stream(split_dataset_by_node(shards, 1, 2))) == take_epochs(stream(shards))
    assert "split_dataset_by_node is undone" in capfd.readouterr().err


def test_a_shuffle_that_chooses_the_rows_is_kept(shards, capfd):
    dataset = shards.shuffle(seed=1, buffer_size=20).skip(100)
    epoch = take_with_restarts(lambda: stream(dataset), every=3)
    assert flat(epoch) == ids(dataset)
    assert "leaves out the buffer" in capfd.readouterr().err


def test_a_shuffled_dataset_is_still_shuffled_and_is_itself_unchanged(shards):
    dataset = shards.shuffle(seed=1, buffer_size=200)
    before = ids(dataset)
    of_first_shard = [number for number in flat(take_epochs(stream(dataset))) if number < 1000]
    assert of_first_shard != sorted(of_first_shard) and ids(dataset) == before


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_resume_maps_no_row_from_the_start_again(shards, is_shuffled):
    mapped = []
    dataset = shards.shuffle(seed=1, buffer_size=20) if is_shuffled else shards
    dataset = dataset.map(lambda row: mapped.append(row["id"]) or row)
    first, second = stream(dataset), stream(dataset)
    for _ in range(9):
        take_step(first)
    mapped.clear()
    second.load_state_dict(first.state_dict())
    take_step(second)
    assert min(number % 1000 for number in mapped) > (20 if is_shuffled else 40)


def test_a_shuffle_buffer_inside_a_wrapper_is_found_out_and_loses_no_row(shards, capfd):
    class Wrapper:
        def __init__(self, index, count):
            self.dataset = shards.shuffle(seed=1, buffer_size=20).shard(count, index)
            self.state_dict = self.dataset.state_dict
            self.load_state_dict = self.dataset.load_state_dict

        def __iter__(self):
            return iter(self.dataset)

    assert take_with_restarts(lambda: stream(Wrapper, 2), every=2) == take_epochs(
        stream(Wrapper, 2)
    )
    assert "is read again from its start" in capfd.readouterr().err


def test_shuffled_streams_do_not_each_pause_as_they_end(shards, pauses):
    dataset = shards.shuffle(seed=1, buffer_size=20)
    data = stream(lambda index, count: dataset.shard(count, index), 4)
    take_epochs(data)
    take_step(data)
    assert pauses and not any(pauses)
    data.close()
    assert sum(pauses) == datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN > 0


def test_a_frameworks_dataset_is_split_by_its_shards(shards):
    data = TrainingData(shards, 17, 1, micro_batch=5, shuffle=True, collate_fn=ids)
    assert data.source.streams == len(ROWS) and data.steps_per_epoch is None
    assert take_epochs(data) == take_epochs(stream(shards))
