"""Has an epoch's streams read, and keeps all ranks agreed on what they hold.

One rank reads each stream, and tells all ranks of every block that a step needs: its size, digest
and state. From that each rank works out the same steps and the same position after each, so any
survivor can save the position of a dead rank's streams.
"""

from collections import defaultdict, deque
from contextlib import nullcontext
from typing import Any, NamedTuple

from trainer_hooks.data.streams.order import Mark, Order, Place, block_size
from trainer_hooks.data.streams.pool import Peek, Pending, Worker
from trainer_hooks.data.streams.reading import Block, Read, Reading
from trainer_hooks.data.streams.team import Team

_NO_LIMIT = 1 << 62
_READ_TOGETHER = 4  # streams, as each task has a cost of its own
_SKIPPING = (
    "the data is being read again up to its saved position, which takes a while; a stream whose "
    "state_dict() holds its whole position resumes at once"
)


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


class Taken(NamedTuple):
    """A step's samples, as the ranks have read them."""

    samples: list[Any]  # this rank's
    held: list[int]  # how many each rank has
    after: Place


class Epoch:
    """An epoch's streams, from the last planned step on."""

    def __init__(self, team: Team, place: Place) -> None:
        self.number, self.cursor = place.epoch, place.cursor
        self._team = team
        self._order = order = team.settings.order
        self._lengths, self._marks = dict(place.lengths), list(place.marks)
        self._counts = order.counts(place.cursor, self._lengths)
        # How far all ranks have been told of each stream, and the blocks past its mark.
        self._told = [_NO_LIMIT if s in self._lengths else 0 for s in range(order.streams)]
        self._blocks: list[deque[Block]] = [deque() for _ in range(order.streams)]
        self._own = {
            stream: _OwnStream(stream, self._marks[stream], self._counts[stream])
            for stream in range(team.share.rank, order.streams, team.share.ranks)
            if stream not in self._lengths
        }
        self._reads: defaultdict[Worker, deque[tuple[Read, Pending]]] = defaultdict(deque)
        self._remarks: dict[str, str] = {}

    def learn(self, cursor: int) -> int:
        """Has the epoch read as far as `cursor`. Returns that, or the epoch's length if less."""
        is_skipping = False
        while True:
            counts = self._order.counts(cursor, self._lengths)
            wanted = self._order.to_read(counts)
            if all(map(int.__le__, wanted, self._told)):
                if self.cursor and sum(counts) <= self.cursor:
                    raise ValueError(_shorter("the data", self.cursor))
                return sum(counts)
            phase = self._team.voice.supervision.phase
            with phase("skipping data") if is_skipping else nullcontext():
                is_skipping = self._exchange(wanted)
            if is_skipping:
                self._team.voice.remark("skipping", _SKIPPING)

    def take(self, size: int) -> Taken:
        """Moves on by `size` samples, of which all ranks have learnt."""
        before, ranks = self._counts, self._team.share.ranks
        self.cursor += size
        self._counts = counts = self._order.counts(self.cursor, self._lengths)
        samples: list[Any] = []
        for stream, own in self._own.items():
            if counts[stream] > before[stream]:
                taken, skipped = own.take(counts[stream], self._order, self.number)
                samples += taken
                self._team.discard(skipped)
        self._move_marks()
        held = [sum(counts[rank::ranks]) - sum(before[rank::ranks]) for rank in range(ranks)]
        used_up = {s: length for s, length in self._lengths.items() if length == counts[s]}
        return Taken(samples, held, Place(self.number, self.cursor, used_up, self._marks.copy()))

    def read_ahead(self, cursor: int) -> None:
        """Asks for what the steps up to `cursor` need, and for about as much at each step.

        All streams come to a block's end together, so each is read ahead by its own part of one.
        """
        wanted = self._order.to_read(self._order.counts(cursor, self._lengths))
        block = block_size(max(wanted))
        for place, stream in enumerate(self._own):
            lead = block * (place - place % _READ_TOGETHER) // len(self._own)
            wanted[stream] += wanted[stream] and lead
        self._ask(wanted)
        if not self._team.processes and (reads := self._reads[self._team.workers[0]]):
            reads[-1][1].result()

    def drop_rest(self) -> None:
        for own in self._own.values():
            self._team.discard(own.samples)

    def _move_marks(self) -> None:
        marks = self._marks
        for stream, (count, blocks) in enumerate(zip(self._counts, self._blocks, strict=True)):
            # The marked block is one that has been consumed from, so it is known on every rank.
            while blocks and blocks[0].start < (self._order.still_needed(count) or min(count, 1)):
                _, start, _, _, digest, state = blocks.popleft()
                if state is None:
                    marks[stream] = Mark(start, digest, marks[stream].state_at, marks[stream].state)
                else:
                    marks[stream] = Mark(start, digest, start, state)

    def _exchange(self, wanted: list[int]) -> bool:
        """Tells all ranks of the wanted blocks. Returns whether some rank is still skipping."""
        is_first = not (self.number or self.cursor or self._told[0])
        self._ask(wanted)
        is_skipping, blocks = not self._await(wanted), []
        for stream, own in self._own.items():
            told = self._told[stream]
            while own.untold and told < wanted[stream]:
                blocks.append(own.untold.popleft())
                told = blocks[-1].stop
        told_by_ranks = self._team.peers.gather((blocks, self._remarks, is_skipping))
        self._remarks = {}
        for blocks, remarks, _ in told_by_ranks:
            for subject, text in remarks.items():
                self._team.voice.remark(subject, text)
            for block in blocks:
                self._note(block)
        if is_first and self._team.share.ranks > 1 and not self._team.settings.source.is_function:
            self._compare_sources(self._blocks[0][0].digest)
        return any(is_skipping for _, _, is_skipping in told_by_ranks)

    def _note(self, block: Block) -> None:
        stream = block.stream
        self._blocks[stream].append(block)
        self._told[stream] = _NO_LIMIT if block.is_last else block.stop
        if block.is_last:
            if block.stop < self._counts[stream]:
                index = self._order.indices(self.number)[stream]
                raise ValueError(_shorter(f"stream {index}", self._counts[stream]))
            self._lengths[stream] = block.stop

    def _compare_sources(self, first_digest: bytes) -> None:
        """Refuses a dataset that differs between ranks, as only one rank reads each stream."""

        def peek() -> object:
            return self._team.workers[0].submit(Peek()).result()

        # One that is random throughout loses nothing by that.
        differs = self._team.share.rank > 0 and first_digest != (own := peek()) and own == peek()
        if any(verdicts := self._team.peers.gather(differs)):
            raise ValueError(
                f"the dataset begins with other samples on rank {verdicts.index(True)} than on "
                "rank 0: give every rank the whole dataset, with the same seed for any shuffle, "
                "as ElasticStream deals the samples out itself"
            )

    def _worker_of(self, stream: int) -> Worker:
        return self._team.workers[stream // self._team.share.ranks % len(self._team.workers)]

    def _ask(self, wanted: list[int]) -> None:
        """Asks for each of this rank's streams to be read so far, unless it has been asked."""
        tasks: defaultdict[Worker, tuple[dict[int, int], dict[int, Mark]]]
        tasks = defaultdict(lambda: ({}, {}))
        for stream, own in self._own.items():
            if wanted[stream] > own.asked:
                while own.asked < wanted[stream]:
                    own.asked += block_size(own.asked)
                ends, marks = tasks[self._worker_of(stream)]
                ends[stream] = own.asked
                if own.unopened is not None:
                    marks[stream], own.unopened = own.unopened, None
        for worker, (ends, marks) in tasks.items():
            self._submit(worker, Read(self.number, ends, marks))

    def _submit(self, worker: Worker, task: Read) -> None:
        self._reads[worker].append((task, worker.submit(task)))

    def _await(self, wanted: list[int]) -> bool:
        """Takes in readings until this rank's streams are so far. False if one is skipping."""
        skipping = set()
        for stream, own in self._own.items():
            while (
                own.arrived < wanted[stream] and (worker := self._worker_of(stream)) not in skipping
            ):
                task, pending = self._reads[worker].popleft()
                reading: Reading = pending.result()
                self._remarks |= reading.remarks
                for block, samples in reading.blocks:
                    self._own[block.stream].add(block, samples)
                if reading.is_skipping:
                    skipping.add(worker)
                    self._submit(worker, task)
        return not skipping


def _shorter(what: str, consumed: int) -> str:
    return (
        f"{what} is shorter than before the restart, when it had given {consumed} samples: put "
        "the data back, or begin it anew with --fresh and the entry's name"
    )
