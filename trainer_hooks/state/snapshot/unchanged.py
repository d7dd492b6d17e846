"""Finds the large tensors that stay the same between snapshots, such as a frozen base model's.

A slot that holds one already need not get it again. Its version and a sample decide that at once,
and a digest of all its bytes then confirms it before the snapshot is sealed.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from trainer_hooks.internals import local_data, version
from trainer_hooks.state.encoding.values import SMALL_BYTES, Leaf, Role
from trainer_hooks.state.interface import TornCapture
from trainer_hooks.state.tensors.changes import host_windows
from trainer_hooks.state.tensors.data_access import DataAccess


class _Record:
    """What is known of a tensor for as long as it shows no change."""

    def __init__(self, form: tuple[object, ...], data: torch.Tensor) -> None:
        self.digest: int | None = None
        self.is_confirmed = False  # two snapshots have found that digest
        self.data: torch.Tensor | None = None  # kept only on the host, and once confirmed
        self._form, self._windows = form, host_windows(data)
        self._sample = b"".join(self._windows)

    def matches(self, form: tuple[object, ...]) -> bool:
        return form == self._form and b"".join(self._windows) == self._sample


class Review(NamedTuple):
    """What one snapshot is to do, by key."""

    watched: dict[str, Leaf]  # these may be unchanged, so it takes their digests
    expected: dict[str, int]  # those of them that it may take as unchanged, with their digests
    on_host: dict[str, torch.Tensor]  # the data of those, if their digests can wait


class UnchangedTensors:
    """Keeps a record of each large tensor that no optimizer trains."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        self._changing: set[str] = set()  # with no sign of it but their digests
        self._was_misled = False
        self._data_access = DataAccess()

    def review(self, leaves: Iterable[Leaf], final: bool) -> Review:
        """A `final` snapshot cannot be taken again if it is dropped, so it expects nothing."""
        review, before, self._records = Review({}, {}, {}), self._records, {}
        for leaf in () if final or self._was_misled else leaves:
            data = local_data(leaf.tensor)
            if data.nbytes <= SMALL_BYTES or _is_trained(leaf) or leaf.key in self._changing:
                continue
            form = data.data_ptr(), data.dtype, data.shape, data.stride(), version(leaf.tensor)
            record = before.get(leaf.key) or _Record(form, data)
            if record.matches(form):
                review.watched[leaf.key] = leaf
            else:
                record = _Record(form, data)
            # A host tensor's digest is taken during the next step, which might undo such a write.
            was_exposed = (is_on_host := data.is_cpu) and self._data_access.take(leaf.tensor)
            if record.is_confirmed and record.digest is not None and not was_exposed:
                review.expected[leaf.key] = record.digest
                if is_on_host:
                    if record.data is None:
                        record.data = data.detach()
                    review.on_host[leaf.key] = record.data
            self._records[leaf.key] = record
        return review

    def confirm(self, review: Review, digests: Mapping[str, int]) -> None:
        """Takes the digests of the watched tensors. Raises if one is not as expected."""
        for key, expected in review.expected.items():
            if digests[key] != expected:
                self._was_misled = True
                raise TornCapture(
                    f"{key} seemed frozen, but changed before ftd had confirmed that, so that "
                    "snapshot is dropped, and later ones copy every tensor"
                )
        for key in review.watched:
            record = self._records[key]
            if record.digest not in (None, digests[key]):
                self._changing.add(key)
            record.digest, record.is_confirmed = digests[key], record.digest is not None

    def forget(self) -> None:
        """Call it when a restore has written to the tensors, which may leave no other sign."""
        self._records = {}

    def close(self) -> None:
        self._data_access.close()


def _is_trained(leaf: Leaf) -> bool:
    return leaf.role is Role.TRAINED and (
        leaf.parameter is not None or leaf.tensor.requires_grad or leaf.tensor.grad is not None
    )
