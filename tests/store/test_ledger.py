"""Numbered records in a store: finding the newest, races, lost replies and damage."""

import json
import math

import msgspec
import pytest
import trio
from msgspec.structs import replace

from ftd.core.ledger import IllegalRecord
from ftd.protocol.records import Created, Generation, Member, Resumed, Settings
from ftd.store.base import StoreError, StoreLimits
from ftd.store.directory import DirectoryStore
from ftd.store.ledger import Ledger, record_key


def opening(name, number=0):
    member = Member(name, name, ("127.0.0.1", 1), 1)
    return Generation(number, (member,), training=False, causes=(), opens=Settings())


async def opened(store):
    """A ledger of records 0 and 1, with the member "a"."""
    ledger = Ledger(store)
    assert await ledger.append(-1, Created("uuid", "job"), "a")
    assert await ledger.append(0, opening("a"), "a")
    return ledger


async def reader(store):
    ledger = Ledger(store)
    await ledger.refresh()
    return ledger


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(str(tmp_path), StoreLimits())


class LongLedger:
    """Repeats a ledger's last record up to any length, and counts reads."""

    location = "memory"

    def __init__(self, records, length):
        self._records, self.length, self.reads = records, length, 0

    async def get(self, key):
        self.reads += 1
        seq = int(key.removeprefix("ledger/").removesuffix(".json"))
        record = self._records[min(seq, len(self._records) - 1)]
        return msgspec.json.encode(replace(record, seq=seq)) if seq < self.length else None

    async def list(self, folder, after):
        assert f"{folder}/{after}" == record_key(self.length - 1)
        return []


async def test_an_empty_store_has_no_view(store):
    assert await Ledger(store).refresh() is None
    assert await Ledger(store).records() == []


@pytest.mark.parametrize("length", [3, 4, 5, 65_535, 65_536, 65_537, 100_000])
async def test_finding_the_newest_record_takes_logarithmically_many_reads(store, length):
    writer = await opened(store)
    await writer.append(1, Resumed(1), "a")
    long = LongLedger(await writer.records(), length)
    ledger = await reader(long)
    assert (ledger.view.head.seq, ledger.view.generation) == (length - 1, opening("a"))
    assert long.reads <= 2 * math.log2(length) + 3
    long.reads = 0
    await ledger.refresh()
    assert long.reads == 1


async def test_of_racing_appends_one_wins_and_all_learn_of_it(store):
    await opened(store)
    rivals = {name: await reader(store) for name in "bcdefg"}
    winners = []

    async def compete(name):
        if await rivals[name].append(1, opening(name, 1), name):
            winners.append(name)

    async with trio.open_nursery() as nursery:
        for name in rivals:
            nursery.start_soon(compete, name)
    [winner] = winners
    assert {ledger.view.generation for ledger in rivals.values()} == {opening(winner, 1)}


async def test_a_stale_writer_is_fenced_and_catches_up(store):
    stale, current = await opened(store), await reader(store)
    await current.append(1, opening("b", 1), "b")
    await current.append(2, Resumed(1), "b")
    assert not await stale.append(1, Resumed(2), "a")
    assert stale.view == current.view
    assert not await stale.append(1, Resumed(2), "a")
    with pytest.raises(IllegalRecord, match="not a member"):
        await stale.append(3, Resumed(2), "a")
    assert [record.author for record in await stale.records()] == ["a", "a", "b", "b"]


@pytest.mark.parametrize("reply", ["an error", "exists already"])
async def test_a_write_whose_reply_is_lost_is_recognised_by_its_nonce(store, monkeypatch, reply):
    ledger, create = await opened(store), store.create

    async def landing(key, data):
        await create(key, data)
        if reply == "an error":
            raise StoreError("timed out")
        return False

    monkeypatch.setattr(store, "create", landing)
    assert await ledger.append(1, Resumed(1), "a")
    assert ledger.view.state.resumed


async def test_a_write_that_never_landed_raises_and_can_be_repeated(store, monkeypatch):
    ledger = await opened(store)

    async def failing(key, data):
        raise StoreError("timed out")

    with monkeypatch.context() as patch:
        patch.setattr(store, "create", failing)
        with pytest.raises(StoreError, match="timed out"):
            await ledger.append(1, Resumed(1), "a")
    assert await ledger.append(1, Resumed(1), "a")


async def test_a_pushed_record_is_taken_only_with_its_generation_and_never_goes_back(store):
    writer = await opened(store)
    follower, old, news = await reader(store), writer.view, []
    follower.on_news = news.append
    await writer.append(1, opening("b", 1), "b")
    await writer.append(2, Resumed(1), "b")
    assert not follower.adopt(writer.view.head, None)
    assert follower.adopt(writer.view.head, writer.view.generation)
    follower.adopt(old.head, old.generation)
    assert news == [writer.view] == [follower.view]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[:-20], "damaged"),
        (lambda text: text.replace('"seq":1', '"seq":7'), "record 7"),
        (lambda text: json.dumps({"format": 2, "body": "unheard of"}), "Upgrade ftd"),
    ],
)
async def test_an_unreadable_record_is_an_error_that_names_it(store, tmp_path, damage, complaint):
    await opened(store)
    path = tmp_path / record_key(1)
    path.write_text(damage(path.read_text()))
    with pytest.raises(StoreError, match=f"{record_key(1)} .*{complaint}"):
        await reader(store)


async def test_a_field_from_a_later_version_of_the_same_format_is_ignored(store, tmp_path):
    writer = await opened(store)
    path = tmp_path / record_key(1)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weather": "fair"}))
    assert (await reader(store)).view == writer.view


async def test_a_deleted_record_is_missed_by_the_history(store):
    writer = await opened(store)
    await writer.append(1, Resumed(1), "a")
    await store.delete(record_key(1))
    with pytest.raises(StoreError, match="is missing"):
        await writer.records()
