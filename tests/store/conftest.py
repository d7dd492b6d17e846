import secrets

import pytest

from ftd.store.opening import open_store
from tests.s3_server import faulty_proxy
from tests.store.support import QUICK_RETRIES, use_environment


@pytest.fixture
def s3_location(seaweed, monkeypatch):
    use_environment(monkeypatch, seaweed.env)
    return f"s3://{seaweed.bucket}/{secrets.token_hex(4)}/job"


@pytest.fixture
def proxy(seaweed, s3_location, monkeypatch):
    with faulty_proxy(seaweed) as proxy:
        use_environment(monkeypatch, proxy.env)
        yield proxy


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.s3)])
def location(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3_location")
    return str(tmp_path / "store" / "job")


@pytest.fixture
def leftovers(request, tmp_path):
    """Lists the unfinished writes in a store, as an outsider sees them."""

    def find(store):
        if not store.location.startswith("s3://"):
            return [path.name for path in tmp_path.rglob("*.ftd-*")]
        bucket, _, prefix = store.location.removeprefix("s3://").partition("/")
        page = client.list_multipart_uploads(Bucket=bucket, Prefix=f"{prefix}/")
        return [upload["Key"] for upload in page.get("Uploads", ())]

    on_s3 = "s3_location" in request.fixturenames or (
        "location" in request.fixturenames and request.getfixturevalue("location")[:3] == "s3:"
    )
    client = request.getfixturevalue("seaweed").client() if on_s3 else None
    return find


@pytest.fixture
async def any_store(location):
    async with open_store(location, QUICK_RETRIES) as store:
        yield store
