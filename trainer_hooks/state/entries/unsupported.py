"""Refuses wrappers that keep part of the training state where `state_dict()` does not show it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainer_hooks.state.interface import StateError

_FSDP2 = "use fully_shard (FSDP2)"
_DEEPSPEED = (
    "DeepSpeed keeps master weights and optimizer shards that state_dict() leaves out; save them "
    f"with engine.save_checkpoint() and run the script without supervise(), or {_FSDP2}"
)
# By the name of a class or of its base, as none of these need be installed.
_PROBLEMS = {
    "FullyShardedDataParallel": f"FullyShardedDataParallel (FSDP1) is not supported; {_FSDP2}",
    "ZeroRedundancyOptimizer": f"saving a ZeroRedundancyOptimizer takes a collective; {_FSDP2}",
    **dict.fromkeys(("DeepSpeedEngine", "DeepSpeedOptimizer", "ZeROOptimizer"), _DEEPSPEED),
}


def refuse_unsupported(name: str, obj: Any) -> None:
    for path, part in _parts(name, obj):
        for kind in type(part).__mro__:
            if problem := _PROBLEMS.get(kind.__name__):
                raise StateError(f"{path}: {problem}")
        # ZeRO-3 leaves empty tensors in the module that its engine wraps.
        if isinstance(part, nn.Parameter) and hasattr(part, "ds_id"):
            raise StateError(f"{path}: {_DEEPSPEED}")


def _parts(name: str, obj: Any) -> Iterator[tuple[str, Any]]:
    yield name, obj
    if isinstance(obj, nn.Module):
        yield from obj.named_modules(prefix=name)
        yield from islice(obj.named_parameters(prefix=name), 1)
    else:  # it may wrap one
        held = getattr(obj, "__dict__", {}).items()
        yield from ((f"{name}.{k}", v) for k, v in held if isinstance(v, nn.Module | Optimizer))
