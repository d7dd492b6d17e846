"""The recording of a member's set-up, and tensors as its bytes. It holds no pickle of ours."""

from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from msgspec import Struct

from trainer_hooks.state.tensors.memory import byte_tensor

KIB, MIB = 2**10, 2**20
_CHUNK = 4 * MIB  # elements that are brought to the host at a time, to be hashed


class CannotJoin(RuntimeError):
    """A standby's set-up cannot be made to match the members'. It says why, and what to do."""


class Result(Struct, array_like=True):
    """What one collective gave the recording rank."""

    site: int  # an index of `Recording.sites`
    name: str
    group: int  # a digest of its ranks, or 0 if it has all of them
    size: int  # of the group
    form: int  # a digest of the dtypes and shapes; in an all-gather, those of one rank's part
    is_source: bool = False  # of a broadcast, which it may call from a line of its own
    is_weights: bool = False  # torch's model code moved it
    data: bytes | None = None
    digest: int | None = None  # of the result; under `distribute_tensor`, of what was scattered
    repeats: bool = False  # all ranks gave an all-gather the same, and the rest describes one part


class Call(Struct):
    """One way in which the first step called a module that is compiled, or has compiled parts."""

    module: str
    arguments: Any  # as `warm_up_arguments` describes them
    values: dict[int, bytes]  # of the small tensors among those, by number
    grad_mode: str
    autocast: dict[str, str]  # the dtype, by type of device
    # These three are positions among the module's parts and parameters.
    evaluating: list[int]
    unsynced: list[int]
    frozen: list[int]
    backward: list[int] = []  # the outputs that got gradients
    retains_graph: bool = False


class Recording(Struct):
    rank: int = 0  # that recorded
    sites: list[str] = []  # digests of the script's stacks
    lines: list[str] = []  # the innermost line of each
    results: list[Result] = []
    # Digests of the tensors that torch moved and no restore fills, from every so many elements.
    unsaved: list[int] = []
    unsaved_step: int = 1
    calls: list[Call] = []
    steering_hooks: list[str] = []  # the script's hooks that return a value
    no_joins: str = ""
    caveat: str = ""


def digest_of_text(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode())


def size_of(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _raw(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().reshape(-1)
    if flat.stride(0) != 1:  # as a single element may have, and yet count as contiguous
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def bytes_of(tensors: Sequence[torch.Tensor]) -> bytes:
    return torch.cat(list(map(_raw, tensors))).cpu().numpy().tobytes() if tensors else b""


def digest_of(tensors: Sequence[torch.Tensor], step: int = 1) -> int:
    """Returns a digest of every `step`th element. With 1, it is that of `bytes_of(tensors)`."""
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        for chunk in tensor.detach().reshape(-1)[::step].split(_CHUNK):
            digest.update(_raw(chunk).cpu().numpy().data)
    return digest.intdigest()


def fill(tensors: Sequence[torch.Tensor], data: bytes) -> None:
    """Undoes `bytes_of`."""
    start = 0
    for tensor in tensors:
        if size := size_of([tensor]):
            values = byte_tensor(data[start : start + size]).view(tensor.dtype)
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(values.view(tensor.shape))
            start += size
