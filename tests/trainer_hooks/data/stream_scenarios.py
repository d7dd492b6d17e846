"""Run as a program: four gloo ranks read streams together, and each pickles its findings."""

import multiprocessing
import pickle
import sys
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests.trainer_hooks.data.streams import (
    LENGTHS,
    Packer,
    Stateful,
    collate_large,
    large,
    listed,
    uneven,
)
from trainer_hooks import ElasticStream
from trainer_hooks.data.streams import reading
from trainer_hooks.data_source import Supervision

RANKS = 4


def count_tokens(batch):
    """Whole steps have none, and in others only some ranks have any."""
    return (batch % 3 * (batch % 1000 // 10 % 3 > 0)).sum()


# Each has a step that is shorter than the group, or leaves most ranks without a stream.
CASES = {
    "uneven": partial(ElasticStream, uneven, len(LENGTHS), 21, 2),
    "unsplit": partial(ElasticStream, uneven, len(LENGTHS), 35, None, shuffle=True),
    "one_stream": partial(ElasticStream, range(74), None, 12, 2),
    "packed": partial(ElasticStream, Packer, 2, 15, 3, shuffle=5),
    "tokens": partial(ElasticStream, Stateful, len(LENGTHS), 21, 2, count=count_tokens),
    "workers": partial(
        ElasticStream, large, len(LENGTHS), 21, 4, num_workers=1, collate_fn=collate_large
    ),
}


def record(data, steps=None):
    """Returns each step's micro-batches and weights, and the state after it."""
    found = []
    while data.epoch < 1 and len(found) != steps:
        pairs = [(listed(batch), weight) for batch, weight in data.micro_batches()]
        # It must not wait for any other rank.
        with mock.patch("trainer_hooks.data.peers.dist", None):
            data.advance()
            found.append((pairs, data.state_dict()))
    data.close()
    return found


def through_a_resize(make, trio):
    """Four ranks read three steps, and three of them read the rest."""
    found = record(make(), 3)
    if dist.get_rank() > 0:
        second = make(group=trio)
        second.load_state_dict(found[-1][1])
        found += record(second)
    return found


def refusal(data):
    try:
        data.micro_batches()
    except ValueError as error:
        return str(error)


def excused_steps(streams):
    excused = mock.Mock(side_effect=nullcontext)
    data = ElasticStream(lambda index, count: range(80 // count), streams, 16)
    data.report_to(Supervision(print, nullcontext, excused))
    record(data)
    return excused.call_count


def play(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=RANKS, rank=rank
    )
    trio = dist.new_group([1, 2, 3])
    reading.SKIP_SLICE_S = 0
    findings = {name: through_a_resize(make, trio) for name, make in CASES.items()}
    findings |= {
        "other_workers": record(CASES["uneven"](num_workers=rank % 3)),
        "own_seed": refusal(ElasticStream(uneven, 2, seed=rank)),
        "own_shard": refusal(ElasticStream(range(rank, 100, RANKS))),
        "excused": [excused_steps(1), excused_steps(RANKS)],
    }
    Path(folder, str(rank)).write_bytes(pickle.dumps(findings))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=play, args=(rank, sys.argv[1])) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
