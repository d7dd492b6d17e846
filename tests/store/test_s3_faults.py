"""SeaweedFS behind a proxy that throttles, stalls and loses replies."""

import pytest
import trio
from msgspec.structs import replace

from ftd.store.base import Missing, StoreError
from ftd.store.opening import check_store, open_store
from ftd.store.s3_requests import RequestBody
from ftd.store.s3_uploads import part_size
from tests.store.support import LARGE, MIB, QUICK_RETRIES, until


@pytest.fixture
async def store(proxy, s3_location):
    async with open_store(s3_location, QUICK_RETRIES) as store:
        yield store


@pytest.mark.parametrize(
    "inject",
    [
        lambda proxy, **which: proxy.throttle(**which),
        lambda proxy, **which: proxy.refuse(**which),
        lambda proxy, **which: proxy.answer(500, "InternalError", **which),
        lambda proxy, **which: proxy.answer(409, "ConditionalRequestConflict", **which),
    ],
    ids=["503", "reset", "500", "409"],
)
async def test_passing_faults_are_retried_at_every_stage(store, proxy, inject):
    stages = ["POST.*uploads", "partNumber=2", "POST.*uploadId", "ledger/1", "GET"]
    for stage in stages:
        inject(proxy, times=2, matching=stage)
    assert await store.create("file", LARGE)
    assert await store.create("ledger/1", b"record")
    buffer = bytearray(len(LARGE))
    await store.read_into("file", 0, memoryview(buffer))
    assert buffer == LARGE
    assert proxy.hits == 2 * len(stages)


@pytest.mark.parametrize(
    ("data", "last_request"), [(b"record", "PUT"), (LARGE, "POST.*uploadId")], ids=["one", "parts"]
)
async def test_a_writer_whose_reply_was_lost_learns_that_it_won(store, proxy, data, last_request):
    proxy.lose_reply(times=1, matching=last_request)
    assert await store.create("file", data)
    assert await store.get("file") == data
    assert proxy.hits == 1


async def test_a_writer_whose_reply_was_lost_learns_that_it_lost(store, proxy):
    await store.create("file", b"record")
    proxy.lose_reply(times=1)
    assert not await store.create("file", b"record")


async def test_an_upload_whose_start_was_lost_is_cleaned_up_later(store, proxy, leftovers):
    proxy.lose_reply(times=1, matching="POST.*uploads")
    assert await store.create("c/file", LARGE)
    assert len(leftovers(store)) == 1
    await store.clean("c")
    assert leftovers(store) == []


async def test_a_reply_cut_short_is_read_again(store, proxy):
    await store.create("file", LARGE[:MIB])
    proxy.cut_reply(times=1)
    assert await store.get("file") == LARGE[:MIB]
    proxy.cut_reply(times=1)
    buffer = bytearray(MIB)
    await store.read_into("file", 0, memoryview(buffer))
    assert buffer == LARGE[:MIB]


async def test_endless_throttling_ends_in_an_error_and_an_aborted_upload(store, proxy, leftovers):
    proxy.throttle(matching="partNumber=3")
    with pytest.raises(StoreError, match=r"s3://.*/file: HTTP 503, SlowDown"):
        await store.create("file", LARGE)
    assert proxy.hits == QUICK_RETRIES.attempts
    assert leftovers(store) == []
    assert await store.size("file") is None


async def test_a_full_bucket_fails_at_once(store, proxy):
    proxy.answer(507, "StorageFull")
    with pytest.raises(StoreError, match="Free some space"):
        await store.create("file", b"data")
    assert proxy.hits == 1


async def test_a_stall_is_retried_and_an_endless_one_times_out(proxy, s3_location):
    async with open_store(s3_location, replace(QUICK_RETRIES, call_s=3)) as store:
        proxy.stall(times=1)
        assert await store.create("file", b"data")
        proxy.stall()
        with pytest.raises(StoreError, match="Check the network") as caught:
            await store.read_into("file", 0, memoryview(bytearray(4)))
        assert not isinstance(caught.value, Missing)
        proxy.heal()
        assert await store.get("file") == b"data"


@pytest.mark.parametrize("stage", ["HEAD", "PUT"])
async def test_stalled_uploads_do_not_starve_the_ledger(store, proxy, stage):
    proxy.stall(matching=f"{stage} .*/c/")
    async with trio.open_nursery() as nursery:
        for number in range(40):
            nursery.start_soon(store.create, f"c/{number}", memoryview(LARGE)[: 2 * MIB])
        await until(lambda: proxy.hits >= 8)
        assert await store.create("ledger/1", b"record")
        assert proxy.hits == 8
        nursery.cancel_scope.cancel()
    assert await store.get("ledger/1") == b"record"


async def test_a_service_that_ignores_the_condition_is_refused(store, proxy):
    proxy.ignore_header("If-None-Match", matching="PUT")
    with pytest.raises(StoreError, match="second write replace the first"):
        await check_store(store)
    assert await store.list("") == []


async def test_a_service_that_ignores_ranges_is_an_error_and_not_wrong_bytes(store, proxy):
    await store.create("file", b"0123456789")
    proxy.ignore_header("Range")
    with pytest.raises(StoreError, match="ignores ranges"):
        await store.read_into("file", 4, memoryview(bytearray(2)))


async def test_a_missing_bucket_is_not_a_missing_object(s3_location):
    async with open_store("s3://no-such-bucket/job") as store:
        with pytest.raises(StoreError, match="Create the bucket"):
            await store.get("file")


async def test_wrong_credentials(s3_location, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    async with open_store(s3_location) as store:
        with pytest.raises(StoreError, match="Check the credentials"):
            await check_store(store)


async def test_no_credentials(s3_location, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StoreError, match="Set AWS_ACCESS_KEY_ID"):
        async with open_store(s3_location) as store:
            await check_store(store)


async def test_credentials_from_a_profile(seaweed, s3_location, monkeypatch, tmp_path):
    names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    lines = ["[profile lab]", *(f"{name.lower()} = {seaweed.env[name]}" for name in names)]
    (tmp_path / "config").write_text("\n".join(lines))
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    async with open_store(s3_location) as store:
        assert await store.create("file", b"data")
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(StoreError, match="typo"):
        async with open_store(s3_location):
            pass


async def test_bodies_go_out_in_large_slices_of_the_buffer_itself():
    slices = [piece async for piece in RequestBody(memoryview(LARGE))]
    assert len(slices) == 18
    assert all(piece.obj is LARGE for piece in slices)


@pytest.mark.parametrize("size", [9 * MIB, 80_000 * MIB, 80_000 * MIB + 1, 5 << 40])
def test_parts_stay_within_the_limits_of_s3(size):
    assert 5 * MIB <= part_size(size) <= 5 << 30
    assert size <= 10_000 * part_size(size)
