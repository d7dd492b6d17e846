"""Datasets for the loader's tests. Spawned workers import them from here."""

import os
import random

import numpy as np
import torch
from torch.utils.data import get_worker_info


class Augmented:
    """Samples are an index followed by a draw from each global generator."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        draws = [torch.rand(()).item(), random.gauss(0, 1), np.random.normal()]
        return torch.tensor([index, *draws], dtype=torch.float64)


class WorkerPids:
    """Samples name the process that read them, once `open_in_worker` has run there."""

    opened = False

    def __len__(self):
        return 6

    def __getitem__(self, index):
        assert self.opened
        return os.getpid()


def open_in_worker(worker_id):
    get_worker_info().dataset.opened = True


def take_steps(loader, steps):
    """Each step's weighted samples, as lists."""
    taken = []
    for _ in range(steps):
        batches = loader.micro_batches()
        taken.append([sample for batch, weight in batches if weight for sample in batch.tolist()])
        loader.advance()
    return taken
