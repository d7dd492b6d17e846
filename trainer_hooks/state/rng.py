"""The process-wide random number generators."""

import ctypes
import hashlib
import random
from array import array
from typing import Any, NamedTuple

import numpy.random
import torch

from trainer_hooks.state.values import Encoder, Node, TensorRef, byte_tensor, decode


class RandomState(NamedTuple):
    cpu: torch.Tensor
    cuda: torch.Tensor | None
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def current(cls, numpy_state: Any = None) -> "RandomState":
        return cls(
            torch.get_rng_state(),
            torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
            random.getstate(),
            numpy_state or numpy.random.get_state(legacy=False),
        )

    def encode(self) -> Node:
        version, words, gaussian = self.python
        return {
            "cpu": self.cpu.numpy().tobytes(),
            "cuda": None if self.cuda is None else self.cuda.numpy().tobytes(),
            "python": [version, array("I", words).tobytes(), gaussian],
            "numpy": Encoder().encode(self.numpy, "numpy.random"),
        }


class NumpyStateCache:
    """get_state() takes 0.1 ms, and most training loops never draw from NumPy."""

    _MT19937_BYTES = 625 * 4  # the key and the position

    def __init__(self) -> None:
        self._words = b""
        self._state: Any = None
        self._generator: Any = None
        self._memory: Any = None

    def current(self) -> Any:
        generator = numpy.random.get_bit_generator()  # type: ignore[attr-defined]
        if type(generator) is not numpy.random.MT19937:
            return numpy.random.get_state(legacy=False)
        if generator is not self._generator:
            window = ctypes.c_char * self._MT19937_BYTES
            self._generator = generator
            self._memory = window.from_address(generator.ctypes.state_address)
        words = self._memory.raw
        # A spare Gaussian can be used up without a change to the words.
        if words != self._words or self._state["has_gauss"]:
            self._words, self._state = words, numpy.random.get_state(legacy=False)
        return self._state


def restore_random_state(node: Node) -> None:
    torch.set_rng_state(byte_tensor(node["cpu"]))
    if node["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(byte_tensor(node["cuda"]))
    version, words, gaussian = node["python"]
    random.setstate((version, tuple(array("I", words)), gaussian))
    numpy.random.set_state(decode(node["numpy"], _no_tensors))


def derive_random_state(saved: bytes, step: int, rank: int) -> None:
    """Seeds a rank that has no state of its own to go back to."""
    digest = hashlib.blake2b(f"{step} {rank} ".encode() + saved).digest()
    torch.manual_seed(int.from_bytes(digest[:8]))
    random.seed(int.from_bytes(digest[8:32]))
    numpy.random.seed(int.from_bytes(digest[32:36]))


def _no_tensors(ref: TensorRef) -> torch.Tensor:
    raise AssertionError(f"{ref.key} is too large for a generator's state")
