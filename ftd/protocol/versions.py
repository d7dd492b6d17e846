"""Versions of protocols and of stored formats."""

from typing import NamedTuple

import msgspec


class Versions(NamedTuple):
    """The range of a protocol's versions that one end speaks."""

    newest: int
    older: int = 0  # how many of the versions before it are spoken too

    def __str__(self) -> str:
        return f"{self.newest - self.older} to {self.newest}" if self.older else str(self.newest)

    def agree(self, other: "Versions") -> int | None:
        """Returns the newest version that both speak, or None."""
        version = min(self.newest, other.newest)
        return version if all(version >= v.newest - v.older for v in (self, other)) else None

    def pack(self) -> int:
        """Encodes the range in one byte, which allows 15 versions."""
        return self.older << 4 | self.newest

    @staticmethod
    def unpack(byte: int) -> "Versions":
        return Versions(byte & 15, byte >> 4)


class _AnyFormat(msgspec.Struct):
    format: int


def format_of(document: bytes | msgspec.Raw) -> int:
    """Reads only the `format` of stored JSON, which tells a newer file from a damaged one."""
    return msgspec.json.decode(document, type=_AnyFormat).format
