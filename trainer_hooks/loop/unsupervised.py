"""The same script under plain `python` or torchrun: it trains, and nothing is saved."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from trainer_hooks.loop.claims import claim, release
from trainer_hooks.state import Snapshotter


class Unsupervised:
    """Stands in for `Supervised` when there is no launcher. Only `stop` has any effect."""

    def __init__(self, snapshotter: Snapshotter) -> None:
        self._snapshotter = snapshotter
        self._stop_wanted = False
        self._group: dist.ProcessGroup | None = None

    def enter(self) -> int:
        claim("supervise")
        if os.environ.get("RANK", "0") == "0":
            warnings.warn(
                "training unsupervised: nothing is saved or restored; start it with `ftd run`",
                stacklevel=3,
            )
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            # With no coordinator, stop() takes a collective. On gloo it never waits for CUDA.
            self._group = dist.new_group(backend="gloo")
        return 0

    def reach_boundary(self, step: int) -> None:
        self._snapshotter.boundary(step, rescuable=False)

    def begin_step(self, step: int) -> bool:
        if self._group is None:
            return not self._stop_wanted
        votes = torch.tensor([int(self._stop_wanted)], device="cpu")
        dist.all_reduce(votes, group=self._group)
        return not votes.item()

    def end_step(self, step: int) -> None:
        """Nobody is told of progress."""

    def loop_ended(self, step: int) -> None:
        """No snapshot is ever due."""

    def loop_left(self) -> None:
        """Nobody is told of the stage."""

    def timed(self, batches: Iterator[tuple[Any, float]]) -> Iterator[tuple[Any, float]]:
        return batches

    def stop(self) -> None:
        self._stop_wanted = True

    def phase(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def leave(self, step: int, error: BaseException | None) -> None:
        self._group = None
        release()
