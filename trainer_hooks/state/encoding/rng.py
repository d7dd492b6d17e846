"""Reads, sets and seeds the process-wide random number generators."""

import hashlib
import random
from array import array
from typing import Any, NamedTuple

import msgspec
import numpy.random
import torch

from trainer_hooks.state.encoding.values import Encoder, Node, decode, node_digest
from trainer_hooks.state.tensors.memory import byte_tensor

GENERATORS = ("torch", "cuda", "python", "numpy")


class RandomState(NamedTuple):
    """The state of every generator at one moment."""

    cpu: torch.Tensor
    cuda: torch.Tensor | None
    python: tuple[Any, ...]
    numpy: Any

    @classmethod
    def current(cls, python_state: Any = None, numpy_state: Any = None) -> "RandomState":
        return cls(
            torch.get_rng_state(),
            torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
            python_state or random.getstate(),
            numpy_state or numpy.random.get_state(legacy=False),
        )

    def encode(self) -> dict[str, Node]:
        """Returns each generator's state, by its name in `GENERATORS`."""
        version, words, gaussian = self.python
        return {
            "torch": self.cpu.numpy().tobytes(),
            "cuda": None if self.cuda is None else self.cuda.numpy().tobytes(),
            "python": [version, array("I", words).tobytes(), gaussian],
            "numpy": Encoder().encode(self.numpy, "numpy.random"),
        }

    def put_back(self) -> None:
        for name, node in self.encode().items():
            set_generator(name, node)


def generator_digests(nodes: dict[str, Node]) -> dict[str, int]:
    return {name: node_digest(node) for name, node in nodes.items()}


def set_generator(name: str, node: Node) -> None:
    if name == "torch":
        torch.set_rng_state(byte_tensor(node))
    elif name == "python":
        version, words, gaussian = node
        random.setstate((version, tuple(array("I", words)), gaussian))
    elif name == "numpy":
        numpy.random.set_state(decode(node))
    elif node is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(byte_tensor(node))


def seed_generator(name: str, *material: Node) -> None:
    """Seeds a generator, for a rank with no saved state. Equal material gives equal streams."""
    digest = hashlib.blake2b(msgspec.msgpack.encode([name, *material])).digest()
    if name == "torch":
        torch.default_generator.manual_seed(int.from_bytes(digest[:8]))
    elif name == "python":
        random.seed(int.from_bytes(digest))
    elif name == "numpy":
        numpy.random.seed(int.from_bytes(digest[:4]))
    else:
        torch.cuda.manual_seed_all(int.from_bytes(digest[:8]))
