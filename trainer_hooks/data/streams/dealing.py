"""Evens a step's samples out over the ranks, and has each rank's share collated."""

import math
from itertools import chain, cycle, islice
from typing import Any

from trainer_hooks.data.sampling import Piece, Share, cut_fixed, cut_step
from trainer_hooks.data.streams.order import transfers
from trainer_hooks.data.streams.packing import pack, unpack
from trainer_hooks.data.streams.pool import Collate, Pending, Worker
from trainer_hooks.data.streams.team import Team
from trainer_hooks.data.weights import sample_weights

# Micro-batches are collated in tasks of about so many samples, whatever the number of workers.
_SAMPLES_A_TASK = 64


class Dealer:
    """Makes micro-batches of the sizes that `ElasticLoader` would, whichever rank read them."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._collations = 0
        self._whole_cut = self._cut(team.settings.global_batch)
        self.tasks_a_step = len(_grouped(self._whole_cut[0]))

    def deal(
        self, samples: list[Any], held: list[int], key: bytes
    ) -> tuple[list[Pending], list[float]]:
        """Returns the tasks that collate this rank's micro-batches, and their weights."""
        (rank, ranks), size = self._team.share, sum(held)
        cut = self._whole_cut if size == self._team.settings.global_batch else self._cut(size)
        samples = self._even_out(samples, held, cut)
        rest = iter(samples)
        batches = [
            self._held(self._copied(self._padding(samples, stop - start)))
            if padding
            else list(islice(rest, stop - start))
            for start, stop, padding in cut[rank]
        ]
        collations = []
        for group in _grouped(cut[rank]):
            task = Collate(b"%s %d" % (key, cut[rank][group.start].start), batches[group])
            collations.append(self._next_collator().submit(task))
        return collations, sample_weights(cut[rank], size, ranks)

    def _cut(self, size: int) -> list[list[Piece]]:
        """Returns each rank's micro-batches of a step of `size` samples."""
        ranks, settings = self._team.share.ranks, self._team.settings
        largest = settings.micro_batch or math.ceil(settings.global_batch / ranks)
        cut = cut_fixed if settings.fixed_shape else cut_step
        return [cut(0, size, largest, Share(rank, ranks)) for rank in range(ranks)]

    def _padding(self, samples: list[Any], size: int) -> list[Any]:
        """A rank may hold fewer than `size`. They are repeated if the shape is to be fixed."""
        return list(islice(cycle(samples) if self._team.settings.fixed_shape else samples, size))

    def _copied(self, samples: list[Any]) -> list[bytes]:
        """Returns copies of samples that this rank holds, as bytes that any rank can use."""
        if self._team.spool is None:
            return pack(samples)
        return [s if isinstance(s, bytes) else pack(self._team.spool.peek([s]))[0] for s in samples]

    def _held(self, copies: list[bytes]) -> list[Any]:
        """Returns such copies in the form in which this rank holds samples."""
        return copies if self._team.spool else unpack(copies)

    def _even_out(self, samples: list[Any], held: list[int], cut: list[list[Piece]]) -> list[Any]:
        """Sends away what this rank has too many of. Returns the samples that it trains on."""
        rank, ranks = self._team.share
        wanted = [sum(p.stop - p.start for p in pieces if not p.padding) for pieces in cut]
        moves = transfers(held, wanted)
        if not moves and all(wanted):
            return samples
        parcels: list[list[bytes] | None] = [None] * ranks
        if not all(wanted) and rank == held.index(max(held)):
            # A rank with no samples of its own needs some to pad with.
            padding = self._copied(samples[: cut[0][0].stop])
            parcels = [None if wants else padding for wants in wanted]
        for giver, taker, number in moves:
            if giver == rank:
                given, samples = samples[-number:], samples[:-number]
                parcels[taker] = self._copied(given)
                self._team.discard(given)
        got = chain.from_iterable(filter(None, self._team.peers.swap(parcels)))
        return samples + self._held(list(got))

    def _next_collator(self) -> Worker:
        """Returns each worker in turn, but only those that have no stream if there are some."""
        readers = len(
            range(self._team.share.rank, self._team.settings.order.streams, self._team.share.ranks)
        )
        collators = self._team.workers[readers:] or self._team.workers
        self._collations += 1
        return collators[self._collations % len(collators)]


def _grouped(pieces: list[Piece]) -> list[slice]:
    """Returns which of a rank's micro-batches each task collates."""
    each = max(1, _SAMPLES_A_TASK // (pieces[0].stop - pieces[0].start))
    return [slice(first, first + each) for first in range(0, len(pieces), each)]
