"""Spare copies of the tensors that a rescue point only watches, for undoing a step.

Most of those never change before the optimizer begins, such as an attention mask. One that is seen
to, such as a queue of past embeddings, is copied at each boundary from then on.

A write through `.data` raises no version, and the samples miss it if it is small. Checksums find
such writes: in a few steps, ever more rarely, and in the step that is to be undone.
"""

from collections.abc import Collection, Mapping

import torch

from ftd.text import size
from trainer_hooks.internals import PLAIN_TENSORS, clone_all, is_dtensor, local_data, version
from trainer_hooks.state.encoding.values import SMALL_BYTES
from trainer_hooks.state.rescue import put_back
from trainer_hooks.state.rescue.recorders import Unrecordable
from trainer_hooks.state.tensors.changes import ChangeDetector
from trainer_hooks.state.tensors.compare import checksum, tensor_meta

# What each boundary may copy: about 10 ms of a core, or a little of a device's memory.
HOST_BYTES, DEVICE_BYTES = 64 << 20, 256 << 20
_UNPROVEN_BYTES = 2 << 20  # of small tensors that have not been seen to change


class Spares:
    """Holds the copies of the last boundary, and watches the tensors that have none."""

    def __init__(self) -> None:
        self._changing: set[str] = set()
        self._copies: dict[str, torch.Tensor] = {}  # of those, in memory that is used again
        self._data: dict[str, torch.Tensor] = {}
        self._names: dict[int, list[str]] = {}  # of the watched tensors, by id
        self._detector: ChangeDetector | None = None
        # With the address and the version that each had.
        self._sums: dict[str, tuple[tuple[int, int], torch.Tensor]] = {}
        self._steps = 0  # that have got to their optimizer
        self._was_audited = False
        self.copied: list[torch.Tensor] = []
        self.put_back: put_back.PutBack = lambda: None

    def keep(self, loose: Mapping[str, torch.Tensor], changing: Collection[str]) -> None:
        """Copies or watches each tensor. Raises Unrecordable if the copies are too large."""
        self._data = {name: local_data(t) for name, t in loose.items() if _is_ordinary(t)}
        self._changing.update(changing)
        if self._was_audited:  # what has changed since then did so after the optimizer began
            self._sums = {n: self._sums[n] for n in self._sums.keys() - self._written_unseen()}
        elif self._is_audited:
            self.learn(self._written_unseen())
        self._was_audited = False
        if reason := self._why_unaffordable(self._changing):
            raise Unrecordable(reason)
        small, probed, guarded, room = [], [], [], _UNPROVEN_BYTES
        before, self._copies, self._names = self._copies, {}, {}
        for name, data in self._data.items():
            if name in self._changing:
                self._copies[name] = _copied(data.detach(), before.get(name))
            elif data.nbytes <= min(SMALL_BYTES, room):
                room -= data.nbytes
                small.append(data)
            else:
                probed.append(data)
                guarded += [loose[name]] * is_dtensor(loose[name])
                for identity in {id(data), id(loose[name])}:
                    self._names.setdefault(identity, []).append(name)
        self._detector = ChangeDetector(probed, guarded, self._detector) if probed else None
        if self._is_audited:
            watched = ((n, self._data[n]) for names in self._names.values() for n in names)
            self._sums = {name: (_stamp(data), checksum(data)) for name, data in watched}
        self.copied = small + [self._data[name] for name in self._copies]
        copies = clone_all(small) + list(self._copies.values())
        self.put_back = put_back.contents(self.copied, lambda: copies)

    @property
    def _is_audited(self) -> bool:
        return self._steps & (self._steps - 1) == 0

    def changed_before_optimizer(self, *, awaits_device: bool) -> list[str]:
        """Like `changed`, at the start of each step's optimizer, where it has to be cheap."""
        self._was_audited = self._is_audited
        self._steps += 1
        return self.changed() if self._was_audited else sorted(self._seen(awaits_device))

    def changed(self) -> list[str]:
        """Returns the names of the tensors that have no copy, and have changed."""
        return sorted(self._seen(awaits_device=True) | self._written_unseen())

    def _seen(self, awaits_device: bool) -> set[str]:
        tensors = self._detector.changed(awaits_device=awaits_device) if self._detector else []
        return {name for tensor in tensors for name in self._names[id(tensor)]}

    def _written_unseen(self) -> set[str]:
        return {
            name
            for name, (stamp, total) in self._sums.items()
            if name not in self._changing
            and (data := self._data.get(name)) is not None
            and _stamp(data) == stamp
            and not checksum(data).equal(total)
        }

    def learn(self, names: Collection[str]) -> str:
        """Has later boundaries copy these tensors too, or returns why they cannot."""
        if not (reason := self._why_unaffordable(self._changing.union(names))):
            self._changing.update(names)
        return reason

    def _why_unaffordable(self, names: set[str]) -> str:
        for on_host, limit in ((True, HOST_BYTES), (False, DEVICE_BYTES)):
            held = ((name, self._data[name]) for name in sorted(names & self._data.keys()))
            sizes = {name: data.nbytes for name, data in held if data.is_cpu == on_host}
            if (total := sum(sizes.values())) > limit:
                return (
                    f"a step changes {size(total)} before its optimizer begins, most of all "
                    f"{max(sizes, key=sizes.__getitem__)}, and a boundary copies at most "
                    f"{size(limit)}"
                )
        return ""


def _is_ordinary(tensor: torch.Tensor | None) -> bool:
    """Whether it can be copied and watched. A buffer that is not saved may be anything."""
    if tensor is None or type(data := local_data(tensor)) not in PLAIN_TENSORS:
        return False
    is_odd = data.is_inference() or data.is_meta or data.is_nested or data.is_quantized
    return data.layout is torch.strided and not is_odd


def _stamp(data: torch.Tensor) -> tuple[int, int]:
    return data.data_ptr(), version(data)


def _copied(data: torch.Tensor, spare: torch.Tensor | None) -> torch.Tensor:
    fits = spare is not None and tensor_meta(spare) == tensor_meta(data)
    return spare.copy_(data) if spare is not None and fits else data.clone()
