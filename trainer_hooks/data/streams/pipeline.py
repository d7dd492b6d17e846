"""Plans each step with the other ranks, and has its samples read, moved and collated.

One rank reads each stream, and tells all ranks of every block that a step needs: its size, digest
and state. From that each rank works out the same steps and the same position after each, so any
survivor can save the position of a dead rank's streams.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from ftd.protocol.console import say
from trainer_hooks.data.peers import Peers
from trainer_hooks.data.sampling import Piece, Share, cut_step
from trainer_hooks.data.streams.order import Mark, Order, Place, block_size, transfers
from trainer_hooks.data.streams.packing import pack, unpack
from trainer_hooks.data.streams.pool import Collate, Crew, Peek, Pending, Worker
from trainer_hooks.data.streams.reading import Block, Read, Reading
from trainer_hooks.data.streams.sources import Source
from trainer_hooks.data.streams.spool import Spool
from trainer_hooks.data.weights import sample_weights
from trainer_hooks.data_source import Supervision

# Micro-batches are collated in tasks of about so many samples, whatever the number of workers.
_SAMPLES_A_TASK = 64
_UNEVEN = 1.1
_NO_LIMIT = 1 << 62
_SKIPPING = (
    "the data is being read again up to its saved position, which takes a while; a stream that has "
    "state_dict() and load_state_dict() resumes at once"
)


@dataclass(frozen=True)
class Settings:
    source: Source
    order: Order
    global_batch: int
    micro_batch: int | None
    drop_last: bool
    options: Mapping[str, Any]


class Voice:
    """Says a thing about each subject once, on the group's first rank."""

    def __init__(self, peers: Peers) -> None:
        self.supervision = Supervision(say, lambda name: nullcontext(), nullcontext)
        self._peers = peers
        self._subjects: set[str] = set()

    def remark(self, subject: str, text: str) -> None:
        if subject not in self._subjects and self._peers.share.rank == 0:
            self._subjects.add(subject)
            self.supervision.notify(text)


class Step(NamedTuple):
    """One rank's part of a step, and the position after it."""

    collations: list[Pending]
    weights: list[float]
    after: Place

    def pairs(self) -> list[tuple[Any, float]]:
        batches = chain.from_iterable(pending.result() for pending in self.collations)
        return list(zip(batches, self.weights, strict=True))


class _OwnStream:
    """The samples that this rank has read of a stream and that no step has taken."""

    def __init__(self, stream: int, mark: Mark, count: int) -> None:
        self.stream = stream
        self.unopened: Mark | None = mark
        self.asked = self.arrived = mark.start  # how far; infinite once its end has arrived
        self.untold: deque[Block] = deque()
        self.samples: list[Any] = []
        self._first = mark.start  # the position of `samples[0]`
        self._shuffled = 0  # how far `samples` are in their final order
        self._count = count

    def add(self, block: Block, samples: list[Any]) -> None:
        self.untold.append(block)
        self.samples += samples
        self.arrived = block.stop
        if block.is_last:
            self.asked = self.arrived = _NO_LIMIT

    def take(self, stop: int, order: Order, epoch: int) -> tuple[list[Any], list[Any]]:
        """Returns the next samples up to `stop`, and those that were consumed before a restart."""
        samples, first = self.samples, self._first
        if order.window:
            self._shuffled = max(self._shuffled, order.still_needed(self._count))
            while self._shuffled < stop:
                span = slice(self._shuffled - first, self._shuffled - first + order.window)
                window = samples[span]
                permutation = order.permutation(epoch, self.stream, self._shuffled, len(window))
                samples[span] = map(window.__getitem__, permutation)
                self._shuffled += order.window
        taken = samples[self._count - first : stop - first]
        skipped = samples[: self._count - first]
        del samples[: stop - first]
        self._first = self._count = stop
        return taken, skipped


class _Epoch:
    """What is known of an epoch's streams, from the last planned step on."""

    def __init__(self, order: Order, place: Place, share: Share) -> None:
        self.number, self.cursor = place.epoch, place.cursor
        self.lengths, self.marks = dict(place.lengths), list(place.marks)
        self.counts = order.counts(place.cursor, self.lengths)
        # How far all ranks have been told of each stream, and the blocks past its mark.
        self.told = [_NO_LIMIT if s in self.lengths else 0 for s in range(order.streams)]
        self.blocks: list[deque[Block]] = [deque() for _ in range(order.streams)]
        self.own = {
            stream: _OwnStream(stream, self.marks[stream], self.counts[stream])
            for stream in range(share.rank, order.streams, share.ranks)
            if stream not in self.lengths
        }
        self.reads: defaultdict[Worker, deque[tuple[Read, Pending]]] = defaultdict(deque)


class Pipeline:
    """The steps from a position on. Every rank of the group must make the same calls."""

    def __init__(self, settings: Settings, place: Place, peers: Peers, voice: Voice) -> None:
        self.share = peers.share
        self.is_uneven = False  # whether some rank read much more than its share of a step
        self._settings, self._order = settings, settings.order
        self._peers, self._voice = peers, voice
        self._epoch = _Epoch(self._order, place, self.share)
        self._steps: deque[Step] = deque()
        self._remarks: dict[str, str] = {}
        self._cuts: dict[int, list[list[Piece]]] = {}
        self._collations = 0
        self._processes: int = settings.options.get("num_workers", 0)
        self._depth = self._agree(place)
        for text in settings.source.remarks:
            voice.remark(text, text)
        self._spool = Spool() if self._processes else None
        crew = Crew(settings.source, self._order, settings.options, self._spool)
        self._workers = [Worker(crew, number) for number in range(self._processes or 1)]

    def step(self, ahead: int = 0) -> Step | None:
        """Returns the current step or a later one, or None if its epoch has too few samples."""
        while len(self._steps) <= max(ahead, self._depth) and self._plan_step():
            pass
        return self._steps[ahead] if ahead < len(self._steps) else None

    def finish_step(self) -> Place:
        """Returns the position after the current step, which has been planned."""
        return self._steps.popleft().after

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _agree(self, place: Place) -> int:
        """Checks that all ranks would plan the same steps. Returns how many to plan ahead."""
        settings, order = self._settings, self._order
        own: dict[str, object] = {"streams": order.streams, "seed": order.seed}
        own |= {"shuffle": order.window, "global_batch": settings.global_batch}
        own |= {"micro_batch": settings.micro_batch, "drop_last": settings.drop_last}
        own |= {"epoch": place.epoch, "position": place.cursor}
        tasks = self._processes * (settings.options.get("prefetch_factor") or 2)
        tasks_a_step = len(_grouped(self._cut(settings.global_batch)[0]))
        told = self._peers.gather((own, math.ceil(tasks / tasks_a_step)))
        for rank, (other, _) in enumerate(told):
            for name, first in told[0][0].items():
                if other[name] != first:
                    raise ValueError(
                        f"ElasticStream has {name}={first} on rank 0 but {name}={other[name]} on "
                        f"rank {rank}: give all ranks the same, as it deals the samples out itself"
                    )
        return int(max(depth for _, depth in told))

    def _plan_step(self) -> bool:
        """Plans the next step and starts its collation. False if the epoch has none."""
        epoch, order, size = self._epoch, self._order, self._settings.global_batch
        # Looking so far past the step shows whether it is the epoch's last.
        least = size if self._settings.drop_last else 1
        available = self._learn(epoch.cursor + size + least) - epoch.cursor
        if not epoch.cursor and available < least:
            return False
        if available <= 0:
            raise ValueError(_shorter("the data", epoch.cursor))
        size = min(size, available)
        counts = order.counts(epoch.cursor + size, epoch.lengths)
        collations, weights = self._deal(counts, size)
        after = self._move_on(counts, size)
        if available - size < least:
            for own in epoch.own.values():
                self._discard(own.samples)
            after = order.start_of(epoch.number + 1)
            self._epoch = _Epoch(order, after, self.share)
        self._steps.append(Step(collations, weights, after))
        # Only workers begin an epoch that the job may never reach.
        if self._processes or self._epoch is epoch:
            self._read_ahead(least)
        return True

    # Reading

    def _read_ahead(self, least: int) -> None:
        """Asks for what later steps need, and about as much at each step.

        All streams come to a block's end together, so each is read ahead by its own part of one.
        """
        epoch, steps = self._epoch, self._depth + 1 if self._processes else 0
        cursor = epoch.cursor + steps * self._settings.global_batch + least
        wanted = self._order.to_read(self._order.counts(cursor, epoch.lengths))
        block = block_size(max(wanted))
        for place, stream in enumerate(epoch.own):
            wanted[stream] += wanted[stream] and block * place // len(epoch.own)
        self._ask(wanted)
        if not self._processes and (reads := epoch.reads[self._workers[0]]):
            reads[-1][1].result()

    def _learn(self, cursor: int) -> int:
        """Has the epoch read as far as `cursor`. Returns that, or the epoch's length if less."""
        epoch, is_skipping = self._epoch, False
        while True:
            counts = self._order.counts(cursor, epoch.lengths)
            wanted = self._order.to_read(counts)
            if all(map(int.__le__, wanted, epoch.told)):
                return sum(counts)
            phase = self._voice.supervision.phase
            with phase("skipping data") if is_skipping else nullcontext():
                is_skipping = self._exchange(wanted)
            if is_skipping:
                self._voice.remark("skipping", _SKIPPING)

    def _exchange(self, wanted: list[int]) -> bool:
        """Tells all ranks of the wanted blocks. Returns whether some rank is still skipping."""
        epoch = self._epoch
        is_first = not (epoch.number or epoch.cursor or epoch.told[0])
        self._ask(wanted)
        is_skipping, blocks = not self._await(wanted), []
        for stream, own in epoch.own.items():
            told = epoch.told[stream]
            while own.untold and told < wanted[stream]:
                blocks.append(own.untold.popleft())
                told = blocks[-1].stop
        told_by_ranks = self._peers.gather((blocks, self._remarks, is_skipping))
        self._remarks = {}
        for blocks, remarks, _ in told_by_ranks:
            for subject, text in remarks.items():
                self._voice.remark(subject, text)
            for block in blocks:
                self._note(block)
        if is_first and self.share.ranks > 1 and not self._settings.source.is_function:
            self._compare_sources(epoch.blocks[0][0].digest)
        return any(is_skipping for _, _, is_skipping in told_by_ranks)

    def _note(self, block: Block) -> None:
        epoch, stream = self._epoch, block.stream
        epoch.blocks[stream].append(block)
        epoch.told[stream] = _NO_LIMIT if block.is_last else block.stop
        if block.is_last:
            if block.stop < epoch.counts[stream]:
                index = self._order.indices(epoch.number)[stream]
                raise ValueError(_shorter(f"stream {index}", epoch.counts[stream]))
            epoch.lengths[stream] = block.stop

    def _compare_sources(self, first_digest: bytes) -> None:
        """Refuses a dataset that differs between ranks, as only one rank reads each stream."""

        def peek() -> object:
            return self._workers[0].submit(Peek()).result()

        # One that is random throughout loses nothing by that.
        differs = self.share.rank > 0 and first_digest != (own := peek()) and own == peek()
        if any(verdicts := self._peers.gather(differs)):
            raise ValueError(
                f"the dataset begins with other samples on rank {verdicts.index(True)} than on "
                "rank 0: give every rank the whole dataset, with the same seed for any shuffle, "
                "as ElasticStream deals the samples out itself"
            )

    def _worker_of(self, stream: int) -> Worker:
        return self._workers[stream // self.share.ranks % len(self._workers)]

    def _ask(self, wanted: list[int]) -> None:
        """Asks for each of this rank's streams to be read so far, unless it has been asked."""
        epoch = self._epoch
        tasks: defaultdict[Worker, tuple[dict[int, int], dict[int, Mark]]]
        tasks = defaultdict(lambda: ({}, {}))
        for stream, own in epoch.own.items():
            if wanted[stream] > own.asked:
                while own.asked < wanted[stream]:
                    own.asked += block_size(own.asked)
                ends, marks = tasks[self._worker_of(stream)]
                ends[stream] = own.asked
                if own.unopened is not None:
                    marks[stream], own.unopened = own.unopened, None
        for worker, (ends, marks) in tasks.items():
            self._submit(worker, Read(epoch.number, ends, marks))

    def _submit(self, worker: Worker, task: Read) -> None:
        self._epoch.reads[worker].append((task, worker.submit(task)))

    def _await(self, wanted: list[int]) -> bool:
        """Takes in readings until this rank's streams are so far. False if one is skipping."""
        epoch, skipping = self._epoch, set()
        for stream, own in epoch.own.items():
            while (
                own.arrived < wanted[stream] and (worker := self._worker_of(stream)) not in skipping
            ):
                task, pending = epoch.reads[worker].popleft()
                reading: Reading = pending.result()
                self._remarks |= reading.remarks
                for block, samples in reading.blocks:
                    epoch.own[block.stream].add(block, samples)
                if reading.is_skipping:
                    skipping.add(worker)
                    self._submit(worker, task)
        return not skipping

    # Dealing

    def _cut(self, size: int) -> list[list[Piece]]:
        """Returns each rank's micro-batches of a step of `size` samples."""
        if size not in self._cuts:
            ranks, settings = self.share.ranks, self._settings
            largest = settings.micro_batch or math.ceil(settings.global_batch / ranks)
            cut = [cut_step(0, size, largest, Share(rank, ranks)) for rank in range(ranks)]
            self._cuts = {size: cut}
        return self._cuts[size]

    def _deal(self, counts: list[int], size: int) -> tuple[list[Pending], list[float]]:
        """Takes the step's samples from the streams, evens them out, and has them collated."""
        epoch, (rank, ranks) = self._epoch, self.share
        samples: list[Any] = []
        for stream, own in epoch.own.items():
            if counts[stream] > epoch.counts[stream]:
                taken, skipped = own.take(counts[stream], self._order, epoch.number)
                samples += taken
                self._discard(skipped)
        cut = self._cut(size)
        if ranks > 1:
            held = [sum(counts[r::ranks]) - sum(epoch.counts[r::ranks]) for r in range(ranks)]
            self.is_uneven = max(held) * ranks > _UNEVEN * size
            samples = self._even_out(samples, held, cut)
        rest = iter(samples)
        batches = [
            self._held(self._copied(samples[: stop - start]))
            if padding
            else list(islice(rest, stop - start))
            for start, stop, padding in cut[rank]
        ]
        collations = []
        for group in _grouped(cut[rank]):
            key = b"collate %d %d %d" % (self._order.seed, epoch.number, epoch.cursor)
            task = Collate(b"%s %d" % (key, cut[rank][group.start].start), batches[group])
            collations.append(self._next_collator().submit(task))
        return collations, sample_weights(cut[rank], size, ranks)

    def _copied(self, samples: list[Any]) -> list[bytes]:
        """Returns copies of samples that this rank holds, as bytes that any rank can use."""
        if self._spool is None:
            return pack(samples)
        return [s if isinstance(s, bytes) else pack(self._spool.peek([s]))[0] for s in samples]

    def _held(self, copies: list[bytes]) -> list[Any]:
        """Returns such copies in the form in which this rank holds samples."""
        return copies if self._spool else unpack(copies)

    def _discard(self, samples: list[Any]) -> None:
        if self._spool:
            self._spool.discard(samples)

    def _even_out(self, samples: list[Any], held: list[int], cut: list[list[Piece]]) -> list[Any]:
        """Sends away what this rank has too many of. Returns the samples that it trains on."""
        rank, ranks = self.share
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
                self._discard(given)
        got = chain.from_iterable(filter(None, self._peers.swap(parcels)))
        return samples + self._held(list(got))

    def _next_collator(self) -> Worker:
        """Returns each worker in turn, but only those that have no stream if there are some."""
        readers = len(range(self.share.rank, self._order.streams, self.share.ranks))
        collators = self._workers[readers:] or self._workers
        self._collations += 1
        return collators[self._collations % len(collators)]

    def _move_on(self, counts: list[int], size: int) -> Place:
        """Moves the marks past a step. Returns the position there."""
        epoch, marks = self._epoch, self._epoch.marks
        for stream, (count, blocks) in enumerate(zip(counts, epoch.blocks, strict=True)):
            # The marked block is one that has been consumed from, so it is known on every rank.
            while blocks and blocks[0].start < (self._order.still_needed(count) or min(count, 1)):
                _, start, _, _, digest, state = blocks.popleft()
                if state is None:
                    marks[stream] = Mark(start, digest, marks[stream].state_at, marks[stream].state)
                else:
                    marks[stream] = Mark(start, digest, start, state)
        epoch.cursor, epoch.counts = epoch.cursor + size, counts
        used_up = {s: length for s, length in sorted(epoch.lengths.items()) if length == counts[s]}
        return Place(epoch.number, epoch.cursor, used_up, marks.copy())


def _grouped(pieces: list[Piece]) -> list[slice]:
    """Returns which of a rank's micro-batches each task collates."""
    each = max(1, _SAMPLES_A_TASK // (pieces[0].stop - pieces[0].start))
    return [slice(first, first + each) for first in range(0, len(pieces), each)]


def _shorter(what: str, consumed: int) -> str:
    return (
        f"{what} is shorter than before the restart, when it had given {consumed} samples: put "
        "the data back, or begin it anew with --fresh and the entry's name"
    )
