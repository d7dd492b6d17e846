import pytest
import torch

from ftd.protocol.snapshots import NONFINITE_ALLOWED_KEY
from ftd.store.nonfinite import nonfinite_tensors
from tests.store.support import MIB, safetensors_file

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def bit_patterns(width):
    """Every top byte, above the lower bytes that lie at the edges of infinity."""
    if width == 1:
        return [bytes([top]) for top in range(256)]
    seconds = [0x00, 0x01, 0x7F, 0x80, 0xEF, 0xF0, 0xFF]
    rests = {bytes([low]) * (width - 2) for low in (0x00, 0x01, 0xFF)}
    return [r + bytes([second, top]) for top in range(256) for second in seconds for r in rests]


@pytest.mark.parametrize("allowed", [None, "inf", "any"])
@pytest.mark.parametrize("name", DTYPES)
def test_the_scan_agrees_with_torch(name, allowed):
    dtype = DTYPES[name]
    patterns = bit_patterns(dtype.itemsize)
    values = torch.frombuffer(bytearray(b"".join(patterns)), dtype=dtype)
    values = values if values.is_complex() else values.double()
    bad = {None: ~values.isfinite(), "inf": values.isnan(), "any": torch.zeros(len(values))}
    # Finite neighbours of both signs must not hide the value between them.
    around = b"\x11" * dtype.itemsize + b"\x91" * dtype.itemsize
    tensors = {raw.hex(): (name, [5], around + raw + around) for raw in patterns}
    metadata = {NONFINITE_ALLOWED_KEY: dict.fromkeys(tensors, allowed)} if allowed else {}
    expected = [raw.hex() for raw, is_bad in zip(patterns, bad[allowed], strict=True) if is_bad]
    assert list(nonfinite_tensors(safetensors_file(tensors, metadata))) == expected


def test_a_nan_at_the_end_of_a_long_tensor_is_found_and_integers_are_left_alone():
    nan = b"\xff" * 4
    tensors = {
        "integers": ("I32", [1], nan),
        "empty": ("F32", [0], b""),
        "clean": ("F32", [MIB], bytes(4 * MIB)),
        "long": ("F32", [MIB + 1], bytes(4 * MIB) + nan),
    }
    assert list(nonfinite_tensors(safetensors_file(tensors))) == ["long"]
