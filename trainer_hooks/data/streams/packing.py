"""A stream's samples, their digests and its state, as bytes."""

import copyreg
import io
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import torch
from xxhash import xxh3_64_digest

from trainer_hooks.state.encoding.values import Encoder, TensorRef, decode

# Up to this size, a pipe is faster than a tensor's shared memory with its descriptor.
_PIPED_BYTES = 1 << 20
# A state that loses or repeats samples shows at once, or shifts all that follow.
_FIRST_DIGESTED = 3


def pack(samples: Iterable[Any]) -> list[bytes]:
    """Pickles each sample by itself, so that the trainer can pass it on unopened."""
    return [head for head, _ in pack_parts(samples, math.inf)]


def pack_parts(samples: Iterable[Any], largest: float) -> Iterator[tuple[bytes, list[memoryview]]]:
    """Yields each sample's pickle, and the memory of any arrays over `largest` bytes, apart."""
    file = io.BytesIO()
    apart: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if len(memory := buffer.raw()) > largest:
            apart.append(memory)
            return False
        return True

    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=is_in_band)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    for sample in samples:
        try:
            pickler.dump(sample)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(
                f"a sample cannot be sent to another process ({error}): have the stream yield "
                "values that can be pickled"
            ) from None
        yield file.getvalue(), apart
        apart = []
        file.seek(0)
        file.truncate()
        pickler.clear_memo()


def unpack(samples: Iterable[bytes]) -> list[Any]:
    return list(map(pickle.loads, samples))


def by_value(batches: list[Any]) -> object:
    """Returns what a worker should send for `batches` to arrive, by value unless they are large."""
    [(head, apart)] = pack_parts([batches], _PIPED_BYTES)
    return batches if apart else _Pickled(head)


class _Pickled:
    """Becomes the value as it is unpickled, so before DataLoader pins it."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """A tensor's own way is ten times slower, and sends the whole storage of a view."""
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):  # NumPy lacks its dtype, device or layout
        own = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    data = pickle.PickleBuffer(array.ravel())  # type: ignore[arg-type]
    return _rebuild_tensor, (array.shape, array.dtype.char, data)


def _rebuild_tensor(shape: tuple[int, ...], dtype: str, data: Any) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))


def digest(samples: list[Any]) -> bytes:
    """Returns a digest of a block's length and its first and last samples, in any process."""
    chosen = [len(samples), samples[:_FIRST_DIGESTED], samples[_FIRST_DIGESTED:][-1:]]
    for encoder in _DIGEST_ENCODERS:
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return xxh3_64_digest(encoder.encode(chosen))
    return b""


def _digestible(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        try:
            return xxh3_64_digest(value.numpy().ravel().data)
        except (TypeError, RuntimeError):
            return xxh3_64_digest(_tensor_bytes(value.to_dense()))
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__array_interface__"):  # NumPy's arrays and scalars, and images
        array = np.asarray(value)
        return array.tolist() if array.dtype.hasobject else xxh3_64_digest(array.tobytes())
    return type(value).__name__


# The first sorts sets, whose order differs between processes, but it takes only keys that are text.
_DIGEST_ENCODERS = (
    msgspec.msgpack.Encoder(enc_hook=_digestible, order="deterministic"),
    msgspec.msgpack.Encoder(enc_hook=_digestible),
)


def encode_state(states: list[Any]) -> bytes:
    """Encodes values as a checkpoint does, without pickle. Bytes cost a boundary nothing."""
    encoder = Encoder()
    node = encoder.encode(states, "a stream's state_dict()")
    tensors = {key: _tensor_bytes(leaf.tensor) for key, leaf in encoder.leaves.items()}
    return msgspec.msgpack.encode([node, tensors])


def decode_state(data: bytes) -> list[Any]:
    node, tensors = msgspec.msgpack.decode(data)

    def allocate(ref: TensorRef) -> torch.Tensor:
        tensor = torch.empty(ref.shape, dtype=ref.dtype, device="cpu")
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(tensors[ref.key], np.uint8)
        return tensor

    states: list[Any] = decode(node, allocate)
    return states


def _tensor_bytes(tensor: torch.Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    return flat.copy_(tensor.detach().reshape(-1)).view(torch.uint8).numpy().tobytes()
