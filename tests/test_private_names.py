"""The scanner that keeps private names of torch and CPython in one module of each package."""

from pathlib import Path

import pytest

from tests.private_names import private_uses


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("tensor._version", "_version"),
        ("import torch._dynamo", "torch._dynamo"),
        ("from torch._C import Node", "torch._C.Node"),
        ("from sys import _getframe", "sys._getframe"),
        ("import dis", "dis"),
        ("frame.f_back", "f_back"),
        ("window.from_address(0)", "from_address"),
        ("getattr(batches, '_shutdown_workers')", "_shutdown_workers"),
        ("f'{package}._fsdp_state'", "._fsdp_state"),
        ("class Net(Module): size = lambda self: len(self._modules)", "_modules"),
        ("module._buffers\nclass Slots: _buffers = {}", "_buffers"),
    ],
)
def test_a_private_name_is_found_outside_the_allowed_module(tmp_path, source, name):
    for file in ("user.py", "internals.py"):
        (tmp_path / file).write_text(source)
    assert private_uses(tmp_path, Path("internals.py")) == [f"user.py:1: {name}"]


def test_a_packages_own_names_and_documented_ones_are_not_found(tmp_path):
    (tmp_path / "user.py").write_text(
        "class Box:\n"
        "    def __init__(self, other):\n"
        "        self._size = other._size._replace(name=f'{other.__name__}_total')\n"
        "        os._exit(0)\n"
    )
    assert private_uses(tmp_path) == []
