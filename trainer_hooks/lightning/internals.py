"""Every private name of Lightning that is used. Nothing public replaces its loops or counters."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.data_connector import _request_dataloader
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.utilities import CombinedLoader

Log = Callable[..., None]


class FitLoop(_FitLoop):
    """Lightning's outer loop, which leaves the data and the epochs to the trainer."""

    trainer: Any

    def __init__(self, stock: _FitLoop) -> None:
        super().__init__(stock.trainer, stock.min_epochs, stock.max_epochs)
        self.epoch_loop = stock.epoch_loop

    def setup_data(self) -> None:
        if self._combined_loader is None and self.trainer.limit_train_batches != 0:
            self.trainer.fitting.open_data()

    def run(self) -> None:
        self.trainer.fitting.run()

    def request_loader(self) -> Any:
        """Returns what the script gave to `fit`, or what its `train_dataloader()` returns."""
        loader = _request_dataloader(self._data_source)
        self.trainer.strategy.barrier("train_dataloader()")
        return loader

    def set_length(self, batches: int | None, shown: Any) -> None:
        """Has Lightning work out its limits and intervals, and show `shown` as the loader."""
        source, self._combined_loader = self._data_source, None
        self._combined_loader_states_to_load = []
        given = source.instance
        source.instance = itertools.repeat(None) if batches is None else range(batches)
        try:
            super().setup_data()
        finally:
            source.instance = given
        self._combined_loader = CombinedLoader(shown, "max_size_cycle")

    def forget_restart(self) -> None:
        """Turns off Lightning's own ways to resume, which assume that it runs the loops."""
        _Loop.restarting.fset(self, False)  # type: ignore[attr-defined]
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()

    @property
    def logged_step(self) -> int:
        """The step under which loggers file their values."""
        return self.epoch_loop._batches_that_stepped

    @logged_step.setter
    def logged_step(self, step: int) -> None:
        self.epoch_loop._batches_that_stepped = step

    def finish_batch(self) -> None:
        """Validates if that is due, and steps the schedulers that follow a metric."""
        assert self._data_fetcher is not None
        self.epoch_loop.on_advance_end(self._data_fetcher)

    def is_validation_epoch(self) -> bool:
        return self.epoch_loop._should_check_val_epoch()

    def share_sigterm(self) -> None:
        """Joins the broadcast that Lightning's handler of SIGTERM makes."""
        if self.trainer.world_size > 1:
            self.epoch_loop._broadcast_sigterm_tensor()

    def hook(self, name: str, *arguments: Any) -> Any:
        """Calls a hook of the callbacks and then of the module, and returns the module's result."""
        call._call_callback_hooks(self.trainer, name, *arguments)
        return call._call_lightning_module_hook(self.trainer, name, *arguments)

    def start_micro_batch(self, batch: Any) -> Any:
        """Returns the batch in the right precision on the device, and notes it for `self.log`."""
        trainer = self.trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = self.strategy_hook("batch_to_device", batch, dataloader_idx=0)
        trainer._logger_connector.on_batch_start(batch)
        return batch

    def strategy_hook(self, name: str, *arguments: Any, **options: Any) -> Any:
        return call._call_strategy_hook(self.trainer, name, *arguments, **options)

    def log_batch(self) -> None:
        self.trainer._logger_connector.on_batch_end()
        self.trainer._logger_connector.update_train_step_metrics()

    def step_arguments(self, batch: Any, index: int) -> OrderedDict[str, Any]:
        return self.epoch_loop._build_kwargs(OrderedDict(), batch, index)

    def forward(self, batch: Any, index: int) -> ClosureResult:
        """Runs `training_step`. The loss comes divided by `accumulate_grad_batches`."""
        arguments = self.step_arguments(batch, index)
        return self.epoch_loop.automatic_optimization._training_step(arguments)

    def zero_grad(self, index: int) -> None:
        optimization, optimizer = self.epoch_loop.automatic_optimization, self.trainer.optimizers[0]
        optimization._on_before_zero_grad(optimizer)
        optimization._optimizer_zero_grad(index, optimizer)

    def optimizer_step(self, index: int, closure: Callable[[], torch.Tensor | None]) -> None:
        self.epoch_loop.automatic_optimization._optimizer_step(index, closure)


class Results(_ResultCollection):
    """The values that `self.log` collects. Each call goes through `intercept`."""

    def __init__(self, training: bool, intercept: Callable[..., None]) -> None:
        super().__init__(training)
        self._intercept = intercept

    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        self._intercept(self, fx, name, value, **options)

    def log_as_given(self, fx: str, name: str, value: Any, **options: Any) -> None:
        super().log(fx, name, value, **options)

    def set_step_value(self, fx: str, name: str, value: torch.Tensor) -> None:
        self[f"{fx}.{name}"]._forward_cache = value


def intercept_logging(trainer: Trainer, intercept: Callable[..., None]) -> Results:
    """Sends `self.log` through `intercept` while fitting. Returns the results of training."""
    loop = trainer.fit_loop.epoch_loop
    loop.val_loop._results = Results(False, intercept)
    loop._results = results = Results(True, intercept)
    return results


def leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's handler of SIGTERM broadcasts, which would block a rank that gets it alone."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def starts_own_processes(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def has_version(logger: CSVLogger | TensorBoardLogger) -> bool:
    """Whether it was given a version or has chosen one. Reading `version` would choose one."""
    return logger._version is not None


def set_version(logger: CSVLogger | TensorBoardLogger, version: int) -> None:
    logger._version = version


def mark_saved(callback: ModelCheckpoint, step: int) -> None:
    """Keeps it from saving again at `step`, which its `state_dict` does not tell it."""
    callback._last_global_step_saved = step
