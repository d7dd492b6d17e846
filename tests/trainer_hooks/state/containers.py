"""Containers of optimizers and schedulers, shaped like torchtitan's."""

import torch
from torch import optim


class Optimizers(optim.Optimizer):
    """Its state_dict is flat, and asking for it steps any member that has no state yet."""

    def __init__(self, members):
        self.optimizers = members
        super().__init__([p for m in members for g in m.param_groups for p in g["params"]], {})

    def step(self, closure=None):
        if closure:
            closure()
        for member in self.optimizers:
            member.step()

    def zero_grad(self):
        for member in self.optimizers:
            member.zero_grad()

    def _tables(self):
        for number, member in enumerate(self.optimizers):
            [group] = member.param_groups
            if not member.state:
                rate, group["lr"] = group["lr"], 0.0
                for parameter in group["params"]:
                    parameter.grad = torch.zeros_like(parameter)
                member.step()
                member.zero_grad()
                group["lr"] = rate
            for index, parameter in enumerate(group["params"]):
                yield f"state.{number}.{index}", member.state[parameter]
                yield f"param_groups.{number}.{index}", group

    def state_dict(self):
        items = ((f"{at}.{k}", v) for at, table in self._tables() for k, v in table.items())
        return {key: value for key, value in items if not key.endswith(".params")}

    def load_state_dict(self, state):
        for at, table in self._tables():
            table.update({key: state[f"{at}.{key}"] for key in table if key != "params"})


class Schedulers:
    """Saves only the position, which all its members share."""

    def __init__(self, optimizers, function):
        self.schedulers = [optim.lr_scheduler.LambdaLR(m, function) for m in optimizers.optimizers]

    def step(self):
        for scheduler in self.schedulers:
            scheduler.step()

    def state_dict(self):
        return {"last_epoch": self.schedulers[0].last_epoch}

    def load_state_dict(self, state):
        for scheduler in self.schedulers:
            scheduler.last_epoch = state["last_epoch"]


def mixed(parameters, kind=Optimizers):
    """AdamW for the matrices, and SGD with momentum for the rest."""
    parameters = list(parameters)
    matrices, rest = ([p for p in parameters if (p.ndim > 1) == is_it] for is_it in (True, False))
    return kind([optim.AdamW(matrices, 0.01), optim.SGD(rest, 0.02, momentum=0.9)])
