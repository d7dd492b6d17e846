"""Real gloo groups: four ranks save, then three restore. The scenarios are in their own module."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from trainer_hooks.state import StateError
from trainer_hooks.state.tensors.shards import split_order

GROUPS = {
    4: [
        "save_each_style",
        "reshard",
        "shards_are_undone_and_reloaded",
        "save_containers",
        "own_file_suffices",
        "replicas_are_saved_once",
        "only_needed_ranges_are_read",
        "odd_dtensors_are_refused",
        "computed_shards_are_restored_or_refused",
    ],
    3: [
        "reshard",
        "containers_reshard",
        "a_missing_shard_is_refused",
        "factored_state_reshards",
        "stock_dcp_reshards",
        "ddp_continues",
        "survivors_rescue_the_last_step",
    ],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    (folder / "results").mkdir()
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.trainer_hooks.state.distributed_scenarios"]
    for world_size, scenarios in GROUPS.items():
        ranks = [
            subprocess.Popen(
                [*command, str(rank), str(world_size), folder, *scenarios],
                cwd=Path(__file__).parents[3],
                env=environment,
            )
            for rank in range(world_size)
        ]
        try:
            for process in ranks:
                process.wait(timeout=280)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
    return folder / "results"


@pytest.mark.parametrize(
    ("world_size", "scenario"), [(size, name) for size, names in GROUPS.items() for name in names]
)
def test_scenario(results, world_size, scenario):
    reports = [path.read_text() for path in results.glob(f"{scenario}-{world_size}-*")]
    if any(reports):
        pytest.fail("\n".join(reports), pytrace=False)
    assert len(reports) == world_size, "a rank ended before this scenario did"


def test_a_strided_shard_splits_after_the_mesh_dimension_that_it_strides_over():
    assert split_order("w", (4, 2), [_StridedShard(0, split_factor=2), Shard(0)]) == {0: [1, 0]}
    assert split_order("w", (2, 4, 2), [Replicate(), Shard(0), Shard(1)]) == {0: [1], 1: [2]}


def test_two_plain_shards_of_one_dimension_are_trusted_only_if_torch_keeps_strides(monkeypatch):
    monkeypatch.setattr("trainer_hooks.state.tensors.shards.FORGETS_STRIDES", False)
    assert split_order("w", (4, 2), [Shard(0), Shard(0)]) == {0: [0, 1]}
    monkeypatch.setattr("trainer_hooks.state.tensors.shards.FORGETS_STRIDES", True)
    assert split_order("w", (4, 1), [Shard(0), Shard(0)]) == {0: [0, 1]}
    with pytest.raises(StateError, match="cannot be trusted"):
        split_order("w", (4, 2), [Shard(0), Shard(0)])
