"""Whether a checkpoint's shards add up to its tensors. PyTorch's reader does not check."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise

from ftd.protocol.headers import Header
from ftd.store.manifest import TensorInfo

Box = tuple[tuple[int, int], ...]  # start and end in each dimension


class ShardCoverage:
    """Collects the shards in a checkpoint's files, and finds gaps and mismatches."""

    def __init__(self, tensors: Mapping[str, TensorInfo]) -> None:
        self._tensors = tensors
        self._boxes: defaultdict[str, set[Box]] = defaultdict(set)
        self._mismatches: list[str] = []

    def add(self, name: str, header: Header) -> None:
        sharding = header.shard_offsets()
        for key, entry in header.tensors.items():
            if sharding and key not in sharding:
                self._mismatches.append(f"{name} does not say where its part of {key} belongs.")
                continue
            if (whole := self._tensors.get(key)) is None:
                continue
            starts = sharding[key] if sharding else (0,) * len(entry.shape)
            box = tuple((at, at + size) for at, size in zip(starts, entry.shape, strict=False))
            if entry.dtype == whole.dtype and _fits(starts, entry.shape, whole.shape):
                self._boxes[key].add(box)
            else:
                self._mismatches.append(
                    f"{name} holds {entry.dtype} {list(entry.shape)} at {list(starts)} of {key}, "
                    f"which is {whole.dtype} {list(whole.shape)}."
                )

    def problems(self) -> Iterator[str]:
        yield from self._mismatches
        for key, whole in self._tensors.items():
            if 0 in whole.shape:
                continue
            if not self._boxes[key]:
                yield f"No file holds the tensor {key}."
            elif not covers(self._boxes[key], whole.shape):
                yield f"The shards of {key} leave part of its shape {list(whole.shape)} out."


def _fits(starts: tuple[int, ...], sizes: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if not len(starts) == len(sizes) == len(shape):
        return False
    return 0 in sizes or all(
        0 <= start <= limit - size for start, size, limit in zip(starts, sizes, shape, strict=True)
    )


def covers(boxes: Collection[Box], shape: tuple[int, ...]) -> bool:
    """Whether the boxes fill a shape.

    Replicas overlap, so adding up volumes would hide a gap. This sweeps each dimension instead.
    """
    if not shape:
        return bool(boxes)
    starting = defaultdict(list)
    for box in boxes:
        starting[box[0][0]].append(box)
    edges = {0, shape[0], *(edge for box in boxes for edge in box[0] if edge < shape[0])}
    crossing: list[Box] = []
    for low, _ in pairwise(sorted(edges)):
        crossing = [box for box in crossing + starting[low] if box[0][1] > low]
        if not covers({box[1:] for box in crossing}, shape[1:]):
            return False
    return True
