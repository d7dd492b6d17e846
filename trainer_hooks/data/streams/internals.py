"""Every private name of `datasets` that is used: the stages of an `IterableDataset`."""

import copy
from collections.abc import Callable
from typing import Any

_SHUFFLE = "BufferShuffledExamplesIterable"
# `shuffle()` puts it under its buffer. It reads ahead on threads.
_SHARD_MIXER = "InterleavedShardsExamplesIterable"
# These select samples by their position in whatever they are given.
_BY_POSITION = {
    "TakeExamplesIterable": "take()",
    "SkipExamplesIterable": "skip()",
    "StepExamplesIterable": "a stride",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": "concatenate_datasets(axis=1)",
}


def _stages(dataset: Any, goes_below: Callable[[Any], bool] = lambda stage: True) -> list[Any]:
    stages = [dataset._ex_iterable]
    for stage in filter(goes_below, stages):
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
        stages += getattr(stage, "ex_iterables", [])
    return stages


def _by_position(stage: Any) -> str | None:
    if getattr(stage, "with_indices", False) and type(stage).__name__.startswith("Filtered"):
        return "filter(with_indices=True)"
    return _BY_POSITION.get(type(stage).__name__)


def why_unsplittable(dataset: Any) -> str | None:
    """Names a stage that would select other samples if it were applied to each shard."""
    for stage in _stages(dataset):
        if getattr(stage, "stopping_strategy", None) in ("first_exhausted", "all_exhausted"):
            return "interleave_datasets()"
        if name := _by_position(stage):
            return name
    return None


def has_shuffle_buffer(dataset: Any) -> bool:
    return any(type(stage).__name__ == _SHUFFLE for stage in _stages(dataset))


def drop_shuffle_buffers(dataset: Any) -> int:
    """Removes, in place, each shuffle that decides only the order of the samples.

    The order that it gave the shards stays. Returns the size of the largest buffer removed.
    """
    sizes = [0]

    def unshuffled(stage: Any) -> Any:
        while (name := type(stage).__name__) in (_SHUFFLE, _SHARD_MIXER):
            sizes.append(stage.buffer_size if name == _SHUFFLE else 0)
            stage = stage.ex_iterable
        return stage

    def mend(stage: Any) -> bool:
        if _by_position(stage):
            return False
        if hasattr(stage, "ex_iterable"):
            stage.ex_iterable = unshuffled(stage.ex_iterable)
        if hasattr(stage, "ex_iterables"):
            stage.ex_iterables = list(map(unshuffled, stage.ex_iterables))
        return True

    dataset._ex_iterable = unshuffled(dataset._ex_iterable)
    _stages(dataset, goes_below=mend)
    return max(sizes)


def unsplit(dataset: Any) -> Any:
    """Returns the dataset as it was before `split_dataset_by_node`, or else the dataset itself."""
    if dataset._distributed is None:
        return dataset
    whole = copy.copy(dataset)
    whole._distributed = None
    return whole
