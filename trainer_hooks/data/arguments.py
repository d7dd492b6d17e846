"""Checks of the arguments that `ElasticLoader` and `ElasticStream` have in common."""

import operator
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_REPLACED_OPTIONS = {
    "batch_size": "pass global_batch= (samples a step, over all ranks) and micro_batch= instead",
    "sampler": "it shuffles and shards by itself; to select or repeat samples, pass a Subset",
    "batch_sampler": "it forms the batches itself; pass global_batch= and micro_batch= instead",
    "generator": "pass seed= instead",
}


def checked_options(owner: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options for DataLoader, or refuses one that `owner` replaces."""
    for name, fix in _REPLACED_OPTIONS.items():
        if options.get(name) is not None:
            raise ValueError(f"{owner} takes no {name}: {fix}")
    if not options.get("in_order", True):
        raise ValueError("in_order=False would move samples between steps: leave it out")
    return {name: value for name, value in options.items() if name not in _REPLACED_OPTIONS}


def check_fixed_shape(global_batch: int, micro_batch: int | None) -> None:
    if micro_batch is None:
        raise ValueError("fixed_shape=True needs micro_batch, the samples in every micro-batch")
    if global_batch % micro_batch:
        raise ValueError(
            f"fixed_shape=True cannot cut global_batch={global_batch} into micro-batches of "
            f"{micro_batch}: make global_batch a multiple of micro_batch"
        )


def check_token_counter(count: object) -> None:
    if count is not None and not callable(count):
        raise TypeError(f"count must be a function from a micro-batch to its tokens, not {count!r}")


def process_group(group: object) -> dist.ProcessGroup | None:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a mesh of {group.ndim} dimensions: pass its data-parallel one, such as "
                'mesh["dp"], or leave group out if every rank takes different samples'
            )
        return group.get_group()
    if group is None or isinstance(group, dist.ProcessGroup):
        return group
    raise TypeError(
        f"group must be a process group or 1-D DeviceMesh that this rank is in, not {group!r}"
    )


def integer(name: str, value: int) -> int:
    try:
        return int(operator.index(value))
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def positive(name: str, value: int) -> int:
    number = integer(name, value)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, not {number}")
    return number
