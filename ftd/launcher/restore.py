"""Gets a restore point's bytes for the trainers: from this host, a peer or the store.

Only the blocks that a trainer asks for are moved, and each is verified before it is handed over.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeVar

import trio

from ftd.launcher.buffers import Buffers, HeldFile
from ftd.launcher.hashing import is_intact
from ftd.launcher.links import Links
from ftd.launcher.memory import OutOfMemory, Region
from ftd.launcher.transfer import Fetch, describe, fetch_blocks
from ftd.protocol.framing import Disconnected
from ftd.protocol.job import FailureKind
from ftd.protocol.records import Generation, Holder, Restore
from ftd.protocol.snapshots import BLOCK_BYTES, FileInfo, rank_file, shared_file
from ftd.protocol.trainer import RestorePoint
from ftd.store.base import Corrupt, Store, StoreError
from ftd.store.checkpoints import read_blocks, read_manifest
from ftd.store.digests import block_count
from ftd.store.manifest import Manifest
from ftd.store.opening import open_store

T = TypeVar("T")
PEERS_TRIED = 3
RETRY_S = 1


class Unrestorable(Exception):
    def __init__(self, kind: FailureKind, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


@dataclass
class _Copy:
    """One source's version of a file. Hosts' shared files may differ, in module buffers."""

    file: HeldFile
    load: Callable[[Sequence[int]], Awaitable[None]]
    verified: set[int] = field(default_factory=set)


@dataclass
class _Reading:
    sources: Iterator[Callable[[], Awaitable[_Copy]]]
    copy: _Copy | None = None
    served: FileInfo | None = None
    wanted: set[int] = field(default_factory=set)
    problems: list[tuple[bool, str]] = field(default_factory=list)  # whether each is for good
    lock: trio.Lock = field(default_factory=trio.Lock)


class Restorer:
    def __init__(
        self,
        generation: Generation,
        me: str,
        buffers: Buffers,
        links: Links,
        store: Store,
        store_timeout: float,
        say: Callable[[str], None],
    ) -> None:
        self._restore, self._world_size = generation.restore, generation.world_size
        self._me, self._say = me, say
        self._released = False
        self._buffers, self._links = buffers, links
        self._store, self._store_timeout = store, store_timeout
        self._manifest: Manifest | None = None
        self._manifest_lock = trio.Lock()
        self._readings: dict[str, _Reading] = {}

    def release(self) -> None:
        self._released = True
        self._readings.clear()

    async def point(self) -> RestorePoint:
        restore = self._restore
        if restore is None:
            return RestorePoint(0, None)
        layout, ranks = restore.layout, {r for holder in restore.holders for r in holder.ranks}
        if layout is None:
            try:
                manifest = await self._read_manifest(restore)
            except Corrupt as error:
                raise Unrestorable("corrupt", str(error)) from None
            layout, names = manifest.layout, {file.info.name for file in manifest.files}
            ranks = {rank for rank in range(layout.world_size) if rank_file(rank) in names}
        return RestorePoint(restore.snapshot.step, layout, tuple(sorted(ranks)))

    async def prefetch(self, ranks: range) -> None:
        """While the trainers start, gets and verifies what they are sure to read in full."""
        with suppress(Unrestorable):  # a trainer's own read will meet it again
            layout = (point := await self.point()).layout
            if layout is None:
                return
            names = [*map(shared_file, range(layout.shared_parts))]
            if layout.world_size == self._world_size:
                names += [rank_file(rank) for rank in ranks if rank in point.ranks]
            for name in names:
                if not self._released:
                    await self.read(name, None)

    async def read(self, name: str, ranges: Iterable[tuple[int, int]] | None) -> HeldFile:
        assert self._restore is not None
        if name not in self._readings:
            self._readings[name] = _Reading(self._sources(self._restore, name))
        reading = self._readings[name]
        async with reading.lock:
            while True:
                try:
                    copy = reading.copy = reading.copy or await self._next_copy(reading, name)
                    reading.wanted |= _blocks(ranges, copy.file.info.size)
                    if missing := sorted(reading.wanted - copy.verified):
                        await copy.load(missing)
                        copy.verified.update(missing)
                except (Corrupt, Disconnected, trio.TooSlowError) as error:
                    reading.copy = None
                    reading.problems.append((isinstance(error, Corrupt), str(error) or "timed out"))
                except OutOfMemory as error:
                    raise Unrestorable("host", str(error)) from None
                else:
                    reading.served = copy.file.info
                    return copy.file

    async def _next_copy(self, reading: _Reading, name: str) -> _Copy:
        source = next(reading.sources, None)
        if source is None:
            damaged = all(for_good for for_good, _ in reading.problems)
            reasons = "; ".join(reason for _, reason in reading.problems) or "nobody holds it"
            raise Unrestorable("corrupt" if damaged else "follow_on", f"{name}: {reasons}")
        if reading.problems:
            self._say(f"trying another copy of {name}: {reading.problems[-1][1]}")
        copy = await source()
        if reading.served not in (None, copy.file.info):
            raise Disconnected("that copy differs from the one whose restore has begun")
        return copy

    def _sources(self, restore: Restore, name: str) -> Iterator[Callable[[], Awaitable[_Copy]]]:
        if (file := self._buffers.file(restore.snapshot, name)) is not None:
            yield lambda: self._from_memory(restore, file)
        is_shared = name.startswith(shared_file(0).partition("-")[0])
        holders = [
            holder
            for holder in restore.holders
            if holder.nonce != self._me
            and (holder.shared if is_shared else name in map(rank_file, holder.ranks))
        ]
        if holders and name != shared_file(0):  # whose module buffers are best taken from rank 0
            first = hash((self._me, name)) % len(holders)
            holders = holders[first:] + holders[:first]
        for holder in holders[:PEERS_TRIED]:
            yield lambda holder=holder: self._from_peer(restore, holder, name)  # type: ignore[misc]
        if restore.folder:
            yield lambda: self._from_store(restore, name)

    async def _from_memory(self, restore: Restore, file: HeldFile) -> _Copy:
        async def verify(blocks: Sequence[int]) -> None:
            if not await is_intact(file.info, file.view, blocks):
                self._buffers.discard_file(restore.snapshot, file.info.name)
                raise Corrupt("the copy in this host's memory does not match its digests")

        return _Copy(file, verify)

    async def _from_peer(self, restore: Restore, holder: Holder, name: str) -> _Copy:
        with await self._links.connect(holder.address, holder.nonce) as channel:
            info = await describe(channel, Fetch(restore.snapshot, name, ()))
        file = HeldFile(info, Region(info.size), 0)

        async def load(blocks: Sequence[int]) -> None:
            await _reserve(file, blocks)
            with await self._links.connect(holder.address, holder.nonce) as channel:
                fetch = Fetch(restore.snapshot, name, tuple(blocks))
                await fetch_blocks(channel, fetch, info, file.view)

        return _Copy(file, load)

    async def _from_store(self, restore: Restore, name: str) -> _Copy:
        manifest = await self._read_manifest(restore)
        info = next((file.info for file in manifest.files if file.info.name == name), None)
        if info is None:
            raise Corrupt(f"the manifest of {restore.folder} does not list it")
        file = HeldFile(info, Region(info.size), 0)

        async def load(blocks: Sequence[int]) -> None:
            await _reserve(file, blocks)
            await self._patiently(
                restore, lambda store: read_blocks(store, restore.folder, info, blocks, file.view)
            )

        return _Copy(file, load)

    async def _read_manifest(self, restore: Restore) -> Manifest:
        async with self._manifest_lock:
            if self._manifest is None:
                manifest = await self._patiently(
                    restore, lambda s: read_manifest(s, restore.folder)
                )
                held, wanted = manifest.snapshot, restore.snapshot
                if held.step != wanted.step or not (restore.origin or held == wanted):
                    raise Corrupt(f"{restore.folder} holds another snapshot than was committed")
                self._manifest = manifest
            return self._manifest

    async def _patiently(self, restore: Restore, read: Callable[[Store], Awaitable[T]]) -> T:
        """A store that is down says nothing about a checkpoint, so it is no reason to go back."""
        deadline, said = trio.current_time() + self._store_timeout, False
        while True:
            try:
                async with self._open(restore) as store:
                    return await read(store)
            except Corrupt:
                raise
            except StoreError as error:
                if trio.current_time() > deadline:
                    raise Unrestorable("host", str(error)) from None
                if not said:
                    said = True
                    self._say(f"waiting for the store: {error}")
            await trio.sleep(RETRY_S)

    @asynccontextmanager
    async def _open(self, restore: Restore) -> AsyncIterator[Store]:
        if restore.origin:
            async with open_store(restore.origin) as store:
                yield store
        else:
            yield self._store


def _blocks(ranges: Iterable[tuple[int, int]] | None, size: int) -> set[int]:
    return {
        block
        for offset, length in ([(0, size)] if ranges is None else ranges)
        if length > 0
        for block in range(offset // BLOCK_BYTES, block_count(min(offset + length, size)))
    }


async def _reserve(file: HeldFile, blocks: Sequence[int]) -> None:
    for _, run in groupby(enumerate(blocks), key=lambda pair: pair[1] - pair[0]):
        numbers = [block for _, block in run]
        start = numbers[0] * BLOCK_BYTES
        await file.region.reserve(start, min(len(numbers) * BLOCK_BYTES, file.info.size - start))
