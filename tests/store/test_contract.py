"""What a directory and S3 must both do."""

import pytest
import trio
from msgspec.structs import replace

from ftd.store.base import Missing, StoreError
from ftd.store.opening import check_store, open_store
from tests.store.support import LARGE, MIB, QUICK_RETRIES, until

each_size = pytest.mark.parametrize("data", [b"one\ntwo", LARGE[: 5 * MIB], LARGE], ids=len)


async def test_a_new_store_is_empty_and_reading_creates_nothing(any_store, tmp_path):
    assert await any_store.get("a/b") is None
    assert await any_store.size("a/b") is None
    assert await any_store.list("") == await any_store.list("a") == []
    await any_store.delete("a/b")
    await any_store.delete_folder("a")
    await any_store.clean("")
    assert not (tmp_path / "store").exists()


async def test_put_overwrites(any_store):
    for data in (b"first", b"", b"third"):
        await any_store.put("hosts/a b+%é", data)
        assert await any_store.get("hosts/a b+%é") == data
        assert await any_store.size("hosts/a b+%é") == len(data)
    assert await any_store.list("hosts") == ["a b+%é"]


@each_size
async def test_create_keeps_the_first_write(any_store, leftovers, data):
    assert await any_store.create("a/b", memoryview(data))
    assert not await any_store.create("a/b", data[::-1])
    assert not await any_store.create("a/b", data)
    assert await any_store.get("a/b") == data
    assert leftovers(any_store) == []


@pytest.mark.parametrize(("size", "writers"), [(10, 4), (9 * MIB, 3)])
async def test_racing_creates_have_one_winner(any_store, leftovers, size, writers):
    winners = []

    async def race(data):
        if await any_store.create("ledger/1", data):
            winners.append(data)

    async with trio.open_nursery() as nursery:
        for writer in range(writers):
            nursery.start_soon(race, LARGE[writer : writer + size])
    assert len(winners) == 1
    assert await any_store.get("ledger/1") == winners[0]
    assert leftovers(any_store) == []


async def test_ranged_reads(any_store):
    await any_store.create("file", LARGE)
    for offset, size in [(0, 1), (5, 0), (3, 17 * MIB), (len(LARGE) - 7, 7)]:
        buffer = bytearray(size)
        await any_store.read_into("file", offset, memoryview(buffer))
        assert buffer == LARGE[offset : offset + size]


@pytest.mark.parametrize(
    ("key", "offset", "size"),
    [("absent", 0, 1), ("absent", 0, 0), ("five", 3, 3), ("five", 5, 1), ("five", 9, 0)],
)
async def test_reading_what_is_not_there(any_store, key, offset, size):
    await any_store.create("five", b"12345")
    with pytest.raises(Missing, match=key):
        await any_store.read_into(key, offset, memoryview(bytearray(size)))


async def test_listing_and_deleting_stop_at_the_folder(any_store):
    for key in ("c/1/x", "c/1/deep/y", "c/10/x", "c/note", "cc"):
        await any_store.create(key, b".")
    assert await any_store.list("") == ["c", "cc"]
    assert await any_store.list("c") == ["1", "10", "note"]
    assert await any_store.list("c/note") == []
    for _ in range(2):
        await any_store.delete_folder("c/1")
        await any_store.delete("c/note")
    assert await any_store.get("c/1/deep/y") is None
    assert await any_store.list("c") == ["10"]


async def test_listing_more_than_a_page(any_store):
    names = [f"{number:04d}" for number in range(1003)]

    async def put_all(some):
        for name in some:
            await any_store.put(f"many/{name}", b"")

    async with trio.open_nursery() as nursery:
        for start in range(4):
            nursery.start_soon(put_all, names[start::4])
    assert await any_store.list("many") == names


@pytest.mark.parametrize("key", ["../other", "/etc/x", "a//b", "a/./b", ""])
async def test_keys_cannot_leave_the_store(any_store, key):
    with pytest.raises(StoreError, match="not a valid name"):
        await any_store.get(key)


async def test_a_cancelled_create_leaves_nothing(any_store, leftovers):
    gate = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: any_store.create("c/file", LARGE, gate=gate))
        await until(lambda: gate.statistics().tasks_waiting)
        assert leftovers(any_store)
        assert await any_store.list("c") == []
        nursery.cancel_scope.cancel()
    await until(lambda: not leftovers(any_store))
    assert await any_store.size("c/file") is None


async def test_cleaning_spares_a_live_writer(any_store, leftovers):
    gate = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: any_store.create("c/file", LARGE, gate=gate))
        await until(lambda: gate.statistics().tasks_waiting)
        assert leftovers(any_store)
        await any_store.clean("")
        gate.set()
    assert await any_store.size("c/file") == len(LARGE)


async def test_cleaning_removes_a_beaten_write_whose_writer_then_learns_it_lost(
    any_store, leftovers
):
    gate = trio.Event()

    async def lose():
        assert not await any_store.create("c/file", LARGE, gate=gate)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lose)
        await until(lambda: gate.statistics().tasks_waiting)
        assert await any_store.create("c/file", b"winner")
        await any_store.clean("c")
        assert leftovers(any_store) == []
        gate.set()
    assert await any_store.get("c/file") == b"winner"


@pytest.mark.parametrize("removal", ["clean", "delete_folder"])
async def test_a_frozen_writers_upload_is_removed_and_never_appears(location, leftovers, removal):
    gate = trio.Event()

    async def freeze():
        with pytest.raises(StoreError):
            await store.create("c/file", LARGE, gate=gate)

    limits = replace(QUICK_RETRIES, abandoned_after_s=0) if removal == "clean" else QUICK_RETRIES
    async with open_store(location, limits) as store, trio.open_nursery() as nursery:
        nursery.start_soon(freeze)
        await until(lambda: gate.statistics().tasks_waiting)
        assert leftovers(store)
        await getattr(store, removal)("c")
        assert leftovers(store) == []
        gate.set()
    async with open_store(location) as store:
        assert await store.size("c/file") is None


async def test_many_hosts_check_the_store_at_once(any_store):
    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(check_store, any_store)
    assert await any_store.list("") == []
