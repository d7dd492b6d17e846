"""Finds NaN and infinity in a safetensors file by their bits, so every float type is as fast."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from ftd.protocol.headers import parse_header
from ftd.protocol.snapshots import NONFINITE_ALLOWED_KEY

_CHUNK_BYTES = 1 << 20  # still in the cache for the second pass


class _Format(Struct, frozen=True):
    """Sign and magnitude: magnitudes from `first_nonfinite` up are infinity or NaN."""

    width: int
    first_nonfinite: int
    has_infinity: bool = True


_FORMATS = {
    "F64": _Format(8, 0x7FF0_0000_0000_0000),
    "F32": _Format(4, 0x7F80_0000),
    "C64": _Format(4, 0x7F80_0000),
    "BF16": _Format(2, 0x7F80),
    "F16": _Format(2, 0x7C00),
    "F8_E5M2": _Format(1, 0x7C),
    "F8_E4M3": _Format(1, 0x7F, has_infinity=False),
}
# These have one NaN and no infinity. F4 and F6 have neither.
_NAN_BYTES = {"F8_E4M3FNUZ": b"\x80", "F8_E5M2FNUZ": b"\x80", "F8_E8M0": b"\xff"}


def nonfinite_tensors(
    view: memoryview, between_chunks: Callable[[], None] = lambda: None
) -> Iterator[str]:
    """Yields the keys of tensors with NaN or infinity that the file's metadata does not allow."""
    header = parse_header(view, len(view))
    allowed = header.decode(NONFINITE_ALLOWED_KEY, dict[str, str]) or {}
    data = view[header.data_start :]
    for key, entry in header.tensors.items():
        if allowed.get(key) == "any" or not (entry.dtype in _FORMATS or entry.dtype in _NAN_BYTES):
            continue
        start, end = entry.data_offsets
        for offset in range(start, end, _CHUNK_BYTES):
            between_chunks()
            chunk = data[offset : min(offset + _CHUNK_BYTES, end)]
            if _is_bad(chunk, entry.dtype, infinity_allowed=allowed.get(key) == "inf"):
                yield key
                break


def _is_bad(chunk: memoryview, dtype: str, *, infinity_allowed: bool) -> bool:
    if dtype in _NAN_BYTES:
        return _NAN_BYTES[dtype] in bytes(chunk)

    import numpy

    form = _FORMATS[dtype]
    # Read as signed, the largest is the largest positive; as unsigned, the largest negative.
    positive = int(numpy.frombuffer(chunk, f"<i{form.width}").max())
    negative = int(numpy.frombuffer(chunk, f"<u{form.width}").max()) - (1 << 8 * form.width - 1)
    first_bad = form.first_nonfinite + (infinity_allowed and form.has_infinity)
    return max(positive, negative) >= first_bad
