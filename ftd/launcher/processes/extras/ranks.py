"""Libraries that copy the rank as they load, and whose copy is put right in each trainer."""

import logging
import os
from collections.abc import Callable
from typing import Any

_LIGHTNING = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")
# Each of these modules sets `rank_zero_only.rank` from the first of its variables that is set.
RANK_VARIABLES = {
    "lightning.fabric.utilities.rank_zero": _LIGHTNING,
    "lightning_fabric.utilities.rank_zero": _LIGHTNING,
    "torchmetrics.utilities.prints": ("LOCAL_RANK",),
}
# These give their logger a handler of its own only if the script has not set up logging.
DEFERRING_LOGGERS = (
    "lightning.fabric",
    "lightning.pytorch",
    "lightning_fabric",
    "pytorch_lightning",
)


class UnknownRank(int):
    """Stands for the rank in the fork server, and calls `on_use` if anything depends on it."""

    on_use: Callable[[], None]


def _noticed(name: str) -> Callable[..., object]:
    def method(self: UnknownRank, *arguments: object) -> object:
        self.on_use()
        return getattr(int, name)(self, *arguments)

    return method


for _name in (
    *("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "int", "format", "repr"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "mod", "floordiv"),
):
    setattr(UnknownRank, f"__{_name}__", _noticed(f"__{_name}__"))


def set_rank(rank_zero_only: Any, variables: tuple[str, ...]) -> None:
    if isinstance(rank_zero_only.rank, UnknownRank):
        rank_zero_only.rank = int(next(filter(None, map(os.environ.get, variables)), 0))


def defer_to_root_logger(logger: logging.Logger) -> None:
    if logging.root.hasHandlers():
        logger.handlers.clear()
        logger.propagate = True
