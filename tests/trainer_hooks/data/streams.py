"""Sources for the tests of ElasticStream. A sample's number says its stream and its place."""

import itertools
import random

import numpy as np
import torch

LENGTHS = [37, 0, 5, 120, 64, 1, 90]


def numbers(lengths=LENGTHS):
    return [1000 * index + i for index, length in enumerate(lengths) for i in range(length)]


def uneven(index, count):
    return iter(range(1000 * index, 1000 * index + LENGTHS[index]))


def endless(index, count):
    return itertools.count(index, count)


def noisy(index, count):
    for number in uneven(index, count):
        yield number, random.random() + np.random.random() + torch.rand(()).item()


def large(index, count):
    for number in uneven(index, count):
        yield torch.full((100, 100), number).T, np.full(9000, number), b"%8d" % number * 5000


def collate_large(samples):
    """Returns the numbers of samples that have come whole."""
    for tensor, array, text in samples:
        assert tensor.shape == (100, 100) and (tensor == array[-1]).all()
        assert text == b"%8d" % array[0] * 5000
    return [int(array[0]) for _, array, _ in samples]


class Stateful:
    """Notes each number that it reads in `reads`."""

    def __init__(self, index, count, reads=None, padding=0):
        self.numbers, self.next = list(uneven(index, count)), 0
        self.reads, self.padding = [] if reads is None else reads, padding

    def __iter__(self):
        while self.next < len(self.numbers):
            self.next += 1
            self.reads.append(self.numbers[self.next - 1])
            yield self.numbers[self.next - 1]

    def state_dict(self):
        return {"next": self.next, "padding": bytes(self.padding)}

    def load_state_dict(self, state):
        self.next = state["next"]


class Packer:
    """Packs documents of uneven length into sequences of five tokens."""

    def __init__(self, index, count, forgets=False):
        self.index, self.forgets = index, forgets
        self.document, self.leftover = 0, torch.zeros(0, dtype=torch.int64)

    def __iter__(self):
        while len(self.leftover) >= 5 or self.document < 40:
            if len(self.leftover) < 5:
                first = 100_000 * self.index + 100 * self.document
                tokens = torch.arange(first, first + 3 + self.document * 7 % 11)
                self.document, self.leftover = self.document + 1, torch.cat([self.leftover, tokens])
            else:
                sequence, self.leftover = self.leftover[:5], self.leftover[5:]
                yield sequence

    def state_dict(self):
        return {"document": self.document, "leftover": self.leftover[: 0 if self.forgets else None]}

    def load_state_dict(self, state):
        self.document, self.leftover = state["document"], state["leftover"]


def listed(batch):
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def take_step(data):
    """Returns the samples that this rank trains on, and moves on."""
    samples = [s for batch, weight in data.micro_batches() if weight for s in listed(batch)]
    data.advance()
    return samples


def take_epochs(data, epochs=1):
    steps = []
    while data.epoch < epochs:
        steps.append(take_step(data))
    return steps


def take_with_restarts(make, epochs=1, every=1):
    """Like `take_epochs`, with a new stream that resumes the last after `every` steps."""
    data, steps = make(), []
    while data.epoch < epochs:
        steps.append(take_step(data))
        if len(steps) % every == 0:
            state = data.state_dict()
            data.close()
            data = make()
            data.load_state_dict(state)
    data.close()
    return steps


def flat(steps):
    return list(itertools.chain.from_iterable(steps))
