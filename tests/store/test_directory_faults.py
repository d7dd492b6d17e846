"""Full disks and NFS's habits, injected at the system calls."""

import errno
import os
import stat
import threading
from pathlib import Path

import pytest
import trio

from ftd.store.base import Missing, StoreError, StoreLimits
from ftd.store.directory import DirectoryStore
from ftd.store.opening import check_store
from tests.store.support import LARGE, MIB, until


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(str(tmp_path / "job"), StoreLimits())


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


class Hang:
    """Holds the calls of one `os` function, as a mount whose server is gone does."""

    def __init__(self, monkeypatch, name, when=lambda *_: True):
        self.threads, self.finished = [], []
        self.over = threading.Event()
        real = getattr(os, name)

        def hang(*arguments):
            if not when(*arguments):
                return real(*arguments)
            self.threads.append(threading.get_ident())
            self.over.wait(60)
            try:
                return real(*arguments)
            finally:
                self.finished.append(name)

        monkeypatch.setattr(os, name, hang)


async def test_a_private_file_is_private_before_its_first_byte(store, monkeypatch):
    modes, write = [], os.write

    def spy(descriptor, data):
        modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", spy)
    await store.create("key", b"secret", private=True)
    assert modes == [0o600]


async def test_the_bytes_are_synced_before_the_name_and_the_name_before_returning(
    store, monkeypatch, tmp_path
):
    synced = []

    def record(descriptor):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        synced.append((path if path.is_dir() else "bytes", (tmp_path / "job/a/b").exists()))

    monkeypatch.setattr(os, "fsync", record)
    await store.create("a/b", b"record")
    folders = [(tmp_path, False), (tmp_path / "job", False)]
    assert synced == [*folders, ("bytes", False), (tmp_path / "job/a", True)]


@pytest.mark.parametrize("call", ["write", "fsync", "link"])
async def test_a_full_disk_says_so_and_leaves_nothing(store, monkeypatch, leftovers, call):
    await store.put("c/other", b"")
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing(errno.ENOSPC))
        with pytest.raises(StoreError, match=r"job/c/file: No space left.*Free some space"):
            await store.create("c/file", LARGE)
    assert leftovers(store) == []
    assert await store.create("c/file", LARGE)


async def test_short_writes_are_continued(store, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:3]))
    await store.create("file", b"0123456789")
    assert await store.get("file") == b"0123456789"


@pytest.mark.parametrize("code", [errno.EEXIST, errno.EIO])
async def test_a_link_that_succeeds_but_reports_an_error_still_wins(store, monkeypatch, code):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), failing(code)()))
    assert await store.create("ledger/1", b"mine")
    assert not await store.create("ledger/1", b"mine")


@pytest.mark.parametrize("code", [errno.ENOENT, errno.ESTALE])
async def test_a_stale_answer_is_asked_again(store, monkeypatch, code):
    await store.create("file", b"there")
    answers = iter([failing(code), Path.read_bytes])
    monkeypatch.setattr(Path, "read_bytes", lambda path: next(answers)(path))
    assert await store.get("file") == b"there"


@pytest.mark.parametrize(
    ("link", "complaint"),
    [(failing(errno.EPERM), "Hard links are not supported"), (os.replace, "second write")],
)
async def test_a_file_system_without_real_links_is_refused(store, monkeypatch, link, complaint):
    monkeypatch.setattr(os, "link", link)
    with pytest.raises(StoreError, match=complaint):
        await check_store(store)
    assert await store.list("") == []


async def test_a_location_that_is_a_file_is_refused(store, tmp_path):
    (tmp_path / "job").touch()
    with pytest.raises(StoreError, match="must name a directory"):
        await check_store(store)


async def test_a_lost_mount_is_not_an_empty_store(store, tmp_path):
    await store.create("file", b"there")
    (tmp_path / "job").rename(tmp_path / "away")
    for call in (
        lambda: store.get("file"),
        lambda: store.list(""),
        lambda: store.create("file", b"again"),
        lambda: store.read_into("file", 0, memoryview(bytearray(1))),
    ):
        with pytest.raises(StoreError, match="disappeared") as caught:
            await call()
        assert not isinstance(caught.value, Missing)
    (tmp_path / "away").rename(tmp_path / "job")
    assert await store.get("file") == b"there"


async def test_a_hung_mount_times_out_and_collects_few_threads(tmp_path, monkeypatch):
    store = DirectoryStore(str(tmp_path), StoreLimits(call_s=0.3))
    hang = Hang(monkeypatch, "listdir")

    async def time_out():
        with pytest.raises(StoreError, match=r"no answer in 0\.3 s"):
            await store.list("")

    for _ in range(2):
        async with trio.open_nursery() as nursery:
            for _ in range(40):
                nursery.start_soon(time_out)
    assert len(hang.threads) <= 16
    hang.over.set()


async def test_stuck_uploads_starve_neither_the_ledger_nor_a_restore(store, monkeypatch):
    hang = Hang(monkeypatch, "write", when=lambda _, data: len(data) > MIB)
    async with trio.open_nursery() as nursery:
        for number in range(50):
            nursery.start_soon(store.create, f"c/{number}", LARGE)
        await until(lambda: len(hang.threads) >= 8)
        assert await store.create("ledger/1", b"record")
        await store.read_into("ledger/1", 0, memoryview(bytearray(6)))
        nursery.cancel_scope.cancel()
    hang.over.set()


async def test_a_write_that_wakes_after_its_cancellation_publishes_nothing(
    store, monkeypatch, leftovers
):
    hang = Hang(monkeypatch, "write")
    closes = Hang(monkeypatch, "close", when=lambda _: threading.get_ident() in hang.threads)
    closes.over.set()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.create, "file", b"old snapshot")
        await until(lambda: hang.threads)
        nursery.cancel_scope.cancel()
    hang.over.set()
    await until(lambda: closes.finished and not leftovers(store))
    assert await store.get("file") is None


async def test_a_read_that_wakes_after_its_cancellation_leaves_the_buffer_alone(store, monkeypatch):
    await store.create("file", b"old")
    hang = Hang(monkeypatch, "preadv")
    buffer = bytearray(b"new")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(store.read_into, "file", 0, memoryview(buffer))
        await until(lambda: hang.threads)
        nursery.cancel_scope.cancel()
    hang.over.set()
    await until(lambda: store._reads.threads.borrowed_tokens == 0)
    assert hang.finished
    assert buffer == b"new"
