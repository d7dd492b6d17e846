"""Host memory: advice to the kernel, and tensors over bytes."""

import ctypes
import mmap

import torch

HUGE_PAGE_BYTES = 2 << 20
_libc = ctypes.CDLL(None)


def madvise(address: int, size: int, advice: int) -> bool:
    """Returns whether the kernel took the advice. Unlike `mmap.madvise`, it releases the GIL."""
    return not _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Asks for huge pages under a tensor that is about to be filled, as NumPy does for arrays.

    That spares a restore most of its page faults, which cost several times as much as the copy.
    """
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.nbytes < HUGE_PAGE_BYTES:
        return
    if tensor.is_contiguous():
        # Whole small pages around it, so that neighbours share the huge page between them.
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        madvise(start, tensor.data_ptr() + tensor.nbytes - start, mmap.MADV_HUGEPAGE)


def byte_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
