"""Seeds the global generators for a dataset's code, and keeps the trainer's as they were."""

import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch.utils.data import get_worker_info

from trainer_hooks.rng_caches import NumpyStateCache

_NUMPY_STATE = NumpyStateCache()


def reseed(key: bytes) -> None:
    # All three are Mersenne Twisters: given one seed, they would yield related numbers.
    for_torch, for_python, for_numpy = struct.unpack_from("<QQI", hashlib.blake2s(key).digest())
    # `torch.manual_seed` would reseed every CUDA device too.
    torch.default_generator.manual_seed(for_torch)
    random.seed(for_python)
    np.random.seed(for_numpy)


def trainers_generators_preserved() -> AbstractContextManager[None]:
    """A worker's generators are its own; the trainer's feed dropout and are checkpointed."""
    return _generators_preserved() if get_worker_info() is None else nullcontext()


@contextmanager
def _generators_preserved() -> Iterator[None]:
    torch_state = torch.default_generator.get_state()
    python_state = random.getstate()
    numpy_state = _NUMPY_STATE.current()
    if numpy_state["bit_generator"] == "MT19937":  # set_state reads a list ten times as fast
        words = numpy_state["state"]
        numpy_state = numpy_state | {"state": words | {"key": words["key"].tolist()}}
    try:
        yield
    finally:
        torch.default_generator.set_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
