"""Handles on real process groups. The scenarios are in their own modules."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCENARIOS = [
    "every_collective_works_at_each_size",
    "a_failure_does_what_the_mode_says",
    "a_thawed_peer_writes_nothing",
    "fifty_recoveries_leave_nothing_behind",
    "a_stuck_connect_is_cut_short",
    "the_barrier_waits_for_every_rank",
    "private_copies_last_while_each_step_uses_them",
    "a_spare_takes_any_rank_of_a_mesh",
    "split_groups_are_axes",
    "compiled_code_goes_on",
    "a_compiled_rank_or_size_does_not_go_stale",
    "the_monitors_see_a_wait_in_a_handle",
    "a_process_exits_with_a_collective_under_way",
    "what_cannot_be_replaced_stays_stock",
    "nccl_results_count_only_once_the_device_has_them",
]


def run(folder, *scenarios):
    module = "tests.trainer_hooks.in_place.group_scenarios"
    command = [sys.executable, "-m", module, folder, *scenarios]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=280)
    return {name: (folder / f"{name}.txt").read_text() for name in scenarios}


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    return run(tmp_path_factory.mktemp("groups"), *SCENARIOS)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_without_a_card(problems, scenario):
    assert not problems[scenario], problems[scenario]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scenario", "cards"), [("one_card_connects_again", 1), ("a_card_outlives_its_frozen_peer", 2)]
)
def test_on_nccl(tmp_path, scenario, cards):
    if torch.cuda.device_count() < cards:
        pytest.skip(f"needs {cards} CUDA devices")
    problem = run(tmp_path, scenario)[scenario]
    assert not problem, problem
