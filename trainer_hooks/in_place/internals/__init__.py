"""The patches and private names of torch that a recovery in place needs.

The patches are `groups.intercept_groups`, `groups.replace_function` and `ddp.watch_ddp`.
tests/trainer_hooks/in_place checks all of it against the installed torch.
"""

from trainer_hooks.in_place.internals import (
    callers,
    classes,
    ddp,
    dynamo,
    fsdp,
    groups,
    meshes,
    transports,
)

__all__ = ["callers", "classes", "ddp", "dynamo", "fsdp", "groups", "meshes", "transports"]
