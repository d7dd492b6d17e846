import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run(
        [sys.executable, "-m", "tests.trainer_hooks.data.scenarios", folder],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        check=True,
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize(
    "scenario",
    [
        "ddp",
        "ddp_unsplit",
        "ddp_workers",
        "ddp_find_unused",
        "ddp_static_graph",
        "ddp_tokens",
        "ddp_subgroup",
        "fsdp",
        "fsdp_tokens",
        "fsdp_tensor_parallel_tokens",
    ],
)
def test_weights_match_a_single_process(ranks, scenario):
    for findings in ranks[1:] if scenario == "ddp_subgroup" else ranks:
        assert findings["errors"][scenario] < 1e-12


@pytest.mark.parametrize("held", ["bare", "nested", "compiled"])
def test_ddp_with_buffers_all_reduces_once_in_each_of_eight_steps(ranks, held):
    assert [findings["all_reduces"][held] for findings in ranks] == [8] * 4


def test_the_sync_flag_is_restored_however_the_loop_ends(ranks):
    flags = ranks[0]["sync_flags"]
    assert flags["whole_step"] == flags["after_abandoning"] == [False, False, True]
    assert flags["after_break"] is True
    assert flags["inside_no_sync"] == [False, False, False]


def test_the_module_tree_is_walked_only_once(ranks):
    assert ranks[0]["sync_flags"]["later_walks"] == 0


def test_a_whole_mesh_is_refused_with_the_fix(ranks):
    assert 'mesh["dp"]' in ranks[0]["refusal"]
