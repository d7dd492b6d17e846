"""The safetensors header parser, which the store shares with the hooks."""

from ftd.protocol.headers import Header, data_start, parse_header
from ftd.protocol.headers import HeaderEntry as Entry

__all__ = ["Entry", "Header", "data_start", "parse_header"]
