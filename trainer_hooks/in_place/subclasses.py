"""Two functions of torch.distributed that do their work only for torch's own class of group."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trainer_hooks.in_place import internals
from trainer_hooks.in_place.handles import Handle


def extend_to_handles() -> None:
    internals.groups.replace_function("batch_isend_irecv", _batch_isend_irecv)
    internals.groups.replace_function("split_group", _split_group)


def _batch_isend_irecv(stock: Callable[..., Any], p2p_op_list: Any) -> Any:
    """Coalesces the messages on NCCL, where they could deadlock one by one."""
    first = p2p_op_list[0] if isinstance(p2p_op_list, list) and p2p_op_list else None
    group = getattr(first, "group", None)
    if first is None or not isinstance(group, Handle):
        return stock(p2p_op_list)
    device = first.tensor.device
    if group.request.backends.get(device.type) != "nccl":
        return stock(p2p_op_list)
    group.begin_batch(device)
    try:
        stock(p2p_op_list)
    finally:
        work = group.end_batch(device)
    return [work]


def _split_group(
    stock: Callable[..., Any],
    parent_pg: Any = None,
    split_ranks: list[list[int]] | None = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    **options: Any,
) -> Any:
    """Makes the groups anew, as one that was split off could not outlive its parent's peers."""
    parent = parent_pg or dist.group.WORLD
    if not isinstance(parent, Handle) or not split_ranks:
        return stock(parent_pg, split_ranks, timeout, pg_options, group_desc, **options)
    backend = options.get("backend") or parent.request.backend
    mine: Any = dist.GroupMember.NON_GROUP_MEMBER
    for ranks in split_ranks:
        members = [parent.ranks[rank] for rank in ranks]
        group = dist.new_group(members, timeout, backend, pg_options, group_desc=group_desc)
        mine = group if isinstance(group, Handle) else mine
    return mine
