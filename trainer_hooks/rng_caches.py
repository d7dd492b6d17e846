"""Cheap reads of Python's and NumPy's global generators, for code that runs at every step."""

import random
from typing import Any

import numpy

from trainer_hooks.internals import memory_at, python_rng_reader


class PythonStateCache:
    """Calls `random.getstate()` only after a change, since most loops never draw from it."""

    def __init__(self) -> None:
        self._read = python_rng_reader()
        self._seen: object = None
        self._state: Any = None

    def current(self) -> Any:
        if (now := self._read()) != self._seen:
            self._seen, self._state = now, random.getstate()
        return self._state


class NumpyStateCache:
    """Calls NumPy's `get_state()`, 0.1 ms, only after a change. Most loops never draw from it."""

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
            self._generator = generator
            self._memory = memory_at(generator.ctypes.state_address, self._MT19937_BYTES)
        words = self._memory.raw
        # A spare Gaussian can be used up without a change to the words.
        if words != self._words or self._state["has_gauss"]:
            self._words, self._state = words, numpy.random.get_state(legacy=False)
        return self._state
