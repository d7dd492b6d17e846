"""What a script does between its steps is seen by key, and undone if it is small."""

import copy
import random

import torch

from tests.trainer_hooks.state.support import assert_same, state_dicts, train, training_state
from trainer_hooks.state.between_steps.backup import StateBackup
from trainer_hooks.state.entries.inventory import Inventory


def test_small_changes_are_seen_and_undone_and_a_large_one_is_named():
    state = training_state() | {"log": {"losses": [0.5], "table": torch.zeros(1 << 16)}}
    train(state)
    backup, before = StateBackup(Inventory(state)), copy.deepcopy(state_dicts(state))
    assert backup.changes() == {}

    drawn = random.random()
    state["model"][1].running_mean += 1
    state["optimizer"].param_groups[0]["lr"] /= 2
    state["log"]["losses"].clear()
    assert sorted(key for keys in backup.changes().values() for key in keys) == [
        "log.losses",
        "model.1.running_mean",
        "optimizer.param_groups",
        "random.python",
    ]
    assert backup.roll_back() == []
    assert_same(state_dicts(state), before)
    assert random.random() == drawn

    state["log"]["table"] += 1
    assert backup.roll_back() == ["log.table"]
