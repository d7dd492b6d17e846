"""A ledger that has lost records: its end is still found, and nothing is written into a gap."""

from itertools import combinations

import pytest

from ftd.protocol.records import Resumed
from ftd.store.base import StoreError, StoreLimits
from ftd.store.directory import DirectoryStore
from ftd.store.ledger import Ledger, lacks_generation, record_key
from tests.store.test_ledger import opened, opening, reader


async def grow(ledger, last):
    while (seq := ledger.view.head.seq) < last:
        assert await ledger.append(seq, Resumed(1), "a")


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(str(tmp_path), StoreLimits())


async def test_the_end_is_found_whichever_records_are_missing(store, tmp_path):
    await grow(await opened(store), 8)
    (tmp_path / "ledger" / "notes.txt").touch()
    paths = [tmp_path / record_key(seq) for seq in range(8)]
    contents = {path: path.read_bytes() for path in paths}
    for missing in [*combinations(paths, 1), *combinations(paths, 2), paths[:5], paths]:
        for path in missing:
            path.unlink()
        view = (await reader(store)).view
        assert (view.head.seq, view.generation.number) == (8, 0)
        assert lacks_generation(view) == (paths[1] in missing)
        for path in missing:
            path.write_bytes(contents[path])


@pytest.mark.parametrize(
    ("missing", "body"),
    [([4], Resumed(2)), ([0, 2, 3, 4, 5, 6], Resumed(2)), ([4, 5, 6], opening("b", 1))],
)
async def test_a_writer_that_fell_behind_does_not_fill_a_gap(any_store, missing, body):
    writer = await opened(any_store)
    await grow(writer, 3)
    stale = await reader(any_store)
    await grow(writer, 8)
    for seq in missing:
        await any_store.delete(record_key(seq))
    assert not await stale.append(3, body, "a")
    assert stale.view == writer.view == (await reader(any_store)).view
    assert [seq async for seq, record in stale.scan(range(9)) if not record] == missing


async def test_a_running_job_writes_on_when_all_its_records_are_purged(store):
    writer = await opened(store)
    await store.delete_folder("ledger")
    assert await writer.append(1, Resumed(1), "a")
    assert await store.list("ledger") == ["000000000002.json"]


async def test_a_member_never_takes_a_stand_in_for_its_generation(store):
    writer = await opened(store)
    member = await reader(store)
    await writer.append(1, opening("a", 1), "a")
    await grow(writer, 4)
    await store.delete(record_key(2))
    with pytest.raises(StoreError, match="is missing"):
        await member.append(1, Resumed(1), "a")
    assert member.view.generation.members


async def test_an_empty_ledger_beside_other_files_has_no_view(store):
    await store.put("ledger/readme", b"")
    assert await Ledger(store).refresh() is None
