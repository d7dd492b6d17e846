"""Evidence that tensors have not changed since a boundary, cheap enough to take at each one.

Host memory is read raw, through ctypes: after a step has emptied the caches, that is ten times
cheaper than any tensor operation.
"""

from collections.abc import Sequence, Sized
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, Self

import torch

from trainer_hooks.internals import memory_at, versions
from trainer_hooks.state.tensors.memory import byte_tensor

_WINDOW_BYTES = 32
_nbytes = attrgetter("nbytes")


def addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


class RawCopier:
    """Copies small contiguous host tensors in one go."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._addresses, self._sizes = addresses(tensors), list(map(_nbytes, tensors))
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # so no address recurs
        self._forms = [(tensor.dtype, tensor.shape) for tensor in tensors]
        self._windows = [memory_at(t.data_ptr(), t.nbytes) for t in tensors if t.numel()]

    @staticmethod
    def accepts(tensor: torch.Tensor) -> bool:
        lazy = tensor.is_conj() or tensor.is_neg()
        return tensor.is_cpu and tensor.is_contiguous() and not (lazy or tensor.requires_grad)

    def covers(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these are still the tensors that it was made for. Check it before each copy."""
        return addresses(tensors) == self._addresses and list(map(_nbytes, tensors)) == self._sizes

    def copy(self) -> bytes:
        return b"".join(self._windows)

    def tensors(self, copied: bytes) -> list[torch.Tensor]:
        tensors, start = [], 0
        for size, (dtype, shape) in zip(self._sizes, self._forms, strict=True):
            data = copied[start : start + size]
            flat = byte_tensor(data).view(dtype) if size else torch.empty(0, dtype=dtype)
            tensors.append(flat.view(shape))
            start += size
        return tensors


class MemoryProbe:
    """Samples the start and the middle of each tensor.

    This sees what versions miss: writes through `.data` or NumPy, and fused kernels.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._addresses = addresses(tensors)
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # so no address recurs
        self._bases = [storage.data_ptr() for storage in self._storages]
        self._host: list[Any] = []
        self._device: list[torch.Tensor] = []
        self._host_owners: list[int] = []
        self._device_owners: list[int] = []
        for index, tensor in enumerate(tensors):
            self._host += host_windows(tensor)
            self._host_owners += [index] * (len(self._host) - len(self._host_owners))
            for start, count in () if tensor.is_cpu else _windows(tensor):
                offset = int(tensor.storage_offset()) + start
                view = tensor.detach().as_strided((count,), (1,), offset)
                self._device.append(view.view(torch.uint8))
                self._device_owners.append(index)

    def covers(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these are still the tensors that it was made for. Check it before each read."""
        return addresses(tensors) == self._addresses

    def sample(self) -> tuple[bytes, torch.Tensor | None]:
        return b"".join(self._host), torch.cat(self._device) if self._device else None

    def still_shows(self, host: bytes, device: torch.Tensor | None) -> bool:
        if b"".join(self._host) != host:
            return False
        # Transfers only: a kernel might wait for ever behind a stuck collective.
        return device is None or torch.cat([w.cpu() for w in self._device]).equal(device.cpu())

    def is_dangling(self) -> bool:
        """Whether a storage has been resized, so that its windows must not be read."""
        return [storage.data_ptr() for storage in self._storages] != self._bases

    def moved(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        """Returns the indices of the tensors that are no longer where they were."""
        return _differing(addresses(tensors), self._addresses)

    def differing(self, host: bytes, device: torch.Tensor | None) -> set[int]:
        """Returns the indices of the tensors that no longer show a sample. Awaits the device."""
        found = _owners(host, b"".join(self._host), self._host, self._host_owners)
        if device is not None:
            then, now = (s.cpu().numpy().tobytes() for s in (device, torch.cat(self._device)))
            found |= _owners(then, now, self._device, self._device_owners)
        return found


def _owners(then: bytes, now: bytes, windows: Sequence[Sized], owners: list[int]) -> set[int]:
    """Returns the owners of the windows in which two samples differ."""
    if then == now:
        return set()
    spans = zip(pairwise(accumulate(map(len, windows), initial=0)), owners, strict=True)
    return {owner for (start, end), owner in spans if then[start:end] != now[start:end]}


def _differing(first: list[int], second: list[int]) -> set[int]:
    return {i for i, (one, other) in enumerate(zip(first, second, strict=True)) if one != other}


def host_windows(tensor: torch.Tensor) -> list[Any]:
    """Returns live views of the places to sample. Read them only while the tensor stays there."""
    address, size = tensor.data_ptr(), tensor.itemsize
    windows = _windows(tensor) if tensor.is_cpu else ()
    return [memory_at(address + start * size, count * size) for start, count in windows]


def _windows(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Returns the start and length, in elements, of each part of a tensor to sample."""
    if tensor.numel() == 0 or tensor.untyped_storage().nbytes() == 0:
        return []
    extent = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    count = _WINDOW_BYTES // tensor.itemsize
    return [(0, extent)] if extent <= 2 * count else [(0, count), (extent // 2, count)]


class ChangeDetector:
    """Tells if tensors have changed since it was made. It can prove a change, but may miss one."""

    def __init__(
        self, probed: list[torch.Tensor], guarded: list[torch.Tensor], last: Self | None = None
    ) -> None:
        """`probed` tensors are sampled too, with the probe of `last` if that still fits.

        `guarded` is optimizer state, which needs no probe as the optimizer's hook sees each step.
        """
        # Each pass over cold tensors costs as much as the versions do, even one that only counts
        # references, so the lists are not joined until a rescue needs them.
        self._probed, self._guarded = probed, guarded
        self._versions = versions(probed) + versions(guarded)
        probe = last and last._probe
        self._probe: MemoryProbe = probe if probe and probe.covers(probed) else MemoryProbe(probed)
        self._sample = self._probe.sample()

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self._probed + self._guarded

    def same_versions(self) -> bool:
        return versions(self.tensors) == self._versions

    def same_samples(self) -> bool:
        return self._probe.covers(self._probed) and self._probe.still_shows(*self._sample)

    def changed(self, *, awaits_device: bool) -> list[torch.Tensor]:
        """Returns the tensors that show a change. A device's are sampled only if it is awaited."""
        tensors, probe = self.tensors, self._probe
        found = _differing(versions(tensors), self._versions)
        if probe.is_dangling():
            return tensors
        host, device = self._sample
        found |= probe.moved(self._probed)
        found |= probe.differing(host, device if awaits_device else None)
        return [tensors[index] for index in sorted(found)]
