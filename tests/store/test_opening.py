import subprocess
import sys

import pytest

from ftd.store.base import StoreError
from ftd.store.opening import join_location, open_store


@pytest.mark.parametrize(
    ("parts", "joined"),
    [
        (("s3://bucket", "job"), "s3://bucket/job"),
        (("s3://bucket/runs/", "job", "checkpoints/1"), "s3://bucket/runs/job/checkpoints/1"),
        (("/", "job"), "/job"),
        (("./store", "", "job/"), "./store/job"),
    ],
)
def test_joining(parts, joined):
    assert join_location(*parts) == joined


@pytest.mark.parametrize(
    ("where", "complaint"),
    [("gs://bucket/job", "gs:// is not supported"), ("s3:///job", "no bucket"), ("", "empty")],
)
async def test_unusable_locations(where, complaint):
    with pytest.raises(StoreError, match=complaint):
        async with open_store(where):
            pass


async def test_a_relative_path_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with open_store("store/job/") as store:
        assert store.location == str(tmp_path / "store" / "job")


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
async def test_a_bad_timeout_is_named(tmp_path, monkeypatch, text):
    monkeypatch.setenv("FTD_STORE_TIMEOUT", text)
    with pytest.raises(StoreError, match="FTD_STORE_TIMEOUT"):
        async with open_store(str(tmp_path)):
            pass


def test_a_directory_store_imports_nothing_heavy():
    code = (
        "import sys, ftd.store.opening, ftd.store.checkpoints;"
        "print({'torch', 'numpy', 'aiobotocore'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
