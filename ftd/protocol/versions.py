"""How two ends agree on a protocol's version: the newest that both speak."""

from typing import NamedTuple


class Versions(NamedTuple):
    newest: int
    older: int = 0  # how many of the versions before it are spoken too

    def __str__(self) -> str:
        return f"{self.newest - self.older} to {self.newest}" if self.older else str(self.newest)

    def agree(self, other: "Versions") -> int | None:
        version = min(self.newest, other.newest)
        return version if all(version >= v.newest - v.older for v in (self, other)) else None

    def pack(self) -> int:
        """In one byte, which allows 15 versions."""
        return self.older << 4 | self.newest

    @staticmethod
    def unpack(byte: int) -> "Versions":
        return Versions(byte & 15, byte >> 4)
