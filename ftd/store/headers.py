"""As much of a safetensors header as the store needs. Bad input raises ValueError."""

from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from ftd.protocol.snapshots import SHARDING_KEY

Value = TypeVar("Value")

_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the safetensors library refuses more


class Entry(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Sharding(Struct):
    saved_offsets: tuple[int, ...]


class Header(Struct, frozen=True):
    tensors: dict[str, Entry]
    metadata: dict[str, str]
    data_start: int

    def decode(self, key: str, kind: type[Value]) -> Value | None:
        text = self.metadata.get(key)
        return None if text is None else _decode(text, kind)

    def shard_offsets(self) -> dict[str, tuple[int, ...]]:
        """Where each tensor starts in its global one. Empty if the file holds only whole ones."""
        sharding = self.decode(SHARDING_KEY, dict[str, _Sharding]) or {}
        return {key: shard.saved_offsets for key, shard in sharding.items()}


def data_start(beginning: memoryview, file_size: int) -> int:
    length = int.from_bytes(beginning[:_LENGTH_BYTES], "little")
    if length > min(_LONGEST_HEADER, file_size - _LENGTH_BYTES):
        raise ValueError(f"it gives its header's length as {length} bytes")
    return _LENGTH_BYTES + length


def parse_header(beginning: memoryview, file_size: int) -> Header:
    start = data_start(beginning, file_size)
    fields = _decode(bytes(beginning[_LENGTH_BYTES:start]), dict[str, Raw])
    metadata = _decode(fields.pop("__metadata__", Raw(b"{}")), dict[str, str])
    tensors = {key: _decode(field, Entry) for key, field in fields.items()}
    for key, entry in tensors.items():
        if not 0 <= entry.data_offsets[0] <= entry.data_offsets[1] <= file_size - start:
            raise ValueError(f"the tensor {key} lies outside it")
    return Header(tensors, metadata, start)


def _decode(text: str | bytes | Raw, kind: type[Value]) -> Value:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
