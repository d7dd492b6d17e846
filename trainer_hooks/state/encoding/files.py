"""Lays out safetensors files, and finds the tensors in them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from ftd.protocol.headers import DTYPES, LENGTH_BYTES, Header, HeaderEntry
from trainer_hooks.state.tensors.shards import Box

STRUCTURE_KEY = "ftd.structure"
_CACHE_LINE = 64

_DTYPES = {name: getattr(torch, torch_name) for name, (_, torch_name) in DTYPES.items()}
DTYPE_NAMES: dict[torch.dtype, str] = {dtype: name for name, dtype in _DTYPES.items()}
# Safetensors has no name for these, so they are stored as reals with a last dimension of two.
STORED_AS_PAIRS = {torch.complex128: torch.float64, torch.complex32: torch.float16}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def stored_form(dtype: torch.dtype, box: Box) -> tuple[torch.dtype, Box]:
    """Returns the dtype and box under which a tensor is stored."""
    if dtype in STORED_AS_PAIRS:
        return STORED_AS_PAIRS[dtype], Box((*box.offsets, 0), (*box.sizes, 2))
    return dtype, box


def stored_data(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor in the dtype under which it is stored."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.dtype in STORED_AS_PAIRS else tensor


class Chunk(NamedTuple):
    """A tensor, or one box of it, in a file."""

    key: str
    dtype: torch.dtype
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.dtype.itemsize

    def view(self, memory: memoryview, start: int) -> torch.Tensor:
        if self.nbytes == 0:
            return torch.empty(self.box.sizes, dtype=self.dtype, device="cpu")
        flat = torch.frombuffer(memory, dtype=self.dtype, count=self.box.volume, offset=start)
        return flat.view(self.box.sizes)


class FileLayout:
    """Where each tensor lies in one file.

    The last one is the structure, which encodes all other values. Its size may vary from one
    snapshot to the next, while the others stay in place.
    """

    def __init__(
        self,
        name: str,
        chunks: Iterable[Chunk],
        metadata: Mapping[str, Any],
        structure_key: str | None,
    ) -> None:
        self.name = name
        self.structure_key = structure_key
        # The format allows no gaps, so only the order can align the tensors.
        ordered = sorted(
            chunks, key=lambda c: (c.nbytes % _CACHE_LINE != 0, -c.dtype.itemsize, c.key)
        )
        texts = {key: json.dumps(value, sort_keys=True) for key, value in metadata.items()}
        header: dict[str, Any] = {"__metadata__": {"format": "pt", **texts}}
        starts, self._data_bytes = [], 0
        for chunk in ordered:
            header[chunk.key] = _describe(chunk, self._data_bytes)
            starts.append(self._data_bytes)
            self._data_bytes += chunk.nbytes
        self._open_header = msgspec.json.encode(header)[:-1]
        longest = LENGTH_BYTES + len(self._open_header) + len(self._header_end(1 << 62))
        self._data_start = round_up(longest, _CACHE_LINE)
        self.chunks = [(c, self._data_start + s) for c, s in zip(ordered, starts, strict=True)]
        self.fixed_bytes = self._data_start + self._data_bytes

    def write_frame(self, memory: memoryview, structure: bytes) -> int:
        """Writes all but the tensors, and returns the file's size."""
        length = self._data_start - LENGTH_BYTES
        header = (self._open_header + self._header_end(len(structure))).ljust(length)
        memory[: self._data_start] = length.to_bytes(LENGTH_BYTES, "little") + header
        size = self.fixed_bytes + len(structure)
        memory[self.fixed_bytes : size] = structure
        return size

    def _header_end(self, structure_bytes: int) -> bytes:
        if self.structure_key is None:
            return b"}"
        chunk = Chunk(self.structure_key, torch.uint8, Box.whole([structure_bytes]))
        return b"," + msgspec.json.encode({chunk.key: _describe(chunk, self._data_bytes)})[1:]


def _describe(chunk: Chunk, start: int) -> HeaderEntry:
    return HeaderEntry(DTYPE_NAMES[chunk.dtype], chunk.box.sizes, (start, start + chunk.nbytes))


def stored_chunks(header: Header) -> dict[str, tuple[Chunk, int]]:
    """Returns each key's chunk, and where in the file it starts.

    Raises KeyError or ValueError if the header is not one that `FileLayout` could have written.
    """
    if not header.metadata:
        raise ValueError("it has no metadata")
    chunks, offsets = {}, header.shard_offsets()
    for key, entry in header.tensors.items():
        box = Box(offsets[key], entry.shape) if offsets else Box.whole(entry.shape)
        chunk, (start, end) = Chunk(key, _DTYPES[entry.dtype], box), entry.data_offsets
        if chunk.nbytes != end - start:
            raise ValueError(f"the size of {key} does not match its shape")
        chunks[key] = chunk, header.data_start + start
    return chunks
