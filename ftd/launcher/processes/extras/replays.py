"""What an import does that each trainer repeats, after the script's lines that come before it."""

import logging
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ftd.launcher.processes import internals

_MAX_DRAWS = 2000


class SharedSettings:
    """The path, the filters of warnings and the loggers, as they were before an import."""

    def __init__(self) -> None:
        self._path, self._filters = [*sys.path], [*warnings.filters]
        self._loggers = {*internals.existing_loggers()}

    def replays(self) -> Iterator[Callable[[], object]]:
        if added := [entry for entry in sys.path if entry not in self._path]:
            old = (index for index, entry in enumerate(sys.path) if entry in self._path)
            front = [entry for entry in sys.path[: max(old, default=0)] if entry in added]
            yield partial(_extend_path, front, added)
        if filters := [each for each in warnings.filters if each not in self._filters]:
            yield partial(_put_filters_first, filters)
        streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        for logger in {*internals.existing_loggers()} - self._loggers:
            yield partial(_renew_logger, logger, streams)


def count_draws(earlier: tuple[Any, ...]) -> int | None:
    """How many words `random` has given since it was in that state, or None if it was seeded."""
    now, stream = random.getstate(), random.Random(0)
    stream.setstate(earlier)
    for count in range(_MAX_DRAWS):
        if stream.getstate() == now:
            return count
        stream.getrandbits(32)
    return None


def reseed(bits: Any) -> None:
    bits.state = type(bits)().state


def _extend_path(front: list[str], added: list[str]) -> None:
    sys.path[:0] = [entry for entry in front if entry not in sys.path]
    sys.path += [entry for entry in added if entry not in sys.path]


def _put_filters_first(added: list[Any]) -> None:
    filters: Any = warnings.filters
    filters[:] = [*added, *(each for each in filters if each not in added)]


def _renew_logger(logger: logging.Logger, streams: dict[str, Any]) -> None:
    """Undoes `logging.config`, which disables those that exist, and follows a new `sys.stderr`."""
    logger.disabled = False
    for handler in logger.handlers:
        for name, stream in streams.items():
            if type(handler) is logging.StreamHandler and handler.stream is stream:
                handler.stream = getattr(sys, name)
                if "flush" in vars(handler):  # transformers binds the stream's
                    handler.flush = handler.stream.flush  # type: ignore[method-assign]
