"""How fast ElasticStream yields samples, against a plain DataLoader over the same source.

    python benchmarks/streams.py [--seconds 1] [--workers 0 2] [--sources generator packed]

Both run in one process, by turns, with nothing to train. Exits 1 if a target is missed.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from report import Report
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainer_hooks import ElasticStream

TARGET = 0.8
TURNS = 5
USUAL_SOURCES = ["generator", "packed", "parquet", "integers"]  # images take gigabytes
SHARDS, ROWS, TOKENS = 16, 4000, 512
Source = Callable[[int, int], Iterable[Any]]


def integers(index: int, count: int) -> Iterator[int]:
    return itertools.count(index, count)


def generated(index: int, count: int) -> Iterator[tuple[torch.Tensor, int]]:
    generator = torch.Generator().manual_seed(index)
    for number in itertools.count(index, count):
        yield torch.randn(1024, generator=generator), number


def images(index: int, count: int) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(index)
    while True:
        yield torch.randn(3, 224, 224, generator=generator)


class Packed:
    """Packs documents into sequences. Its state holds the leftover tokens."""

    def __init__(self, index: int, count: int) -> None:
        self.generator = np.random.default_rng(index)
        self.leftover: list[int] = []

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            while len(self.leftover) < TOKENS:
                length = self.generator.integers(20, 800)
                self.leftover += self.generator.integers(50_000, size=length).tolist()
            sequence, self.leftover = self.leftover[:TOKENS], self.leftover[TOKENS:]
            yield torch.tensor(sequence)

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator.bit_generator.state, "leftover": self.leftover}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.generator.bit_generator.state, self.leftover = state["generator"], state["leftover"]


def parquet(folder: Path) -> Any:
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = [str(folder / f"{shard}.parquet") for shard in range(SHARDS)]
    for shard, file in enumerate(files):
        tokens = np.random.default_rng(shard).integers(50_000, size=(ROWS, 128), dtype=np.int32)
        pq.write_table(pa.table({"input_ids": list(tokens)}), file, row_group_size=500)
    dataset = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder))
    return dataset.with_format("torch")


class SplitAmongWorkers(IterableDataset[Any]):
    """The usual way to give a DataLoader such a source: one stream for each worker."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        return iter(self.source(info.id, info.num_workers) if info else self.source(0, 1))


def plain_steps(source: Any, shape: argparse.Namespace, workers: int) -> Iterator[None]:
    dataset = SplitAmongWorkers(source) if callable(source) else source
    loader = DataLoader(dataset, shape.micro_batch, num_workers=workers)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    while True:
        list(itertools.islice(batches, shape.global_batch // shape.micro_batch))
        yield


def elastic_steps(source: Any, shape: argparse.Namespace, workers: int) -> Iterator[None]:
    data = ElasticStream(
        source, shape.streams, shape.global_batch, shape.micro_batch, num_workers=workers
    )
    try:
        while True:
            data.micro_batches()
            data.advance()
            data.state_dict()  # as a rescue asks at each boundary
            yield
    finally:
        data.close()


def steps_a_second(steps: Iterator[None], seconds: float) -> float:
    # What workers prepared while the other loader had its turn would come for free.
    for timed in (seconds / 3, seconds):
        began, done = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < timed:
            next(steps)
            done += 1
    return done / elapsed


def compare(source: Any, shape: argparse.Namespace, workers: int) -> tuple[float, float, float]:
    """Returns the median samples a second of the DataLoader and the stream, and of their ratio."""
    loaders = [steps(source, shape, workers) for steps in (plain_steps, elastic_steps)]
    rates = [[steps_a_second(steps, shape.seconds) for steps in loaders] for _ in range(TURNS + 1)]
    del rates[0]  # which starts the workers and opens the streams
    plain, elastic = (shape.global_batch * statistics.median(r) for r in zip(*rates, strict=True))
    return plain, elastic, statistics.median(ours / theirs for theirs, ours in rates)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        sources: dict[str, tuple[str, Callable[[], Any], bool]] = {
            "generator": ("A generator of 4 KiB tensors", lambda: generated, True),
            "packed": (f"Packed sequences of {TOKENS} tokens", lambda: Packed, True),
            "parquet": ("`datasets` on Parquet", partial(parquet, Path(folder)), True),
            "images": ("A generator of 588 KiB tensors", lambda: images, True),
            "integers": ("Integers that cost nothing", lambda: integers, False),
        }
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--sources", nargs="+", choices=sources, default=USUAL_SOURCES)
        parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
        parser.add_argument("--seconds", type=float, default=1, help="of each turn")
        parser.add_argument("--streams", type=int, default=64)
        parser.add_argument("--global-batch", type=int, default=512)
        parser.add_argument("--micro-batch", type=int, default=8)
        shape = parser.parse_args()
        torch.set_num_threads(1)
        report = Report("Source", "Workers", "DataLoader", "ElasticStream", "Ratio", "Target")
        for name in shape.sources:
            title, build, has_target = sources[name]
            source = build()
            for workers in shape.workers:
                *rates, ratio = compare(source, shape, workers)
                verdict = report.verdict("80%", ratio >= TARGET) if has_target else "none"
                speeds = (f"{rate:,.0f}/s" for rate in rates)
                report.add(title, str(workers), *speeds, f"{ratio:.0%}", verdict)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
