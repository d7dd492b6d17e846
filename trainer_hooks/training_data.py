"""The data of a framework's trainer, at a global batch that stays through changes of size."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import torch.distributed as dist

from trainer_hooks.data.streams.sources import is_iterable_dataset
from trainer_hooks.data_source import DataSource, Supervision, is_data_source, regroup
from trainer_hooks.links.contact import find_contact
from trainer_hooks.loader import ElasticLoader
from trainer_hooks.state.interface import Notify
from trainer_hooks.stream import ElasticStream

STATE_FORMAT = 1


class TrainingData:
    """A `DataSource` over whatever dataset the script has given to its framework.

    Args:
        dataset: A map-style dataset, an iterable one, or a ready-made `DataSource`.
        global_batch: Samples a step. By default, what `rank_batch` came to on the job's first
            ranks; a restore then replaces that by the checkpoint's.
        rank_batch: Samples that the framework would give each data-parallel rank in a step.
        options: For `ElasticLoader` or `ElasticStream`.
    """

    step_length = 0  # this rank's micro-batches in the step last read

    def __init__(
        self, dataset: Any, global_batch: int | None, rank_batch: int, **options: Any
    ) -> None:
        self._dataset, self._options = dataset, options
        self._is_implied = global_batch is None
        if is_data_source(dataset):
            self.source: DataSource = dataset
            self._is_implied = False
        else:
            self.source = self._open(global_batch or rank_batch * self._first_ranks())

    @property
    def global_batch(self) -> int | None:
        """None for a source of the script's that does not say."""
        return getattr(self.source, "global_batch", None)

    @property
    def steps_per_epoch(self) -> int | None:
        """None if the length is unknown."""
        return getattr(self.source, "steps_per_epoch", None)

    @property
    def epoch(self) -> int:
        return self.source.epoch

    def epoch_begins(self) -> None:
        """Lets workers see the dataset anew, as those of a `DataLoader` do unless they persist."""
        if self._options.get("num_workers") and not self._options.get("persistent_workers"):
            self.source.close()

    def announce(self, notify: Notify) -> None:
        """Says what the global batch is, unless the script has set it."""
        if self._is_implied:
            notify(
                "deferred",
                f"the global batch is {self.global_batch} samples, as the job first implied, and "
                "stays so at any size; global_batch= sets another",
            )

    def micro_batches(self) -> Iterable[tuple[Any, float]]:
        batches = self.source.micro_batches()
        batches = batches if isinstance(batches, Sized) else list(batches)
        self.step_length = len(batches)
        return batches

    def advance(self) -> None:
        self.source.advance()

    def skip_to(self, epoch: int) -> int:
        return self.source.skip_to(epoch)

    def regroup(self) -> None:
        regroup(self.source)

    def close(self) -> None:
        self.source.close()

    def report_to(self, supervision: Supervision) -> None:
        if report_to := getattr(self.source, "report_to", None):
            report_to(supervision)

    def state_dict(self) -> dict[str, Any]:
        position = self.source.state_dict()
        return {"format": STATE_FORMAT, "global_batch": self.global_batch, "position": position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("format") != STATE_FORMAT or "position" not in state:
            raise ValueError("it was not saved by this version of ElasticTrainer")
        if self._is_implied and state["global_batch"] not in (None, self.global_batch):
            self.source.close()
            self.source = self._open(state["global_batch"])
        self.source.load_state_dict(state["position"])

    def _first_ranks(self) -> int:
        """Returns the number of data-parallel ranks that the job began with."""
        if not dist.is_initialized():
            return 1
        group, contact = self._options.get("group"), find_contact()
        world = dist.get_world_size()
        first_world = (contact and contact.first_world_size) or world
        return max(1, first_world * (group.size() if group is not None else world) // world)

    def _open(self, global_batch: int) -> DataSource:
        if not is_iterable_dataset(self._dataset):
            return ElasticLoader(self._dataset, global_batch, **self._options)
        # No framework shuffles an iterable dataset.
        options: dict[str, Any] = {"micro_batch": None, **self._options, "shuffle": False}
        return ElasticStream(self._dataset, global_batch=global_batch, **options)
