"""Private copies of a collective's tensors, which are all that gloo gets to see."""

from collections import defaultdict

import torch
from torch import Tensor

from trainer_hooks.in_place import internals
from trainer_hooks.in_place.collectives import POINT_TO_POINT, Collective

_REUSED_BYTES = 1 << 16  # from about here, new memory costs page faults


class Buffers:
    """Memory to reuse, in powers of two. The pages that no tensor reaches are never touched."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._used: set[int] = set()

    def take(self, size: int) -> Tensor:
        size = 1 << (size - 1).bit_length()
        self._used.add(size)
        try:
            return self._free[size].pop()
        except IndexError:
            return torch.empty(size, dtype=torch.uint8, device="cpu")

    def give(self, buffer: Tensor) -> None:
        self._free[buffer.numel()].append(buffer)

    def trim(self) -> None:
        """Frees the sizes that have not been taken since the last call."""
        used, self._used = self._used, set()
        for size in set(self._free) - used:
            del self._free[size]


class Staged:
    """The copies for one collective. They are on the CPU, wherever the tensors are."""

    def __init__(self, collective: Collective, buffers: Buffers) -> None:
        self._outputs, self._buffers = collective.outputs, buffers
        self._taken: list[Tensor] = []
        self._copies: dict[int, Tensor] = {}
        # A message may be shorter than the tensor that receives it.
        is_read = collective.name in POINT_TO_POINT
        with torch.inference_mode(False), internals.groups.untracked():
            for tensor in (*collective.inputs, *(self._outputs if is_read else ())):
                self._add(tensor).copy_(tensor)
            for tensor in self._outputs:
                self._add(tensor)

    def copy_of(self, tensor: Tensor) -> Tensor:
        return self._copies[id(tensor)]

    def deliver(self) -> None:
        """Copies the results out. Call it only once gloo has finished well."""
        with internals.groups.untracked():
            for output in self._outputs:
                output.copy_(self.copy_of(output))
        for device in {output.device for output in self._outputs if not output.is_cpu}:
            torch.accelerator.current_stream(device).synchronize()
        while self._taken:
            self._buffers.give(self._taken.pop())

    def _add(self, tensor: Tensor) -> Tensor:
        if (copy := self._copies.get(id(tensor))) is not None:
            return copy
        if tensor.is_sparse:
            copy = torch.empty_like(tensor, device="cpu")
        elif (size := tensor.nbytes) < _REUSED_BYTES:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        else:
            self._taken.append(buffer := self._buffers.take(size))
            copy = buffer[:size].view(tensor.dtype).view(tensor.shape)
        self._copies[id(tensor)] = copy
        return copy
