import random

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from tests.trainer_hooks.data.samples import Augmented, take_steps
from trainer_hooks.loader import ElasticLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def two_epochs(dataset, micro_batch, **options):
    loader = ElasticLoader(dataset, 12, micro_batch, **options)
    steps = take_steps(loader, 4)
    loader.close()
    return [sample for step in steps for sample in step]


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("dataset", [Augmented(), Subset(Augmented(), range(23))])
def test_augmentation_ignores_workers_and_batching(dataset, num_workers):
    assert two_epochs(dataset, 5, num_workers=num_workers) == two_epochs(Augmented(), 12)


def test_every_seed_epoch_sample_and_generator_draws_its_own_numbers():
    samples = two_epochs(Augmented(), 5, seed=0) + two_epochs(Augmented(), 5, seed=-1)
    assert len({draw for _, *draws in samples for draw in draws}) == 2 * 2 * 23 * 3


@pytest.mark.parametrize("num_workers", [0, 1])
def test_reading_leaves_the_global_generators_alone(num_workers):
    def draws_around(interruption):
        torch.manual_seed(1)
        random.seed(1)
        np.random.seed(1)
        Augmented()[0]  # Normal draws come in pairs, so this leaves one cached.
        interruption()
        return [Augmented()[0].tolist() for _ in range(2)], torch.initial_seed()

    undisturbed = draws_around(lambda: None)
    assert draws_around(lambda: two_epochs(Augmented(), 5, num_workers=num_workers)) == undisturbed


def test_random_collation_is_repeatable():
    def mask(samples):
        return torch.rand(len(samples), dtype=torch.float64)

    masks = two_epochs(range(23), 5, collate_fn=mask)
    assert two_epochs(range(23), 5, collate_fn=mask, num_workers=1) == masks
    assert len(set(masks)) == 46


def test_a_bulk_read_without_randomness_stays_one_call():
    calls = []

    class Table(list):
        def __getitems__(self, indices):
            calls.append(indices)
            return indices

    take_steps(ElasticLoader(Table(range(6)), 6, 3, shuffle=False), 1)
    assert calls == [[0, 1, 2], [3, 4, 5]]


def test_a_random_bulk_read_that_collates_by_itself_is_kept_whole():
    class Table(list):
        def __getitems__(self, indices):
            return [torch.tensor(indices), torch.rand(len(indices))]

    def read():
        return two_epochs(Table(range(23)), 2, collate_fn=lambda pair: pair[0] + pair[1] / 2)

    assert sorted(int(sample) for sample in read()[:23]) == list(range(23))
    assert read() == read()
