"""Starts a loader's or a stream's worker processes, so that they survive a scheduler's stop signal.

`ftd.protocol.signals` says why, and does the same for any DataLoader that forks under `ftd run`.
This also covers workers that are spawned, and a script that runs unsupervised.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ftd.protocol.signals import absorb_signals, survived_signals, trainer_stop_signals

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def start_workers(loader: DataLoader[Any]) -> Iterator[Any]:
    """Start the loader's workers, immune to the signals that this process handles or ignores."""
    harmless = survived_signals({*_STOP_SIGNALS, *trainer_stop_signals()})
    loader.worker_init_fn = _WorkerSetup(loader.worker_init_fn, harmless, os.getpid())
    start_method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if start_method == "forkserver":
        # The server would hand a blocked mask on to children that are not ours.
        return iter(loader)
    if start_method == "spawn":
        # Starting the tracker unblocks signals, so get that over with.
        resource_tracker.ensure_running()
    # An inherited mask covers a worker from birth, and threads that its imports start.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, harmless)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@dataclass(frozen=True)
class _WorkerSetup:
    """The `worker_init_fn`: absorbs signals, and then calls the user's own."""

    user_setup: Callable[[int], None] | None
    absorbed: frozenset[signal.Signals]
    trainer_pid: int

    def __call__(self, worker_id: int) -> None:
        absorb_signals(self.absorbed, self.trainer_pid)
        info = get_worker_info()
        assert info is not None and hasattr(info.dataset, "dataset")
        # User code reaches its dataset through this frozen record, to open files per worker.
        object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.user_setup is not None:
            self.user_setup(worker_id)
