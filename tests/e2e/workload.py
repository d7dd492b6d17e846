"""What the end-to-end tests train: float64, with sizes that divide evenly by nothing."""

import torch
from torch import nn

SAMPLES = 101
GLOBAL_BATCH = 13
MICRO_BATCH = 3
MAX_NORM = 0.5
STREAM_EDGES = [0, 50, 53, 53, 80, SAMPLES]
STREAMS = len(STREAM_EDGES) - 1


def dataset():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(SAMPLES, 6, generator=generator, dtype=torch.float64)
    y = torch.randn(SAMPLES, 3, generator=generator, dtype=torch.float64)
    return torch.utils.data.TensorDataset(torch.arange(SAMPLES), x, y)


class StatefulStream:
    def __init__(self, start, stop):
        self.next, self.stop = start, stop

    def __iter__(self):
        samples = dataset()
        while self.next < self.stop:
            self.next += 1
            yield samples[self.next - 1]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def stream(index, count):
    """An uneven part of the dataset. The last one has no state."""
    part = StatefulStream(*STREAM_EDGES[index : index + 2])
    return part if index < count - 1 else iter(part)


class Clocked(nn.Module):
    """Its buffer counts the steps and scales the output, so a step that is not put back shows."""

    BUCKET_MB = 100 / 2**20  # gives DDP several

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(6, 11), nn.Tanh(), nn.Linear(11, 7), nn.Tanh(), nn.Linear(7, 3)
        )
        self.register_buffer("clock", torch.zeros(1))

    def forward(self, x, begins_step=True):
        if begins_step:  # the number of passes in a step depends on the world size
            self.clock += 1
        return self.layers(x) * (1 + 0.1 * self.clock.cos())


def model(clocked=False):
    torch.manual_seed(0)
    if clocked:
        return Clocked().double()
    return nn.Sequential(nn.Linear(6, 11), nn.Tanh(), nn.Linear(11, 3)).double()


def tokens(ids):
    return ids % 3 + 1


def token_loss(output, y, ids):
    """A mean over tokens, of which each sample has one to three."""
    return ((output - y).square().mean(1) * tokens(ids)).sum() / tokens(ids).sum()


def optimizer_and_scheduler(parameters):
    optimizer = torch.optim.Adam(parameters, lr=3e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def replay(batches, clocked=False):
    """A plain single process, with nothing of ftd's, over the given sample ids of each step."""
    net, (_, x, y) = model(clocked), dataset().tensors
    optimizer, scheduler = optimizer_and_scheduler(net.parameters())
    for ids in batches:
        nn.functional.mse_loss(net(x[ids]), y[ids]).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return net.state_dict()
