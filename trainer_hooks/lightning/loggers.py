"""Keeps a job's logs in one place. Left alone, a logger takes a new version at each start."""

import csv
import os
import warnings
from collections.abc import Iterator
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger

from ftd.protocol.trainer import Contact
from trainer_hooks.lightning.internals import has_version, set_version
from trainer_hooks.lightning.notes import Notes


def continue_logs(loggers: list[Any], contact: Contact) -> Iterator[str]:
    """Gives each logger the version that the job first had. Yields what it cannot do."""
    for number, logger in enumerate(loggers):
        if isinstance(logger, CSVLogger | TensorBoardLogger):
            try:
                _continue(logger, f"{number} {logger.name}", contact)
            except OSError as error:
                yield f"{type(logger).__name__} may take a new version at each restart: {error}"
        elif contact.restores and not isinstance(logger, DummyLogger):
            yield (
                f"{type(logger).__name__} is made anew at each restart; to keep one run, give it "
                "a fixed id or version"
            )


def allow_saved_config(callbacks: list[Any], contact: Contact) -> None:
    """Lets `LightningCLI` write its config again after a restart, where it would refuse to."""
    for callback in callbacks if contact.restores or contact.generation > 1 else ():
        # By name, since its module is slow to import.
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            callback.overwrite = True


def _continue(logger: CSVLogger | TensorBoardLogger, key: str, contact: Contact) -> None:
    notes = Notes(os.fspath(logger.save_dir or "."), contact.job)
    known = notes.read().get(key)
    if known is not None and known >= 0 and not has_version(logger):
        set_version(logger, known)
    if contact.rank > 0:
        return
    if known is None:
        notes.add({key: logger.version if isinstance(logger.version, int) else -1})
    elif isinstance(logger, CSVLogger):
        _open_for_appending(logger)


def _open_for_appending(logger: CSVLogger) -> None:
    """Opens the logger with its file set aside, since it would delete that."""
    files, path = get_filesystem(logger.log_dir), os.path.join(logger.log_dir, "metrics.csv")
    aside = f"{path}.earlier"
    if files.exists(path):
        files.mv(path, aside)
    if files.exists(aside):  # also if the last start died here
        with warnings.catch_warnings(action="ignore"):  # that the folder is not empty
            writer = logger.experiment
        with files.open(aside, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
        files.mv(aside, path)
