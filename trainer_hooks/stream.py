"""A data loader for streams, whose steps hold the same samples at every world size."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from trainer_hooks.data import weights
from trainer_hooks.data.arguments import (
    check_fixed_shape,
    check_token_counter,
    checked_options,
    integer,
    positive,
    process_group,
)
from trainer_hooks.data.peers import Peers
from trainer_hooks.data.streams.order import Mark, Order, Place
from trainer_hooks.data.streams.pipeline import Pipeline, Step
from trainer_hooks.data.streams.pool import check_options
from trainer_hooks.data.streams.sources import Source
from trainer_hooks.data.streams.team import Settings, Team, Voice
from trainer_hooks.data.weights import Count, Counted
from trainer_hooks.data_source import Supervision

# Raise this with any change to the state's meaning, or to the order, blocks, seeds or digests.
STATE_FORMAT = 1

# `shuffle=True` mixes about so many samples over all streams, and at least so many of each.
_SHUFFLED_TOGETHER, _SMALLEST_WINDOW = 1024, 16
_MARK_KEYS = ("block_starts", "block_digests", "state_positions", "states")


class ElasticStream:
    """Deals each step's `global_batch` samples, from a fixed set of streams, out to the ranks.

    Args:
        source: A function `(index, count)` that returns stream `index` of `count` as an iterable
            of samples; a `datasets.IterableDataset`, which is split by its shards; or any other
            iterable, which is one stream. The same on every rank.
        streams: How many there are. By default 64, and never more than a dataset has shards.
        global_batch: Samples a step, over all ranks. An epoch's last step takes what is left.
        micro_batch: The most samples in one forward pass. With None, a rank's whole share.
        seed: Keys the shuffle and the randomness inside the streams. The same on every rank.
        shuffle: Whether to shuffle each stream within windows, or the samples in a window.
        drop_last: Whether to skip an epoch's last step if it is short.
        fixed_shape: Whether each micro-batch has exactly `micro_batch` samples at every world size.
            Only the last one of an epoch may be short.
        count: Returns the number of tokens that a collated micro-batch's loss is a mean over.
            Weights then follow tokens rather than samples.
        group: The data-parallel process group or 1-D mesh. By default, all ranks.
        options: DataLoader's own, such as `num_workers`, `collate_fn` and `pin_memory`.
    """

    def __init__(
        self,
        source: Any,
        streams: int | None = None,
        global_batch: int = 512,
        micro_batch: int | None = 8,
        seed: int = 0,
        *,
        shuffle: bool | int = False,
        drop_last: bool = False,
        fixed_shape: bool = False,
        count: Count | None = None,
        group: dist.ProcessGroup | DeviceMesh | None = None,
        **options: Any,
    ) -> None:
        split = Source(source, None if streams is None else positive("streams", streams))
        self._order = Order(split.streams, integer("seed", seed), _window(shuffle, split))
        self._settings = Settings(
            source=split,
            order=self._order,
            global_batch=positive("global_batch", global_batch),
            micro_batch=None if micro_batch is None else positive("micro_batch", micro_batch),
            drop_last=bool(drop_last),
            fixed_shape=bool(fixed_shape),
            options=checked_options("ElasticStream", options),
        )
        check_options(self._settings.options)
        if fixed_shape:
            check_fixed_shape(self._settings.global_batch, self._settings.micro_batch)
        check_token_counter(count)
        self.source = source
        self._count = count
        self._peers = Peers(process_group(group))
        self._place = self._order.start_of(0)
        self._team: Team | None = None  # it outlives a pipeline
        self._pipeline: Pipeline | None = None
        self._pairs: list[tuple[Any, float]] | None = None  # of the current step
        self._has_failed = False
        self._voice = Voice(self._peers)

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._place.epoch

    @property
    def global_batch(self) -> int:
        return self._settings.global_batch

    @property
    def streams(self) -> int:
        return self._order.streams

    def micro_batches(self) -> list[tuple[Any, float]]:
        """This rank's `(batch, weight)` pairs for the current step. The position stays.

        A step's first call is a collective over the group.
        """
        if self._has_failed:
            self.close()
        elif self._pipeline and self._pipeline.share != self._peers.share:
            self.regroup()
        if self._pairs is None:
            try:
                # A rank that reads more than its share of the streams is not a straggler.
                is_uneven = self._pipeline is not None and self._pipeline.is_uneven
                with self._voice.supervision.excused() if is_uneven else nullcontext():
                    pairs = self._current_step().pairs()
                self._pairs = pairs if self._count is None else self._weigh_by_tokens(pairs)
            except BaseException:
                # A worker may be dead, or a stream half read: a retry starts afresh. Stopping
                # the workers now would hold up the report of a peer's death.
                self._has_failed = True
                raise
        return list(self._pairs)

    def advance(self) -> None:
        """Move on by one global batch. Only if the step was not read is this a collective."""
        if self._pairs is None:
            self.micro_batches()
        assert self._pipeline is not None
        self._place, self._pairs = self._pipeline.finish_step(), None

    def skip_to(self, epoch: int) -> int:
        """Move to the start of a later epoch. Returns 1 if that cuts an epoch short, or else 0."""
        was_under_way = self._place.cursor > 0
        self.close()
        self._place = self._order.start_of(epoch)
        return int(was_under_way)

    def regroup(self) -> None:
        """Deal the current step anew, after a change of ranks. The workers stay, if they can."""
        self._pipeline, self._pairs, self._has_failed = None, None, False

    def close(self) -> None:
        """Stop the workers and close the streams. Reading again resumes them."""
        self.regroup()
        team, self._team = self._team, None
        if team is not None:
            team.close()

    def report_to(self, supervision: Supervision) -> None:
        """`Run` calls this. Without it, notices are only printed."""
        self._voice.supervision = supervision

    def state_dict(self) -> dict[str, Any]:
        """The position in every stream and what gives it meaning; the same on every rank."""
        epoch, cursor, lengths, marks = self._place
        state = {"format": STATE_FORMAT, **self._order_settings(), "epoch": epoch, "cursor": cursor}
        columns = zip(_MARK_KEYS, map(list, zip(*marks, strict=True)), strict=True)
        return {**state, "lengths": list(map(lengths.get, range(len(marks)))), **dict(columns)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the first unconsumed sample, at any world size and batch size."""
        if "dataset_length" in state:
            raise ValueError("the state was saved by an ElasticLoader, and not an ElasticStream")
        if state.get("format") != STATE_FORMAT:
            raise ValueError(
                f"the saved stream state has format {state.get('format')!r}, and this ElasticStream"
                f" reads format {STATE_FORMAT}: resume with the version of ftd that saved it"
            )
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise ValueError(f"the saved stream state is damaged: it lacks {', '.join(missing)}")
        for name, current in self._order_settings().items():
            if state[name] != current:
                raise ValueError(
                    f"the stream was saved with {name}={state[name]} but now has {name}={current}, "
                    "so resuming would repeat some samples and skip others: change it back, or "
                    "begin the data anew with --fresh and the entry's name"
                )
        columns = [state[key] for key in _MARK_KEYS]
        is_whole = all(len(column) == self.streams for column in (state["lengths"], *columns))
        if not is_whole or min(state["epoch"], state["cursor"]) < 0:
            raise ValueError("the saved stream state is damaged: its position is out of range")
        lengths = {s: length for s, length in enumerate(state["lengths"]) if length is not None}
        self.regroup()
        self._place = Place(state["epoch"], state["cursor"], lengths, list(map(Mark, *columns)))

    def _order_settings(self) -> dict[str, int]:
        return {"streams": self.streams, "seed": self._order.seed, "shuffle": self._order.window}

    def _current_step(self) -> Step:
        if self._pipeline is None:
            if self._team is None or not self._team.start_over():
                self.close()
                self._team = Team(self._settings, self._peers, self._voice)
            self._pipeline = Pipeline(self._team, self._place)
        if (step := self._pipeline.step()) is not None:
            return step
        if self._settings.drop_last:
            raise ValueError(
                f"epoch {self.epoch} has fewer than global_batch={self.global_batch} samples, so "
                "drop_last=True would drop them all: lower global_batch or pass drop_last=False"
            )
        raise ValueError(
            f"all streams are empty in epoch {self.epoch}: the source must yield its samples each "
            "time that it is opened"
        )

    def _weigh_by_tokens(self, pairs: list[tuple[Any, float]]) -> list[tuple[Any, float]]:
        assert self._count is not None
        batches = weights.counted(self._count, pairs)
        stand_ins = weights.with_tokens(batches)
        tokens, lacking = self._peers.sum([weights.real_tokens(batches), not stand_ins])
        if lacking:
            found = self._find_stand_in(batches)
            stand_ins = stand_ins or found
        return weights.token_weighted(batches, tokens, self._peers.share.ranks, stand_ins)

    def _find_stand_in(self, batches: list[Counted]) -> list[Any]:
        """Returns a batch with tokens from any rank, in a list that is empty if none is near."""
        assert self._pipeline is not None and self._count is not None
        for ahead in range(1, weights.STAND_IN_SEARCH + 1):
            own = weights.with_tokens(batches)[:1]
            if any(holders := self._peers.gather(bool(own))):
                giver = holders.index(True)
                is_giver = giver == self._peers.share.rank
                found: list[Any] = self._peers.gather(own if is_giver else None)[giver]
                return found
            if (step := self._pipeline.step(ahead)) is None:
                break
            batches = weights.counted(self._count, step.pairs())
        return []


def _window(shuffle: bool | int, source: Source) -> int:
    if shuffle and shuffle is not True:
        return positive("shuffle", shuffle)
    together = source.buffer_size or _SHUFFLED_TOGETHER * bool(shuffle)
    return together and max(_SMALLEST_WINDOW, math.ceil(together / source.streams))
