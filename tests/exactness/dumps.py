"""All of a rank's state at its end, flattened by path with no help from ftd."""

import pickle
import random
from collections.abc import Mapping

import numpy
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def write_dump(folder, script, steps):
    learner = script.learner
    parts = {
        "net": learner.module,
        "opt": learner.optimizer,
        "sched": learner.scheduler,
        "amp": learner.scaler,
        "feed": script.loader,
        **script.extras.held(),
    }
    # Each generator is one value: one that is wrong is wrong in every word.
    dump = {
        "steps": steps,
        "random.torch": torch.get_rng_state().numpy().tobytes(),
        "random.python": random.getstate(),
        "random.numpy": _numpy_state(),
    }
    for name, part in parts.items():
        dump.update(_flatten(name, part.state_dict() if hasattr(part, "state_dict") else part))
    folder.mkdir(exist_ok=True)
    (folder / f"rank{dist.get_rank()}.pickle").write_bytes(pickle.dumps(dump))


def read_dumps(folder, size):
    return [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(size)]


def _numpy_state():
    kind, words, *rest = numpy.random.get_state()
    return kind, words.tobytes(), *rest


def _flatten(path, value):
    if isinstance(value, Mapping):
        # A DTensor is gathered by a collective, so all ranks must go in one order.
        for key in sorted(value, key=str):
            yield from _flatten(f"{path}.{key}", value[key])
    elif isinstance(value, list | tuple):
        yield path, f"a {type(value).__name__} of {len(value)}"
        for index, item in enumerate(value):
            yield from _flatten(f"{path}.{index}", item)
    elif isinstance(value, torch.Tensor):
        yield path, (value.full_tensor() if isinstance(value, DTensor) else value).detach().numpy()
    else:
        yield path, value
