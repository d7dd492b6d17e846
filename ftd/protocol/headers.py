"""Parses the header of a safetensors file. Bad input raises ValueError.

A file is the header's length in eight bytes, the header in JSON, and then the tensors' data.
"""

from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from ftd.protocol.snapshots import SHARDING_KEY

Value = TypeVar("Value")

LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the safetensors library refuses more

# By safetensors' name: bytes an element, and torch's name.
DTYPES = {
    "BOOL": (1, "bool"),
    "BF16": (2, "bfloat16"),
    "C64": (8, "complex64"),
    "F8_E4M3": (1, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (1, "float8_e4m3fnuz"),
    "F8_E5M2": (1, "float8_e5m2"),
    "F8_E5M2FNUZ": (1, "float8_e5m2fnuz"),
    **{f"F{bits}": (bits // 8, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": (bits // 8, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (bits // 8, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class HeaderEntry(Struct, frozen=True):
    """One tensor. Its offsets count from the start of the data."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Sharding(Struct):
    saved_offsets: tuple[int, ...]


class Header(Struct, frozen=True):
    """A file's tensors and metadata, and the offset in the file at which its data starts."""

    tensors: dict[str, HeaderEntry]
    metadata: dict[str, str]
    data_start: int

    def decode(self, key: str, kind: type[Value]) -> Value | None:
        """Returns the JSON value under a key of the metadata, or None if there is no such key."""
        text = self.metadata.get(key)
        return None if text is None else _decode(text, kind)

    def shard_offsets(self) -> dict[str, tuple[int, ...]]:
        """Where each tensor starts in its global one. Empty if the file holds only whole ones."""
        sharding = self.decode(SHARDING_KEY, dict[str, _Sharding]) or {}
        return {key: shard.saved_offsets for key, shard in sharding.items()}


def data_start(beginning: memoryview, file_size: int) -> int:
    """Returns the offset of the data, given at least the file's first eight bytes."""
    length = int.from_bytes(beginning[:LENGTH_BYTES], "little")
    if length > min(_LONGEST_HEADER, file_size - LENGTH_BYTES):
        raise ValueError(f"it gives its header's length as {length} bytes")
    return LENGTH_BYTES + length


def parse_header(beginning: memoryview, file_size: int) -> Header:
    """Parses and checks the header. `beginning` holds the file at least up to `data_start`."""
    start = data_start(beginning, file_size)
    fields = _decode(bytes(beginning[LENGTH_BYTES:start]), dict[str, Raw])
    metadata = _decode(fields.pop("__metadata__", Raw(b"{}")), dict[str, str])
    tensors = {key: _decode(field, HeaderEntry) for key, field in fields.items()}
    for key, entry in tensors.items():
        if not 0 <= entry.data_offsets[0] <= entry.data_offsets[1] <= file_size - start:
            raise ValueError(f"the tensor {key} lies outside it")
    return Header(tensors, metadata, start)


def _decode(text: str | bytes | Raw, kind: type[Value]) -> Value:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
