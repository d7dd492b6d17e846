"""A data loader whose steps hold the same samples at every world size."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, IterableDataset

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
from trainer_hooks.data.prefetch import BatchAddress, Prefetcher
from trainer_hooks.data.sampling import BatchSchedule, Position, Share
from trainer_hooks.data.weights import Count

# Raise this with any change to the state's meaning or to the order in `sampling`.
STATE_FORMAT = 1


@dataclass(frozen=True)
class MicroBatches:
    """One rank's `(batch, weight)` pairs for one step, loaded as they are iterated."""

    prefetcher: Prefetcher
    share: Share
    position: Position
    weights: list[float]

    def __len__(self) -> int:
        return len(self.weights)

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        for number, weight in enumerate(self.weights):
            yield self.prefetcher.take(BatchAddress(self.share, self.position, number)), weight


class ElasticLoader:
    """Deals each step's `global_batch` samples out to however many ranks there are.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, the same on every rank.
        global_batch: Samples a step, over all ranks. An epoch's last step takes what is left.
        micro_batch: The most samples in one forward pass. By default, a rank's whole share.
        seed: Keys the order and the randomness inside `dataset[i]`. The same on every rank.
        shuffle: Whether each epoch has its own random order.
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
        dataset: Any,
        global_batch: int,
        micro_batch: int | None = None,
        seed: int = 0,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        fixed_shape: bool = False,
        count: Count | None = None,
        group: dist.ProcessGroup | DeviceMesh | None = None,
        **options: Any,
    ) -> None:
        schedule = BatchSchedule(
            length=_checked_length(dataset),
            global_batch=positive("global_batch", global_batch),
            micro_batch=None if micro_batch is None else positive("micro_batch", micro_batch),
            seed=integer("seed", seed),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
            fixed_shape=bool(fixed_shape),
        )
        if schedule.steps_per_epoch == 0:
            raise ValueError(
                f"drop_last=True would drop all {schedule.length} samples, as global_batch is "
                f"{global_batch}: lower global_batch or pass drop_last=False"
            )
        if fixed_shape:
            check_fixed_shape(schedule.global_batch, schedule.micro_batch)
        check_token_counter(count)
        self.dataset = dataset
        self._schedule = schedule
        self._count = count
        self._peers = Peers(process_group(group))
        self._prefetcher = Prefetcher(
            dataset,
            schedule,
            checked_options("ElasticLoader", options),
            whole_steps=count is not None,
        )
        self._position = Position(epoch=0, cursor=0)
        self._step_tokens: float | None = None

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return self._position.epoch

    @property
    def global_batch(self) -> int:
        return self._schedule.global_batch

    @property
    def steps_per_epoch(self) -> int:
        return self._schedule.steps_per_epoch

    def micro_batches(self) -> MicroBatches | list[tuple[Any, float]]:
        """This rank's `(batch, weight)` pairs for the current step. The position stays.

        With `count`, a step's first call is a collective over the group.
        """
        share, position = self._peers.share, self._position
        pieces, samples = self._schedule.pieces(position, share), self._schedule.step_size(position)
        by_samples = weights.sample_weights(pieces, samples, share.ranks)
        batches = MicroBatches(self._prefetcher, share, position, by_samples)
        return batches if self._count is None else self._weigh_by_tokens(batches)

    def advance(self) -> None:
        """Move on by one global batch, whether or not it was read."""
        self._move_to(self._schedule.after(self._position))

    def skip_to(self, epoch: int) -> int:
        """Move to the start of a later epoch. Returns the samples left out of the one under way."""
        cursor = self._position.cursor
        self._move_to(Position(epoch, 0))
        return cursor and self._schedule.length - cursor

    def regroup(self) -> None:
        """Deal the current step anew, after a change of ranks. The workers stay."""
        self._step_tokens = None

    def close(self) -> None:
        """Stop the worker processes. Reading again starts new ones."""
        self._prefetcher.close()

    def state_dict(self) -> dict[str, int]:
        """The position and what gives it meaning; the same on every rank."""
        return {"format": STATE_FORMAT, **self._order_settings(), **self._position._asdict()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Continue from the first unconsumed sample, at any world size and batch size."""
        if state.get("format") != STATE_FORMAT:
            raise ValueError(
                f"the saved loader state has format {state.get('format')!r}, and this ElasticLoader"
                f" reads format {STATE_FORMAT}: resume with the version of ftd that saved it"
            )
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise ValueError(f"the saved loader state is damaged: it lacks {', '.join(missing)}")
        for name, current in self._order_settings().items():
            if state[name] != current:
                raise ValueError(
                    f"the loader was saved with {name}={state[name]} but now has {name}={current}, "
                    "so resuming would repeat some samples and skip others: "
                    "change it back, or start the data order from its beginning"
                )
        position = Position(int(state["epoch"]), int(state["cursor"]))
        if position.epoch < 0 or not 0 <= position.cursor < self._schedule.length:
            raise ValueError(f"the saved loader state is damaged: {position} is out of range")
        self._move_to(self._schedule.settle(position))

    def _order_settings(self) -> dict[str, int]:
        order = self._schedule
        return {"dataset_length": order.length, "seed": order.seed, "shuffle": order.shuffle}

    def _move_to(self, position: Position) -> None:
        self._position, self._step_tokens = position, None

    def _weigh_by_tokens(self, batches: MicroBatches) -> list[tuple[Any, float]]:
        """Loads all of the step's micro-batches, and weights each by its share of the tokens."""
        assert self._count is not None
        counted = weights.counted(self._count, batches)
        if self._step_tokens is None:
            [self._step_tokens] = self._peers.sum([weights.real_tokens(counted)])
        stand_ins = weights.with_tokens(counted) or self._later_batch_with_tokens(batches.share)
        return weights.token_weighted(counted, self._step_tokens, batches.share.ranks, stand_ins)

    def _later_batch_with_tokens(self, share: Share) -> list[Any]:
        """Returns the next batch that has tokens, in a list that is empty if none is near.

        It looks ahead and not back, so that a resumed run finds the same one.
        """
        assert self._count is not None
        for address in itertools.islice(self._later_addresses(share), weights.STAND_IN_SEARCH):
            batch = self._prefetcher.take(address)
            if weights.count_tokens(self._count, batch):
                return [batch]
        return []

    def _later_addresses(self, share: Share) -> Iterator[BatchAddress]:
        position = self._position
        while True:
            position = self._schedule.after(position)
            for number in range(len(self._schedule.pieces(position, share))):
                yield BatchAddress(share, position, number)


def _checked_length(dataset: Any) -> int:
    kind = type(dataset)
    if isinstance(dataset, DataLoader):
        raise TypeError("ElasticLoader replaces DataLoader: pass it the dataset itself")
    indexable = hasattr(kind, "__getitem__") or hasattr(kind, "__getitems__")
    if isinstance(dataset, IterableDataset) or not (indexable and hasattr(kind, "__len__")):
        raise TypeError(
            f"ElasticLoader cannot resume or reshard an iterable dataset such as {kind.__name__}: "
            "pass a map-style dataset, with __len__ and __getitem__, or use ElasticStream"
        )
    length = len(dataset)
    if length == 0:
        raise ValueError(f"the dataset ({kind.__name__}) is empty: pass one that has samples")
    return length
