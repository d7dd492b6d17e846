"""The collectives that loading takes. They use the CPU if the group can, so no GPU is awaited."""

import pickle
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from trainer_hooks.data.sampling import Share


class Peers:
    """The ranks of a data-parallel group. With no process group, this is rank 0 of 1."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group

    @property
    def share(self) -> Share:
        if not dist.is_initialized():
            return Share(rank=0, ranks=1)
        return Share(dist.get_rank(self._group), dist.get_world_size(self._group))

    def sum(self, values: Sequence[float]) -> list[float]:
        """Returns the sum over all ranks of each value."""
        if self.share.ranks == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self._device())
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Returns each rank's value."""
        ranks = self.share.ranks
        values = [value] * ranks
        if ranks > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def swap(self, parcels: Sequence[Any]) -> list[Any]:
        """Sends each rank its parcel, which may be None. Returns the parcel from each rank."""
        device = self._device()
        blobs = [b"" if p is None else pickle.dumps(p, pickle.HIGHEST_PROTOCOL) for p in parcels]
        sent_sizes = list(map(len, blobs))
        sizes = torch.empty(len(blobs), dtype=torch.int64, device=device)
        dist.all_to_all_single(sizes, torch.tensor(sent_sizes, device=device), group=self._group)
        got_sizes = sizes.tolist()
        sent = torch.from_numpy(np.frombuffer(bytearray().join(blobs), np.uint8)).to(device)
        got = torch.empty(sum(got_sizes), dtype=torch.uint8, device=device)
        dist.all_to_all_single(got, sent, got_sizes, sent_sizes, group=self._group)
        data = got.cpu().numpy().data
        edges = pairwise(accumulate(got_sizes, initial=0))
        return [pickle.loads(data[start:stop]) if stop > start else None for start, stop in edges]

    def _device(self) -> str:
        # The configuration reads like "cpu:gloo,cuda:nccl".
        entries = dist.get_backend_config(self._group).split(",")
        devices = [entry.partition(":")[0] for entry in entries]
        return "cpu" if "cpu" in devices else devices[0]
