"""Logged values that steer training, kept equal on all ranks and through restarts."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch.utilities.data import extract_batch_size

from ftd.protocol.records import CauseKind
from trainer_hooks.lightning.internals import Results, intercept_logging
from trainer_hooks.state.interface import listed

_SUFFIXES = re.compile(r"(_step|_epoch)?(/dataloader_idx_\d+)?$")


class MonitoredMetrics:
    """Handles `self.log` for the names that a scheduler or a callback monitors.

    Each is reduced over the ranks, with or without `sync_dist`: a rank's own value would change
    with the job's size, and would give the ranks different learning rates.
    """

    def __init__(self, trainer: Any) -> None:
        self.weight = 1.0  # of the micro-batch that is being trained on
        self._trainer = trainer
        self._results = intercept_logging(trainer, self._log)
        monitors = [getattr(o, "monitor", None) for o in (*trainer.callbacks, *_configs(trainer))]
        names = {name for name in monitors if isinstance(name, str)}
        self.names = names | {_SUFFIXES.sub("", name, count=1) for name in names}
        self._synced: set[str] = set()  # though the script did not ask for it
        self._step_sums: dict[str, torch.Tensor] = {}
        self._epoch_keys: set[str] = set()
        self._carried: dict[str, tuple[Any, Any]] = {}  # from before the restore, until next logged
        self._latest: dict[str, tuple[float, torch.dtype]] = {}
        self._is_partial = False  # this epoch began before the restore

    def _log(self, results: Results, fx: str, name: str, value: Any, **options: Any) -> None:
        is_in_batch = results.training and results.batch is not None
        if is_in_batch and not self.weight:
            options["batch_size"] = 0
        if name not in self.names or options["rank_zero_only"] or not torch.is_tensor(value):
            return results.log_as_given(fx, name, value, **options)
        if not options["sync_dist"] and self._trainer.world_size > 1:
            self._synced.add(name)
        if not is_in_batch:
            return results.log_as_given(fx, name, value, **options | {"sync_dist": True})
        return self._log_in_batch(fx, name, value.detach(), options)

    def _log_in_batch(self, fx: str, name: str, value: torch.Tensor, options: Any) -> None:
        """Reduces over the ranks at once, so that all hold the same sums, which can be saved."""
        results, reduce, key = self._results, self._trainer.strategy.reduce, f"{fx}.{name}"
        options |= {"sync_dist": True, "sync_dist_fn": _already_reduced}
        reduction = getattr(options["reduce_fx"], "__name__", options["reduce_fx"])
        if carried := self._carried.pop(key, None):
            earlier, count = carried
            earlier = earlier if count is None else earlier / count
            results.log_as_given(fx, name, earlier, **options | {"batch_size": count})
        if options["on_epoch"]:
            self._epoch_keys.add(key)
        if reduction not in ("mean", "avg"):
            value = value * bool(self.weight) if reduction == "sum" else value.clone()
            return results.log_as_given(fx, name, reduce(value, reduce_op=reduction), **options)
        size = options["batch_size"]
        if size is None:
            batch: Any = results.batch
            size = extract_batch_size(batch) if options["on_epoch"] else self.weight
        value = value.to(torch.promote_types(value.dtype, torch.float32))
        own = torch.stack([value * size, torch.ones_like(value) * size])
        sums = reduce(own, reduce_op="sum")
        results.log_as_given(fx, name, sums[0] / sums[1], **options | {"batch_size": sums[1]})
        self._step_sums[key] = step = self._step_sums.get(key, 0) + sums
        return results.set_step_value(fx, name, step[0] / step[1])

    def step_begins(self) -> None:
        self._step_sums.clear()

    def epoch_resumes(self) -> None:
        self._is_partial = True

    def epoch_ends(self) -> Iterator[tuple[CauseKind, str]]:
        """Yields what there is to say of this epoch's values. Call it before they are reset."""
        if self._synced:
            names = listed(sorted(self._synced))
            yield "deferred", f"monitored values are reduced as with sync_dist=True: {names}"
        items = self._results.valid_items() if self._is_partial else ()
        partial = [m.meta.name for k, m in items if m.meta.on_epoch and k not in self._epoch_keys]
        if partial:
            yield (
                "deferred" if self.names.isdisjoint(partial) else "inexact",
                f"in an epoch with a restart, the epoch's value of {listed(partial)} covers only "
                "the steps since; only monitored tensors are carried over",
            )
        self._is_partial = False
        self._carried.clear()

    def keep_latest(self) -> None:
        """Notes rank 0's `callback_metrics`, which hooks may read long after a validation."""
        metrics = self._trainer.callback_metrics.items()
        own = {k: (v.item(), v.dtype) for k, v in metrics if torch.is_tensor(v) and v.numel() == 1}
        self._latest = self._trainer.strategy.broadcast(own)

    def state_dict(self) -> dict[str, Any]:
        running = dict(self._carried)
        for key in sorted(self._epoch_keys):
            if not (metric := self._results[key]).has_reset:
                running[key] = metric.value, getattr(metric, "cumulated_batch_size", None)
        return {"latest": self._latest, "running": running}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._latest, self._carried = dict(state["latest"]), dict(state["running"])
        device = self._trainer.strategy.root_device
        for name, (value, dtype) in self._latest.items():
            self._trainer.callback_metrics[name] = torch.tensor(value, dtype=dtype, device=device)


def _configs(trainer: Any) -> list[Any]:
    return [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]


def _already_reduced(value: torch.Tensor, **_: Any) -> torch.Tensor:
    return value
