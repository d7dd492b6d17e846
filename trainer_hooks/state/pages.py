"""Spares a restore most of its page faults, which cost several times as much as the copy."""

import ctypes
import mmap

import torch

HUGE_PAGE_BYTES = 2 << 20
_madvise = ctypes.CDLL(None).madvise


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """For a tensor that is about to be filled. Only a hint, as NumPy gives for its arrays."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.nbytes < HUGE_PAGE_BYTES:
        return
    if tensor.is_contiguous():
        # Whole small pages around it, so that neighbours share the huge page between them.
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = tensor.data_ptr() + tensor.nbytes - start
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
