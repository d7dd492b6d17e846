"""Keeps the reducers of one DistributedDataParallel wrapper in agreement across ranks."""

import weakref
import zlib
from typing import Any

import torch.distributed as dist

from trainer_hooks.in_place import internals

_OPTIONS = (
    *("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "broadcast_buffers"),
    *("bucket_bytes_cap", "bucket_bytes_cap_list", "skip_all_reduce_unused_params"),
)


def ddp_obstacle(ddp: Any) -> str:
    """Returns why the wrapper cannot follow a change of ranks, if it cannot."""
    try:
        oddity = internals.ddp.ddp_oddity(ddp) or _own_oddity(ddp)
    except AttributeError as error:  # half made, unpickled, or of a torch that differs
        oddity = f"a form that ftd does not know ({error})"
    return oddity and f"DistributedDataParallel has {oddity}"


def _own_oddity(ddp: Any) -> str:
    for _, state in internals.ddp.comm_hooks(ddp):
        if state is not None and not isinstance(state, dist.ProcessGroup):
            return f"a communication hook with a state of its own ({type(state).__name__})"
    present = set(map(id, ddp.module.parameters()))
    if not present.issuperset(map(id, internals.ddp.reduced_parameters(ddp))):
        return "parameters that were replaced after it wrapped them"
    return ""


class FollowedDdp:
    """What is known of one wrapper's buckets.

    A reducer orders its buckets once, early on, by a broadcast from rank 0. Ranks that a fault
    catches before that step has finished may differ, and so does a rank that joins later.
    """

    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)
        self._layout: list[list[int]] | None = None  # once the reducer has ordered its buckets
        self._is_agreed = False  # a finished step has used that layout
        names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
        reduced = [
            (names[id(p)], list(p.shape), p.stride(), p.dtype)
            for p in internals.ddp.reduced_parameters(ddp)
        ]
        options = [getattr(ddp, option, None) for option in _OPTIONS]
        hooks = [hook.__qualname__ for hook, _ in internals.ddp.comm_hooks(ddp)]
        self.description = f"DDP {options} {hooks} {reduced}"
        self._token = self._first_token = zlib.crc32(self.description.encode())

    def token(self) -> int:
        if self._layout is None and internals.ddp.has_rebuilt_buckets(self._ddp()):
            self._layout = internals.ddp.bucket_layout(self._ddp())
            self._token = zlib.crc32(repr(self._layout).encode(), self._first_token)
        return self._token

    def step_ends(self) -> None:
        self._is_agreed = self._layout is not None

    def follow(self, renew: bool) -> None:
        ddp: Any = self._ddp()
        never_rebuilds = ddp.find_unused_parameters and not ddp.static_graph
        if renew or not (self._is_agreed or never_rebuilds):
            internals.ddp.renew_reducer(ddp)
            self._layout, self._is_agreed, self._token = None, False, self._first_token
        # Even under no_sync(), the first kind marks the parameters that the step has used.
        elif never_rebuilds or internals.ddp.awaits_backward(ddp):
            internals.ddp.reset_reducer(ddp, self._layout or [])
        # An evaluation or no_sync() lowers it, and the ranks may have stopped at different points.
        ddp.require_forward_param_sync = True
