"""DDP, meshes and FSDP2 follow changes of ranks. The scenarios are in their own module."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.trainer_hooks.in_place import wrapper_scenarios
from trainer_hooks.in_place import internals


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrappers")
    command = [sys.executable, "-m", wrapper_scenarios.__name__, folder]
    subprocess.run(command, cwd=Path(__file__).parents[3], timeout=280, check=True)
    return folder


@pytest.mark.parametrize("name", wrapper_scenarios.SCENARIOS)
def test_scenario(reports, name):
    if report := (reports / name / "report").read_text():
        pytest.fail(report, pytrace=False)


def test_torch_has_each_class_that_is_looked_for():
    wanted = [row[:2] for row in internals.classes.RANK_KEEPERS if row[0].startswith("torch")]
    for module, name in (*wanted, internals.fsdp.FSDP_STATE, internals.classes.LOADER_ITERATOR):
        __import__(module)
        assert isinstance(internals.classes.loaded_class(module, name), type), name
