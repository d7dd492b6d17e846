"""The weights that make the averaged gradient that of the whole global batch.

DDP and FSDP divide the summed gradient by the number of ranks; each weight undoes that.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, SupportsFloat

from trainer_hooks.data.sampling import Piece

Count = Callable[[Any], SupportsFloat]

# How many later micro-batches, or steps of a stream, are searched for one that has tokens.
STAND_IN_SEARCH = 64


class Counted(NamedTuple):
    """A micro-batch and its tokens."""

    batch: Any
    tokens: float
    is_real: bool  # and not padding


def sample_weights(pieces: Iterable[Piece], samples: int, ranks: int) -> list[float]:
    """Weights a rank's micro-batches by their share of the step's `samples`."""
    return [0.0 if padding else (stop - start) * ranks / samples for start, stop, padding in pieces]


def count_tokens(count: Count, batch: Any) -> float:
    tokens = float(count(batch))
    if not 0 <= tokens < math.inf:
        raise ValueError(f"count returned {tokens}: it must return a number of tokens, or 0")
    return tokens


def counted(count: Count, pairs: Iterable[tuple[Any, float]]) -> list[Counted]:
    return [Counted(batch, count_tokens(count, batch), weight > 0) for batch, weight in pairs]


def real_tokens(batches: Iterable[Counted]) -> float:
    return sum(tokens for _, tokens, is_real in batches if is_real)


def with_tokens(batches: Iterable[Counted]) -> list[Any]:
    return [batch for batch, tokens, _ in batches if tokens]


def token_weighted(
    batches: Iterable[Counted], step_tokens: float, ranks: int, stand_ins: Sequence[Any]
) -> list[tuple[Any, float]]:
    """Weights a rank's micro-batches by their share of the step's tokens.

    A mean over no tokens is NaN, and so is NaN times 0. So the first of `stand_ins`, if there is
    one, runs in place of a batch that has no tokens.
    """
    return [
        (
            batch if tokens or not stand_ins else stand_ins[0],
            tokens * ranks / step_tokens if tokens and is_real else 0.0,
        )
        for batch, tokens, is_real in batches
    ]
