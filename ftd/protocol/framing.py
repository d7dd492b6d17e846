"""Length-prefixed MessagePack frames, with no I/O."""

from functools import cache
from typing import Any

import msgspec

from ftd.errors import FtdError

MAX_FRAME_BYTES = 32 << 20
# A commit carries 8 bytes of digest for each MiB, so this allows checkpoints of 60 TiB.
MAX_JOB_FRAME_BYTES = 512 << 20
PREFIX_BYTES = 4
MAX_DESCRIPTORS = 8


class Disconnected(FtdError):
    """The other end has gone, or has sent something that is not a message."""


def prefix(size: int) -> bytes:
    return size.to_bytes(PREFIX_BYTES, "big")


def frame(message: object) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return prefix(len(payload)) + payload


def frame_size(head: bytes | bytearray, limit: int) -> int:
    size = int.from_bytes(head[:PREFIX_BYTES], "big")
    if size > limit:
        raise Disconnected(f"a message of {size} bytes is over the limit of {limit}")
    return size


@cache
def decoder_for(expected: Any) -> msgspec.msgpack.Decoder[Any]:
    """The first call for a type takes milliseconds."""
    return msgspec.msgpack.Decoder(expected)


def decode(payload: bytes | bytearray, expected: Any) -> Any:
    try:
        return decoder_for(expected).decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Disconnected(f"cannot decode a message ({error}); do the versions differ?") from None


class FrameBuffer:
    """Collects bytes as they arrive, and splits them into payloads of up to `limit` bytes."""

    def __init__(self) -> None:
        self.limit = MAX_FRAME_BYTES
        self._data = bytearray()

    def __len__(self) -> int:
        return len(self._data)

    def feed(self, data: bytes) -> None:
        if not data:
            raise Disconnected("the connection was closed")
        self._data += data

    def take(self) -> bytearray | None:
        """The next whole payload, if it has arrived."""
        if len(self._data) < PREFIX_BYTES:
            return None
        end = PREFIX_BYTES + frame_size(self._data, self.limit)
        if len(self._data) < end:
            return None
        payload = self._data[PREFIX_BYTES:end]
        del self._data[:end]
        return payload
