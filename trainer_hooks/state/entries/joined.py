"""Several optimizers over different parameters, seen as one that has all their groups."""

from collections.abc import Sequence
from itertools import count, islice
from typing import Any

import torch
from torch.optim import Optimizer

_EXTRAS = "members"  # whatever else the members' own state_dicts have


class JoinedOptimizers:
    """Has what `OptimizerEntry` needs of an optimizer, so its keys are those of a single one.

    State that belongs to no parameter is under the pair of its member's number and its own key.
    """

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> dict[Any, Any]:
        return {
            key if isinstance(key, torch.Tensor) else (number, key): value
            for number, member in enumerate(self.members)
            for key, value in member.state.items()
        }

    def state_dict(self) -> dict[str, Any]:
        state: dict[Any, Any] = {}
        groups, extras, indices = [], [], count()
        for number, member in enumerate(self.members):
            own = dict(member.state_dict())
            own_groups, own_state = own.pop("param_groups"), own.pop("state")
            joint = {index: next(indices) for group in own_groups for index in group["params"]}
            groups += [{**g, "params": [joint[i] for i in g["params"]]} for g in own_groups]
            state |= {joint.get(key, (number, key)): value for key, value in own_state.items()}
            extras.append(own)
        return {"state": state, "param_groups": groups} | ({_EXTRAS: extras} if any(extras) else {})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        groups, extras = iter(saved["param_groups"]), saved.get(_EXTRAS)
        for number, member in enumerate(self.members):
            taken = list(islice(groups, len(member.param_groups)))
            own = dict(zip((i for group in taken for i in group["params"]), count(), strict=False))
            state = {own[key]: value for key, value in saved["state"].items() if key in own}
            for key, value in saved["state"].items():
                if isinstance(key, tuple) and key[0] == number:
                    state[key[1]] = value
            taken = [{**group, "params": [own[i] for i in group["params"]]} for group in taken]
            rest = extras[number] if extras else {}
            member.load_state_dict({**rest, "state": state, "param_groups": taken})
