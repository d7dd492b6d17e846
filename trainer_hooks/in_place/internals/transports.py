"""What gloo and c10d's TCPStore send, and NCCL's private calls."""

import os
import socket
import struct
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# torch.distributed has these too, but not for a type checker.
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import PrefixStore as PrefixStore
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import TCPStore as TCPStore
from torch.distributed import distributed_c10d as c10d

from ftd.protocol.records import Address
from trainer_hooks.in_place.internals.groups import GroupRequest

# What gloo and c10d's TCPStore send

STORE_GREETING = struct.pack("=BI", 0, 0x3C85F7CE)
STORE_SET, STORE_GET, STORE_WAIT = 1, 3, 6
STORE_KEY_PREFIX = "/"


def gloo_listener(published: bytes) -> Address:
    """Returns where a rank listens, given what gloo put into the store for it.

    That is its host name and then a sockaddr, each after its length.
    """
    start = 16 + struct.unpack_from("=Q", published)[0]
    (family,) = struct.unpack_from("=H", published, start)
    (port,) = struct.unpack_from("!H", published, start + 2)
    first, last = (4, 8) if family == socket.AF_INET else (8, 24)
    return socket.inet_ntop(family, published[start + first : start + last]), port


def gloo_greeting(rank: int) -> bytes:
    """Returns what the given peer says first when it connects to a new gloo device."""
    return struct.pack("=q", rank)


def unusual_transport() -> str:
    """Returns a setting with which groups do not connect as this package expects, or ""."""
    if os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") != "TCP":
        return "GLOO_DEVICE_TRANSPORT"
    if os.environ.get("TORCH_GLOO_LAZY_INIT", "").lower() in ("1", "y", "yes", "t", "true"):
        return "TORCH_GLOO_LAZY_INIT"
    if getattr(c10d, "_use_torchcomms_enabled", bool)():
        return "TorchComms"
    return ""


# NCCL


def nccl_backend(store: Store, rank: int, ranks: Sequence[int], request: GroupRequest) -> Any:
    """Returns a backend whose calls do not block within NCCL, where an abort could not end them."""
    kind: Any = getattr(dist, "ProcessGroupNCCL")  # noqa: B009 - only builds for CUDA have it
    options = kind.Options()
    if request.options is not None:
        options.is_high_priority_stream = request.options.is_high_priority_stream
        options.config = request.options.config
    options.config.blocking = 0
    options._timeout = request.timeout
    options.global_ranks_in_group = list(ranks)
    options.group_name = request.name
    return kind(store, rank, len(ranks), options)


def start_coalescing(group: Any, device: torch.device) -> None:
    group._start_coalescing(device)


def end_coalescing(group: Any, device: torch.device) -> Any:
    return group._end_coalescing(device)


def set_timeout(backend: Any, timeout: timedelta) -> None:
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)
