"""Comparing tensors by their bits, on whichever device they are."""

from functools import cache

import torch
from xxhash import xxh3_64_intdigest

_COLUMNS = 1021  # a prime, so that moving whole rows of a tensor shows too
_CHUNK = _COLUMNS << 14  # elements at a time, as summing them takes a wider copy
_INTEGERS = {1: torch.int8, 2: torch.int16}


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a checksum of the bits, on their device. Any change to one element changes it."""
    flat = dense(tensor).view(-1).view(_INTEGERS.get(tensor.itemsize, torch.int32))
    whole, factors = flat.numel() // _COLUMNS * _COLUMNS, _factors(flat.device)
    total = (flat[whole:] * factors[: flat.numel() - whole]).sum()
    for chunk in flat[:whole].split(_CHUNK) if whole else ():
        total += (chunk.view(-1, _COLUMNS).sum(0, dtype=torch.int64) * factors).sum()
    return total


@cache
def _factors(device: torch.device) -> torch.Tensor:
    odd = [xxh3_64_intdigest(column.to_bytes(2)) >> 1 | 1 for column in range(_COLUMNS)]
    return torch.tensor(odd, dtype=torch.int64, device=device)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in a form whose memory holds exactly its values, in order."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return dense(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if tensor_meta(first) != tensor_meta(second):
        return False
    return not first.numel() or as_bytes(first).equal(as_bytes(second))


def tensor_meta(tensor: torch.Tensor) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device
