"""Scripts with compiled modules. Each is a script as `set_ups.Trainer` takes it."""

import os
import random
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.trainer_hooks.in_place.set_ups import member_alone, member_and_standby

BACKEND = os.environ.get("WARM_UP_BACKEND", "aot_eager")
compiled = partial(torch.compile, backend=BACKEND)


@dataclass
class Batch:
    tokens: torch.Tensor
    scale: float


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.block = nn.Embedding(5, 4), Block()
        self.fails = False

    def forward(self, batch, *, labels):
        hidden = self.block(self.embedding(batch.tokens))
        if self.fails:
            raise ValueError("not now")
        return {"loss": hidden.sum() * batch.scale + labels.sum(), "unused": hidden}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.weight


def compilations():
    return [counters["frames"]["total"], counters["stats"]["unique_graphs"]]


def step(model, ddp=None):
    for is_last in (False, True):
        tokens = torch.tensor([[1, 2], [3, 4]]).t()
        with nullcontext() if is_last or not ddp else ddp.no_sync():
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(Batch(tokens, 0.5), labels=tokens)["loss"]
            loss.backward()


def fingerprint(net):
    gradients = [parameter.grad is None for parameter in net.parameters()]
    return [net.block.calls.item(), gradients, torch.get_rng_state().tolist(), random.getstate()]


def train(t, net, model, state, ddp=None):
    """Yields the state, and then what the warm-up and three steps did."""
    before = fingerprint(net)
    yield state
    is_unchanged, warmed = fingerprint(net) == before, compilations()
    if t.stands_by and ddp:
        t.join()
    t.world.player = None  # FSDP2 keeps its size, and so trains on stand-ins
    step(model, ddp)
    t.set_up.first_step_ends()
    first = compilations()
    for _ in range(2):
        step(model, ddp)
    gradient = net.block.weight.grad
    yield {
        "is_unchanged": is_unchanged,
        "compilations": [warmed, first, compilations()],
        "breaks": sum(counters["graph_break"].values()),
        "has_gradient": gradient is not None,
        "intercepted": ["intercepted" in repr(vars(part)) for part in model.modules()],
    }


def around_ddp(t):
    ddp = DDP(net := Net())
    model = compiled(ddp)
    yield from train(t, net, model, {"model": ddp}, ddp)


def inside_ddp(t):
    model = DDP(compiled(net := Net()))
    yield from train(t, net, model, {"model": model}, model)


def by_method(t):
    (net := Net()).compile(backend=BACKEND, fullgraph=True)
    yield from train(t, net, net, {"model": net})


def sharded_net(t):
    net, mesh = Net(), init_device_mesh("cpu", (t.size,))
    net.block.compile(backend=BACKEND)
    fully_shard(net.block, mesh=mesh)
    fully_shard(net, mesh=mesh)
    return net


def blocks_under_fsdp(t):
    net = sharded_net(t)
    yield from train(t, net, net, {"model": net})


def unwatched(t):
    """`by_method` with no watching, as the state has no module."""
    (net := Net()).compile(backend=BACKEND, fullgraph=True)
    yield from train(t, net, net, {})


def fails(t):
    net = sharded_net(t)
    net.fails = t.stands_by
    steps = train(t, net, net, {"model": net})
    yield next(steps)
    net.fails = False
    yield next(steps)


def hooked(t):
    net, log = Net(), []
    net.block = compiled(net.block, backend="eager")
    net.history = []
    net.register_forward_hook(lambda *_: log.append("forward"))
    net.block.weight.register_post_accumulate_grad_hook(lambda _: log.append("gradient"))
    net.block.register_forward_pre_hook(lambda _, x: net.history.append(1) or x[0].double())
    steps = train(t, net, net, {"model": net})
    yield next(steps)
    early = log + net.history
    yield next(steps) | {"early": early, "log": log}


def nothing_compiled(t):
    net = Net()
    attributes = [dict(vars(part)) for part in net.modules()]
    yield {"model": net}
    yield attributes == [vars(part) for part in net.modules()]


WARMED = [around_ddp, inside_ddp, by_method, blocks_under_fsdp, hooked]


def outcomes():
    # Dynamo's lazy imports and tables take seconds, so the children inherit them.
    torch.compile(Block(), backend="aot_eager")(torch.ones(4))
    torch.compiler.reset()
    counters.clear()
    found = {s.__name__: member_and_standby(s, size=1, standby_size=2) for s in [*WARMED, fails]}
    return found | {s.__name__: member_alone(s) for s in (unwatched, nothing_compiled)}
