"""A script's model, with whatever wraps it and updates it."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler

from tests.exactness.habits import AVERAGING_PERIOD, DDP, LOCAL_SGD, STAGES


class Forwarding:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


class App:
    def __init__(self, model, optimizer):
        self.parts = model, optimizer

    def state_dict(self):
        return dict(zip(("net", "opt"), get_state_dict(*self.parts), strict=True))

    def load_state_dict(self, state):
        set_state_dict(*self.parts, model_state_dict=state["net"], optim_state_dict=state["opt"])


class Learner:
    def __init__(self, habits):
        self.habits, self.rank, self.size = habits, dist.get_rank(), dist.get_world_size()
        torch.manual_seed(self.rank if habits.wrapper in STAGES else 0)
        norm = [nn.BatchNorm1d(6)] * habits.batchnorm
        self.module = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *norm, nn.Linear(6, 3))
        self.model = self._wrapped()
        # FSDP2 swaps these out of the module from a forward pass to the next backward pass.
        self.parameters = list(self.module.parameters())
        self.optimizer = self._optimizer(self.parameters[: 2 if habits.adds_group else None])
        self.scheduler = self._scheduler()
        self.scaler = None
        if habits.scaler:
            enabled = habits.scaler != "disabled"
            self.scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=enabled)

    def _wrapped(self):
        wrapper = self.habits.wrapper
        if wrapper == "fsdp":
            return fully_shard(self.module, mesh=init_device_mesh("cpu", (self.size,)))
        if wrapper not in DDP + LOCAL_SGD:
            return self.module
        model = nn.parallel.DistributedDataParallel(
            self.module,
            forward_sync_buffers=wrapper in DDP,
            # Otherwise DDP reorders its buckets after each process's first step, which changes
            # how a sum of three rounds.
            find_unused_parameters=self.size > 2 and wrapper in DDP,
        )
        if wrapper == "local_hook":
            state = local_sgd.PostLocalSGDState(None, None, 0, post_local_gradient_allreduce=False)
            model.register_comm_hook(state, local_sgd.post_localSGD_hook)
        return model

    def _optimizer(self, parameters):
        if self.habits.optimizer == "adamw":
            return torch.optim.AdamW(parameters, lr=0.02)
        if self.habits.optimizer == "momentum":
            return torch.optim.SGD(parameters, lr=0.02, momentum=0.9)
        return None

    def _scheduler(self):
        if self.habits.scheduler == "plateau":
            return lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=1, threshold=0.5)
        if self.habits.scheduler:
            period = 3 if self.habits.scheduler == "step" else 1
            return lr_scheduler.StepLR(self.optimizer, period, gamma=0.8)
        return None

    def entries(self):
        wrapper, holder = self.habits.wrapper, self.habits.holder
        entries = {"net": self.module if wrapper == "ddp_bare" else self.model}
        if wrapper == "stages_own_keys":
            entries = {"net": nn.ModuleDict({f"part{self.rank}": self.module})}
        elif wrapper == "stages_own_entries":
            entries = {f"net{self.rank}": self.module}
        entries["opt"] = Forwarding(self.optimizer) if holder == "forwarding" else self.optimizer
        if holder == "app":
            entries = {"app": App(entries["net"], self.optimizer)}
        entries |= {"sched": self.scheduler, "amp": self.scaler}
        return {name: entry for name, entry in entries.items() if entry is not None}

    def begin_step(self, step):
        habits = self.habits
        if habits.adds_group and step == habits.turn:
            self.optimizer.add_param_group({"params": self.parameters[2:], "lr": 0.01})
        if habits.zero_at_top and step % habits.window == 0:
            self._zero_gradients()

    def backward(self, step, batches, noise):
        habits = self.habits
        unsynced = habits.wrapper == "local_no_sync" or (habits.no_sync and not self._updates(step))
        if habits.scaler == "skipping" and step == habits.turn:
            noise = float("inf")
        with self.model.no_sync() if unsynced else nullcontext():
            for (x, y), weight in batches:
                loss = (self.model(x) - y).square().mean()
                if habits.wrapper in STAGES:
                    loss = loss / (1 + self.mean(loss.detach().clone()))
                loss = loss * weight * noise / habits.window
                (self.scaler.scale(loss) if self.scaler else loss).backward()

    def update(self, step):
        habits = self.habits
        if not self._updates(step):
            return
        if habits.wrapper == "by_hand":
            for parameter in self.parameters:
                self.mean(parameter.grad)
        self._descend()
        if habits.wrapper in LOCAL_SGD and (step + 1) % (habits.window * AVERAGING_PERIOD) == 0:
            for parameter in self.parameters:
                self.mean(parameter.detach())

    def end_step(self, step):
        if self._updates(step) and self.habits.scheduler == "step":
            self.scheduler.step()
        if self._updates(step) and not self.habits.zero_at_top:
            self._zero_gradients()

    def _updates(self, step):
        return (step + 1) % self.habits.window == 0

    @torch.no_grad()
    def _descend(self):
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        elif self.optimizer:
            self.optimizer.step()
        else:
            for parameter in self.parameters:
                target = parameter.data if self.habits.optimizer == "through_data" else parameter
                target.sub_(0.05 * parameter.grad)

    def _zero_gradients(self):
        has_all = self.optimizer and not self.habits.adds_group
        owner = self.optimizer if has_all else nn.ParameterList(self.parameters)
        owner.zero_grad(set_to_none=not self.habits.zero_in_place)

    @torch.no_grad()
    def loss_on(self, x, y):
        self.model.eval()
        loss = (self.model(x) - y).square().mean()
        self.model.train()
        return loss

    def mean(self, tensor):
        dist.all_reduce(tensor)
        return tensor.div_(self.size)
