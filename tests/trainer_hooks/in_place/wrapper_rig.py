"""Processes that train through changes of ranks, each beside a float64 replay of the whole job."""

import faulthandler
import multiprocessing
import os
import socket
import time
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ftd.protocol.trainer import Contact
from tests.trainer_hooks.state.support import restore, save
from trainer_hooks.in_place import world as worlds
from trainer_hooks.in_place.wrappers.wrappers import Wrappers
from trainer_hooks.state import Place
from trainer_hooks.state.entries.inventory import Inventory
from trainer_hooks.state.tensors.shards import local_box

PATIENCE_S = 100
MOST_CHANGES = 16


class Net(nn.Module):
    """Its shards are uneven or empty over 2 and 3 ranks, and its layers run out of their order."""

    def __init__(self, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.first = nn.Linear(7, 1), nn.Linear(5, 7)
        self.block = Block()
        self.unused = nn.Linear(3, 3) if spare else None
        self.register_buffer("scale", torch.ones(()))
        self.double()

    def trained(self):
        """Few of the parameters, as DTensor takes milliseconds over each new operation."""
        return [self.first.weight, self.last.bias]

    def forward(self, x):
        return self.last(self.block(self.first(x))) * self.scale


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 6), nn.Linear(6, 7)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_part(tensor, like):
    """Returns what this rank should hold of `tensor`, were it sharded as `like` is."""
    if not isinstance(like, DTensor):
        return tensor
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    return tensor[tuple(slice(at, at + n) for at, n in zip(*local_box("", like), strict=True))]


def batch(step, replica, number):
    generator = torch.Generator().manual_seed(100 * step + 10 * replica + number)
    return torch.randn(3, 5, dtype=torch.float64, generator=generator)


class Process:
    """One of a scenario's processes. Those numbered from `size` on stand by."""

    def __init__(self, number, size, folder, barrier, listeners, set_up_as):
        self.number, self.members = number, list(range(size))
        self._barrier, self._listeners = barrier, iter(listeners)
        stands_by = number >= size
        rank, size = set_up_as if stands_by else (number, size)
        contact = Contact("", "", "", 1, rank, size, 0, 1, in_place=True, stands_by=stands_by)
        self.world = worlds.install(contact)
        store = dist.HashStore() if stands_by else dist.FileStore(f"{folder}/store", size)
        timeout = timedelta(seconds=PATIENCE_S)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)

    @property
    def is_member(self):
        return self.number in self.members

    def regroup(self, members):
        listener = next(self._listeners)
        self._barrier.wait(PATIENCE_S)
        self.world.abort("a change of ranks")
        self.members = members
        if self.is_member:
            rank = members.index(self.number)
            served = None if rank else os.dup(listener.fileno())
            self.world.connect(rank, len(members), listener.getsockname(), served)


class Job:
    """Trains `model`, which wraps `net`, and checks each step's gradients against `replay`."""

    def __init__(self, process, net, model, replay, *, sharing=1, clips=False, tolerance=1e-12):
        self.process, self.net, self.model, self.replay = process, net, model, replay
        self.sharing, self.clips, self.tolerance = sharing, clips, tolerance
        kind = partial(torch.optim.AdamW, eps=1e-3) if clips else torch.optim.SGD
        self.optimizer, self._replayed = (kind(m.trained(), lr=0.01) for m in (net, replay))
        self.state = {"model": net, "optimizer": self.optimizer}
        self.wrappers, self.step = Wrappers(Inventory(self.state)), 0
        self.survey = None
        if not process.is_member:
            self._survey()

    def _survey(self):
        self.survey = self.wrappers.survey()
        assert not self.survey.obstacle, self.survey.obstacle
        self.process.world.geometry(self.survey.sharded)

    def unsynced(self):
        ddps = [m for m in self.model.modules() if isinstance(m, DistributedDataParallel)]
        if isinstance(self.net, FSDPModule):
            self.net.set_requires_gradient_sync(False)
        return ddps[0].no_sync() if ddps and not ddps[0].static_graph else nullcontext()

    def loss(self, number):
        x = batch(self.step, dist.get_rank() // self.sharing, number)
        return self.model(x).square().mean()

    def backward(self):
        with self.unsynced():
            self.loss(0).backward()
        if isinstance(self.net, FSDPModule):
            self.net.set_requires_gradient_sync(True)
        self.loss(1).backward()

    def train(self, steps=1):
        for _ in range(steps):
            replicas = len(self.process.members) // self.sharing
            rows = torch.cat([batch(self.step, r, n) for r in range(replicas) for n in range(2)])
            (2 * self.replay(rows).square().mean()).backward()
            norm = self.clips and nn.utils.clip_grad_norm_(self.replay.trained(), 0.1)
            if self.process.is_member:
                self._step(norm)
            self._replayed.step()
            self.replay.zero_grad()
            self.step += 1

    def _step(self, norm):
        self.backward()
        assert self.process.world.commit(self.wrappers.token()), self.process.world.failure
        if self.clips:
            self._assert_close(whole(nn.utils.clip_grad_norm_(self.net.trained(), 0.1)), norm)
        ours, theirs = ([p.grad for p in each.parameters()] for each in (self.net, self.replay))
        self._assert_close(list(map(own_part, ours, ours)), list(map(own_part, theirs, ours)))
        if self.clips:
            self._assert_close(whole(self.net.first.weight), self.replay.first.weight)
        self.optimizer.step()
        self.net.zero_grad()
        self.wrappers.step_ends()
        if self.survey is None:
            self._survey()

    def _assert_close(self, ours, theirs):
        where = f"step {self.step}, members {self.process.members}"
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=self.tolerance, msg=lambda text: f"{where}: {text}"
        )

    def change(self, members, reloads=False):
        """Goes on with those processes, in that order. Any that is new restores a snapshot."""
        joiners = set(members) - set(self.process.members)
        self.process.regroup(members)
        if self.process.is_member:
            self.net.zero_grad()
            self.wrappers.follow(renew=bool(joiners) or reloads)
            if reloads or self.process.number in joiners:
                source = save({"model": self.replay, "optimizer": self._replayed})
                restore(self.state, source, Place(dist.get_rank(), len(members), 0, 1))

    def spoil(self, last):
        """Runs a step in which process `last` takes no part, having given up its communicators."""
        world = self.process.world
        if self.process.number == last:
            world.abort("it is lost")
        elif self.process.is_member:
            world.on_failure = worlds.OnFailure.LEAVE
            self.backward()
            assert not world.commit(self.wrappers.token())

    def gathered(self, value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values


def run(scenario, folder, size, standbys=0, set_up_as=None):
    """Forks the processes, and returns their tracebacks."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(size + standbys)
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(MOST_CHANGES)]

    def main(number):
        faulthandler.dump_traceback_later(PATIENCE_S)
        try:
            place = set_up_as or (size - 1, size)
            scenario(Process(number, size, folder, barrier, listeners, place))
            barrier.wait(PATIENCE_S)
        except BaseException:
            (folder / f"error-{number}").write_text(traceback.format_exc())
            barrier.abort()
        os._exit(0)

    processes = [context.Process(target=main, args=(n,)) for n in range(size + standbys)]
    for process in processes:
        process.start()
    deadline = time.monotonic() + PATIENCE_S + 1
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
    for listener in listeners:
        listener.close()
    errors = [path.read_text() for path in sorted(folder.glob("error-*"))]
    errors.sort(key=lambda text: "BrokenBarrierError" in text)
    return errors + [f"a process ended with {p.exitcode}" for p in processes if p.exitcode]
