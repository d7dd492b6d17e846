import gc
import weakref
from contextlib import nullcontext
from unittest.mock import AsyncMock, Mock

import pytest
import trio

from ftd.launcher.snapshots.buffers import Buffers
from ftd.launcher.trainers import attempt, restore
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.launcher import Orders
from ftd.protocol.records import Generation, Holder, Member, Restore
from ftd.protocol.snapshots import FileInfo, Layout, SnapshotId, rank_file, shared_file
from ftd.tasks import Cell


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


async def test_a_restore_that_is_cut_short_frees_its_copies(monkeypatch, no_collections):
    copies, fetching = [], trio.Event()

    async def fetch_blocks(channel, fetch, info, into):
        copies.append(weakref.ref(into.obj))
        fetching.set()
        await trio.sleep_forever()

    info = FileInfo(shared_file(0), 4096, b"")
    monkeypatch.setattr(attempt, "start_trainers", AsyncMock())
    monkeypatch.setattr(restore, "fetch_info", AsyncMock(return_value=info))
    monkeypatch.setattr(restore, "fetch_blocks", fetch_blocks)
    me = Member("a", "a1", ("127.0.0.1", 1), nproc=1)
    context = Mock(
        me=me,
        view=Cell(Mock(state=Mock(restart_s=0.0))),
        facts=Cell(HostFacts()),
        orders=Cell(Orders(generation=2, trainers="run")),
        buffers=Buffers(1, Mock()),
        peers=Mock(connect=AsyncMock(return_value=nullcontext())),
        fork_server=AsyncMock(trainers={}),
        gpu_release=Mock(wait=AsyncMock()),
    )
    peer = Holder("b1", ("127.0.0.1", 2), shared=True, ranks=())
    point = Restore(SnapshotId(7, 1), holders=(peer,), layout=Layout(1, 1, "model"))
    with trio.fail_after(10):
        async with trio.open_nursery() as nursery:
            cut_short = attempt.Attempt(context, Generation(2, (me,), True, (), point))
            nursery.start_soon(cut_short.run, None)
            await fetching.wait()
            context.orders.set(Orders(generation=3))
        while copies[0]() is not None:  # noqa: ASYNC110 (another thread unmaps it)
            await trio.sleep(0.01)


@pytest.mark.parametrize(("size", "fetched"), [(4096, [(0,)]), (3 << 20, [])])
async def test_a_joiner_opens_its_files_ahead_in_one_call_each(monkeypatch, size, fetched):
    blocks = {}

    async def fetch_info(channel, fetch):
        blocks[fetch.name] = []
        return FileInfo(fetch.name, 4096 if fetch.name == shared_file(0) else size, b"")

    async def fetch_blocks(channel, fetch, info, into):
        blocks[fetch.name].append(fetch.blocks)

    monkeypatch.setattr(restore, "fetch_info", fetch_info)
    monkeypatch.setattr(restore, "fetch_blocks", fetch_blocks)
    peer, me = (Member(name, name, ("127.0.0.1", 1), nproc=2) for name in "ab")
    connect = AsyncMock(return_value=nullcontext())
    context = Mock(me=me, buffers=Buffers(2, Mock()), peers=Mock(connect=connect))
    holder = Holder("a", peer.address, shared=True, ranks=(0, 1))
    point = Restore(SnapshotId(7, 1), holders=(holder,), layout=Layout(2, 1, "model"))
    await restore.Restorer(context, Generation(2, (peer, me), True, (), point)).prefetch(
        range(2, 4)
    )
    assert blocks == {shared_file(0): [(0,)], rank_file(0): fetched, rank_file(1): fetched}
    assert connect.call_count == 3
