"""Classes of torch and others that keep ranks, found without importing them."""

import sys
from collections.abc import Callable, Sized
from functools import wraps
from typing import Any

from trainer_hooks.in_place.internals.dynamo import never_compiled

# Wrappers that keep ranks where nothing can mend them. Each row is a module, a class, and why.

_PARALLEL = "torch.distributed"
RANK_KEEPERS = (
    (f"{_PARALLEL}.fsdp", "FullyShardedDataParallel", "cuts its parameters by rank (FSDP1)"),
    (f"{_PARALLEL}.optim", "ZeroRedundancyOptimizer", "deals its parameters out by rank"),
    (f"{_PARALLEL}.pipelining.stage", "_PipelineStageBase", "is bound to its neighbours' ranks"),
    (f"{_PARALLEL}._shard.sharded_tensor", "ShardedTensor", "lists its shards by rank"),
    (
        f"{_PARALLEL}.algorithms.model_averaging.averagers",
        "ModelAverager",
        "lets the ranks' weights differ, as in local SGD",
    ),
    ("deepspeed", "DeepSpeedEngine", "keeps ranks and shards of its own"),
)


def loaded_class(module: str, name: str) -> Any:
    """Returns a class, or None if its module has not been imported, so that it has no instances."""
    return getattr(sys.modules.get(module), name, None)


def note_instances(kind: Any, note: Callable[[Any], None]) -> None:
    """Shows `note` each new instance of a class, also a copy, unless a base class does that."""
    if getattr(kind.__new__, "notes_instances", False):
        return
    own = kind.__new__ if "__new__" in vars(kind) else None

    @wraps(own or kind.__init__, updated=())  # for whoever reads the class's signature
    @never_compiled
    def new(cls: Any, /, *arguments: Any, **options: Any) -> Any:
        make = own or super(kind, cls).__new__
        note(made := make(cls) if make is object.__new__ else make(cls, *arguments, **options))
        return made

    new.notes_instances = True  # type: ignore[attr-defined]
    kind.__new__ = staticmethod(new)


def unfinished_sampler(batches: Any) -> object:
    """Returns the sampler of a DataLoader's iterator that is within its pass, or None."""
    source: Any = getattr(batches, "_index_sampler", None)
    sampler = getattr(source, "sampler", source)
    is_within = isinstance(sampler, Sized) and getattr(batches, "_num_yielded", 0) < len(source)
    return sampler if is_within and not getattr(batches, "_shutdown", False) else None


LOADER_ITERATOR = ("torch.utils.data.dataloader", "_BaseDataLoaderIter")
