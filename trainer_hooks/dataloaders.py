"""Reads what a `DataLoader` would train on, for the data source that takes its place."""

from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from trainer_hooks.state import StateError

_OPTIONS = (
    "collate_fn",
    "drop_last",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "multiprocessing_context",
    "worker_init_fn",
    "timeout",
)


def loader_options(loader: Any) -> dict[str, Any]:
    """Returns its keywords that `ElasticLoader` takes too. Refuses what is not a plain loader."""
    kind = type(loader)
    if not isinstance(loader, DataLoader):
        raise StateError(
            f"the training data is a {kind.__name__}, whose position ftd cannot save; give one "
            "DataLoader, ElasticLoader or ElasticStream, and join several datasets with "
            "torch.utils.data.StackDataset or ConcatDataset"
        )
    if not kind.__iter__.__module__.startswith(("torch.", "torchdata.")):
        raise StateError(
            f"ftd reads the dataset itself, so {kind.__name__}.__iter__() would never run; give a "
            "plain DataLoader, and move what that method does to collate_fn"
        )
    return {name: getattr(loader, name) for name in _OPTIONS}


def sampler_of(loader: DataLoader[Any]) -> Any:
    """Returns whatever decides the order of its samples."""
    batches = loader.batch_sampler
    return loader.sampler if loader.batch_size or batches is None else batches


def sampled_dataset(loader: DataLoader[Any]) -> tuple[Any, bool]:
    """Returns the samples that the loader draws from, and whether it shuffles them."""
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        return dataset, False
    sampler = sampler_of(loader)
    kind = type(sampler)
    if kind is SubsetRandomSampler:
        return Subset(dataset, sampler.indices), True
    if kind.__module__.startswith("torchdata.") and kind.__name__ == "RandomSampler":
        kind = RandomSampler
    if kind is DistributedSampler and len(sampler.dataset) == len(dataset):
        return dataset, sampler.shuffle
    is_plain = kind is SequentialSampler or (kind is RandomSampler and not sampler.replacement)
    if is_plain and len(sampler) == len(dataset):
        return dataset, kind is RandomSampler
    raise StateError(
        f"the training DataLoader has a {kind.__name__} that ftd cannot resume or share out anew; "
        "pass batch_size= and shuffle=, with a Subset to select or repeat samples, or else use an "
        "ElasticStream"
    )
