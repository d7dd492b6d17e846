"""The NCCL communicator: on cards, and on a stand-in whose kernels end when they are told to."""

import os
import signal
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ftd.protocol.nccl import in_place_variables
from tests.trainer_hooks.in_place.group_rig import scenario, until
from trainer_hooks.in_place import internals
from trainer_hooks.in_place.world import Handle, Interrupted, OnFailure


class StandIn:
    """Plays the backend, its group, its Works and the stream. An abort ends all kernels."""

    def __init__(self):
        self.is_stuck, self.error, self.refusal, self.calls = False, "SUCCESS", None, []

    def _call(self, name):
        self.calls.append(name)
        if self.refusal:
            raise self.refusal
        return self

    def allreduce(self, tensors, options):
        return self._call("allreduce") if options.asyncOp else None

    def send(self, *_):
        self._call("send")

    def _start_coalescing(self, device):
        self._call("start")

    def _end_coalescing(self, device):
        return self._call("end")

    def wait(self):
        self._call("wait")

    def get_future(self):
        return self

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def abort(self):
        self.calls.append("abort")
        self.is_stuck = False

    def shutdown(self):
        self.calls.append("shutdown")

    def record_event(self):
        return SimpleNamespace(query=lambda: not self.is_stuck)


@scenario(1)
def nccl_results_count_only_once_the_device_has_them(rig):
    made, ones = [], torch.ones(1)
    internals.transports.nccl_backend = lambda *_: made.append(StandIn()) or made[-1]
    internals.groups.group_around = lambda backend, *_: backend
    torch.cuda.current_stream = torch.cuda.Stream = lambda device: made[-1]
    torch.cuda.stream, dist.is_nccl_available = nullcontext, lambda: True
    os.environ.update(in_place_variables())
    world = rig.start(backend="cpu:nccl", in_place_nccl=True)
    world.on_failure = OnFailure.LEAVE

    def renew():
        world.connect(0, 1, ("127.0.0.1", 0), None)  # a stand-in never uses its store
        dist.all_reduce(ones)
        assert world.commit(0)
        return made[-1]

    def begin():
        return dist.all_reduce(ones, async_op=True)

    for use in (
        lambda: dist.all_reduce(ones),
        lambda: begin().wait(),
        lambda: begin().get_future(),
    ):
        (nccl := renew()).is_stuck = True
        use()
        threading.Timer(0.02, world.abort, ["a peer is frozen"]).start()
        assert not world.commit(0) and world.has_junk and nccl.calls[-1] == "abort"

    nccl, work = renew(), begin()
    assert begin().get_future() is nccl
    world.abort("with nothing under way")
    with pytest.raises(Interrupted):
        work.wait()
    assert not world.commit(0) and not world.has_junk

    renew().error = "COMM_ERROR"
    until(lambda: "COMM_ERROR" in world.failure)

    (nccl := renew()).refusal = ValueError("a wrong argument")
    with pytest.raises(ValueError):
        begin()
    assert not world.failure
    nccl.refusal = dist.DistBackendError("NCCL error: remote process exited")
    with pytest.raises(Interrupted):
        begin().wait()
    assert world.has_junk

    nccl = renew()
    dist.batch_isend_irecv([dist.P2POp(dist.isend, ones, 0)] * 2)[0].wait()
    assert nccl.calls == ["start", "send", "send", "end", "wait"] and not world.obstacle

    torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
    dist.all_reduce(ones)
    assert "CUDA graph" in world.obstacle

    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
    assert world._objection(dist.group.WORLD.request).endswith("HANDLING=0, and it is 3")
    dist.destroy_process_group()
    assert nccl.calls[-1] == "shutdown"


def start_on_a_card(rig, backend, is_bound):
    os.environ.update(in_place_variables(), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(device := torch.device("cuda", rig.me))
    world = rig.start(backend=backend, device=device if is_bound else None, in_place_nccl=True)
    assert isinstance(dist.group.WORLD, Handle) and not world.obstacle
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).to(device))

    def gradient():
        model.zero_grad()
        model(torch.full((1, 1), rig.me + 1.0, device=device)).sum().backward()
        return model.module.weight.grad

    return world, gradient


@scenario(1, generations=1, exits=True)
def one_card_connects_again(rig):
    world, gradient = start_on_a_card(rig, "cpu:gloo,cuda:nccl", is_bound=True)
    assert gradient() == 1 and world.commit(0)
    world.abort("a test")
    rig.connect(0, (0,))
    dist.barrier()
    dist.all_reduce(torch.ones(1))
    assert gradient() == 1 and world.commit(0)
    dist.destroy_process_group()


@scenario(2, generations=1, killed=[0])
def a_card_outlives_its_frozen_peer(rig):
    world, gradient = start_on_a_card(rig, "nccl", is_bound=False)
    assert gradient() == gradient() == 1.5 and world.commit(0)
    rig.meet()
    if rig.me == 0:
        signal.raise_signal(signal.SIGSTOP)
    until(lambda: rig.is_frozen(0))
    world.on_failure = OnFailure.LEAVE
    threading.Timer(1, world.abort, ["a peer is frozen"]).start()
    gradient()
    assert not world.commit(0) and world.has_junk and not world.obstacle
    rig.connect(0, (1,))
    assert gradient() == 2 and world.commit(0)
    os.kill(rig.pids[0], signal.SIGKILL)
