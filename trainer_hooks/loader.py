"""A data loader whose steps hold the same samples at every world size."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, IterableDataset

from trainer_hooks.data.prefetch import BatchAddress, Prefetcher
from trainer_hooks.data.sampling import BatchSchedule, Position, Share

# Raise this with any change to the state's meaning or to the order in `sampling`.
STATE_FORMAT = 1

# How many later micro-batches are searched for one that has tokens.
_STAND_IN_SEARCH = 64

_REPLACED_OPTIONS = {
    "batch_size": "pass global_batch= (samples a step, over all ranks) and micro_batch= instead",
    "sampler": "it shuffles and shards by itself; to select or repeat samples, pass a Subset",
    "batch_sampler": "it forms the batches itself; pass global_batch= and micro_batch= instead",
    "generator": "pass seed= instead",
}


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
        count: Callable[[Any], SupportsFloat] | None = None,
        group: dist.ProcessGroup | DeviceMesh | None = None,
        **options: Any,
    ) -> None:
        schedule = BatchSchedule(
            length=_checked_length(dataset),
            global_batch=_positive("global_batch", global_batch),
            micro_batch=None if micro_batch is None else _positive("micro_batch", micro_batch),
            seed=_integer("seed", seed),
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
        )
        if schedule.steps_per_epoch == 0:
            raise ValueError(
                f"drop_last=True would drop all {schedule.length} samples, as global_batch is "
                f"{global_batch}: lower global_batch or pass drop_last=False"
            )
        if count is not None and not callable(count):
            raise TypeError(
                f"count must be a function from a micro-batch to its tokens, not {count!r}"
            )
        self.dataset = dataset
        self._schedule = schedule
        self._count = count
        self._group = _process_group(group)
        self._prefetcher = Prefetcher(
            dataset, schedule, _checked_options(options), whole_steps=count is not None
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
        share = self._share()
        samples = self._schedule.step_size(self._position)
        # DDP and FSDP divide the summed gradient by the number of ranks; the weight undoes that.
        weights = [
            0.0 if padding else (stop - start) * share.ranks / samples
            for start, stop, padding in self._schedule.pieces(self._position, share)
        ]
        batches = MicroBatches(self._prefetcher, share, self._position, weights)
        return batches if self._count is None else self._weigh_by_tokens(batches)

    def advance(self) -> None:
        """Move on by one global batch, whether or not it was read."""
        self._move_to(self._schedule.after(self._position))

    def skip_to(self, epoch: int) -> int:
        """Move to the start of a later epoch. Returns the samples left out of the one under way."""
        cursor = self._position.cursor
        self._move_to(Position(epoch, 0))
        return cursor and self._schedule.length - cursor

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

    def _share(self) -> Share:
        if not dist.is_initialized():
            return Share(rank=0, ranks=1)
        return Share(dist.get_rank(self._group), dist.get_world_size(self._group))

    def _weigh_by_tokens(self, batches: MicroBatches) -> list[tuple[Any, float]]:
        """Loads all of the step's micro-batches, and weights each by its share of the tokens."""
        ranks = batches.share.ranks
        counted = [(batch, self._tokens(batch), weight > 0) for batch, weight in batches]
        if self._step_tokens is None:
            own = sum(tokens for _, tokens, real in counted if real)
            self._step_tokens = own if ranks == 1 else _sum_over(self._group, own)
        # A mean over no tokens is NaN, and so is NaN times 0: run another batch in its place.
        stand_ins = [batch for batch, tokens, _ in counted if tokens]
        stand_ins = stand_ins or self._later_batch_with_tokens(batches.share)
        return [
            (
                batch if tokens or not stand_ins else stand_ins[0],
                tokens * ranks / self._step_tokens if tokens and real else 0.0,
            )
            for batch, tokens, real in counted
        ]

    def _later_batch_with_tokens(self, share: Share) -> list[Any]:
        """Returns the next batch that has tokens, in a list that is empty if none is near.

        It looks ahead and not back, so that a resumed run finds the same one.
        """
        for address in itertools.islice(self._later_addresses(share), _STAND_IN_SEARCH):
            batch = self._prefetcher.take(address)
            if self._tokens(batch):
                return [batch]
        return []

    def _later_addresses(self, share: Share) -> Iterator[BatchAddress]:
        position = self._position
        while True:
            position = self._schedule.after(position)
            for number in range(len(self._schedule.pieces(position, share))):
                yield BatchAddress(share, position, number)

    def _tokens(self, batch: Any) -> float:
        assert self._count is not None
        tokens = float(self._count(batch))
        if not 0 <= tokens < math.inf:
            raise ValueError(f"count returned {tokens}: it must return a number of tokens, or 0")
        return tokens


def _sum_over(group: dist.ProcessGroup | None, value: float) -> float:
    # The configuration reads like "cpu:gloo,cuda:nccl". Using the CPU spares a wait for the GPU.
    devices = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    device = "cpu" if "cpu" in devices else devices[0]
    total = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(total, group=group)
    return total.item()


def _process_group(group: object) -> dist.ProcessGroup | None:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a mesh of {group.ndim} dimensions: pass its data-parallel one, such as "
                'mesh["dp"], or leave group out if every rank takes different samples'
            )
        return group.get_group()
    if group is None or isinstance(group, dist.ProcessGroup):
        return group
    raise TypeError(
        f"group must be a process group or 1-D DeviceMesh that this rank is in, not {group!r}"
    )


def _checked_length(dataset: Any) -> int:
    kind = type(dataset)
    if isinstance(dataset, DataLoader):
        raise TypeError("ElasticLoader replaces DataLoader: pass it the dataset itself")
    indexable = hasattr(kind, "__getitem__") or hasattr(kind, "__getitems__")
    if isinstance(dataset, IterableDataset) or not (indexable and hasattr(kind, "__len__")):
        raise TypeError(
            f"ElasticLoader cannot resume or reshard an iterable dataset such as {kind.__name__}: "
            "pass a map-style dataset, with __len__ and __getitem__"
        )
    length = len(dataset)
    if length == 0:
        raise ValueError(f"the dataset ({kind.__name__}) is empty: pass one that has samples")
    return length


def _checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    for name, fix in _REPLACED_OPTIONS.items():
        if options.get(name) is not None:
            raise ValueError(f"ElasticLoader takes no {name}: {fix}")
    if not options.get("in_order", True):
        raise ValueError("in_order=False would move samples between steps: leave it out")
    return {name: value for name, value in options.items() if name not in _REPLACED_OPTIONS}


def _integer(name: str, value: int) -> int:
    try:
        return int(operator.index(value))
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def _positive(name: str, value: int) -> int:
    number = _integer(name, value)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, not {number}")
    return number
