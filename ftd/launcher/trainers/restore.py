"""Gets a restore point's bytes for the trainers: from this host, a peer or the store.

Only the blocks that a trainer asks for are moved, and each is verified before it is handed over.
A source that is merely silent says nothing about its copy, so it is tried again, in turn with the
others.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from ftd.launcher.context import LauncherContext
from ftd.launcher.snapshots.buffers import HeldFile
from ftd.launcher.snapshots.shared_memory import OutOfMemory, Region
from ftd.launcher.snapshots.transfer import Fetch, NotHeld, PeerChannel, fetch_blocks, fetch_info
from ftd.protocol.framing import Disconnected
from ftd.protocol.job.facts import FailureKind
from ftd.protocol.records import Generation, Holder, Restore
from ftd.protocol.secure import Absent, OtherVersion
from ftd.protocol.snapshots import BLOCK_BYTES, FileInfo, base_rank, rank_file, rank_of, shared_file
from ftd.protocol.trainer import RestorePoint
from ftd.store.base import Corrupt, Store, StoreError
from ftd.store.checkpoints import read_blocks, read_manifest
from ftd.store.digests import block_runs, blocks_between, is_intact, run_bytes
from ftd.store.manifest import Manifest
from ftd.store.opening import open_store

PEERS_BEFORE_STORE = 3
RETRY_S = 1
# The coordinator ejects a member that stays silent, which ends this restore. Nobody watches a
# holder that is no member, such as a host on its way out.
NON_MEMBER_S = 15.0
_SOURCE_ERRORS = (Disconnected, trio.TooSlowError, StoreError)
_PERMANENT_ERRORS = (Corrupt, Absent, OtherVersion, NotHeld)


class RestoreFailed(Exception):
    """No source can give the state. `kind` says what is to blame."""

    def __init__(self, kind: FailureKind, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind


@dataclass
class _Copy:
    """One source's version of a file. Hosts' shared files may differ, in module buffers."""

    file: HeldFile
    load: Callable[[Sequence[int]], Awaitable[None]]
    verified: set[int] = field(default_factory=set)


@dataclass(eq=False)
class _Source:
    """A place that may have copies. One that has failed for one file comes last for the next."""

    name: str
    patience: float
    failing_since: float | None = None
    retry_at: float = 0


_Candidate = tuple[_Source, Callable[[], Awaitable[_Copy]]]


@dataclass
class _FileRead:
    """The progress of one file, which all local trainers share."""

    queue: deque[_Candidate]  # the first is in use
    copy: _Copy | None = None
    served: FileInfo | None = None
    wanted: set[int] = field(default_factory=set)
    problems: dict[_Source, tuple[FailureKind, str]] = field(default_factory=dict)
    lock: trio.Lock = field(default_factory=trio.Lock)


class Restorer:
    """Reads one generation's restore point, and keeps the copies until they are released."""

    def __init__(self, context: LauncherContext, generation: Generation) -> None:
        loads = generation.in_place is None or generation.in_place.is_loaded_by(context.me)
        self._restore = generation.restore if loads else None
        self._world_size, self._step = generation.world_size, generation.start_step
        self._context, self._me, self._buffers = context, context.me.nonce, context.buffers
        self._released, store_timeout = False, context.options.settings.store_timeout
        names = {member.nonce: member.name for member in generation.members}
        self._peers = {
            holder.nonce: _Source(f"host {names[holder.nonce]}", store_timeout)
            if holder.nonce in names
            else _Source(f"the host at {holder.address[0]}", NON_MEMBER_S)
            for holder in (self._restore.holders if self._restore else ())
        }
        self._in_store = _Source("the store", store_timeout)
        self._said: set[str] = set()
        self._manifest: Manifest | None = None
        self._manifest_lock = trio.Lock()
        self._readings: dict[str, _FileRead] = {}

    def release(self) -> None:
        self._released = True
        self._readings.clear()

    async def point(self) -> RestorePoint:
        """Describes the state to restore: its step, its layout, and the ranks that have a file."""
        restore = self._restore
        if restore is None:
            return RestorePoint(self._step, None)
        layout, ranks = restore.layout, {r for holder in restore.holders for r in holder.ranks}
        if layout is None:
            try:
                manifest = await self._await_manifest(restore)
            except StoreError as error:
                raise RestoreFailed(_failure_kind(error), str(error)) from None
            layout, names = manifest.layout, {file.info.name for file in manifest.files}
            ranks = {rank for rank in range(layout.world_size) if rank_file(rank) in names}
        return RestorePoint(restore.snapshot.step, layout, tuple(sorted(ranks)))

    async def prefetch(self, ranks: range) -> None:
        """While the trainers start, gets and verifies what they are sure to read in full."""
        with suppress(RestoreFailed):  # a trainer's own read will meet it again
            layout = (point := await self.point()).layout
            if layout is None:
                return
            names = layout.shared_files()
            if layout.world_size == self._world_size:
                names += layout.rank_files(*(rank for rank in ranks if rank in point.ranks))
            reads: list[tuple[str, tuple[()] | None]] = [(name, None) for name in names]
            if layout.world_size != self._world_size and point.ranks:
                # Of these they read a part, so a file is only opened, which gets a small one whole.
                bases = (base_rank(rank, point.ranks) for rank in ranks)
                reads += [(rank_file(base), ()) for base in dict.fromkeys(bases)]
            for name, ranges in reads:
                if not self._released:
                    await self.read(name, ranges)

    async def read(self, name: str, ranges: Iterable[tuple[int, int]] | None) -> HeldFile:
        """Returns the file with these (offset, length) ranges verified, or all of it for None."""
        assert self._restore is not None
        if name not in self._readings:
            self._readings[name] = _FileRead(self._sources(self._restore, name))
        reading = self._readings[name]
        async with reading.lock:
            while reading.queue:
                source, open_copy = reading.queue[0]
                try:
                    if reading.copy is None:
                        await trio.sleep_until(source.retry_at)
                        reading.copy = await open_copy()
                    file = await _fill(reading, reading.copy, ranges)
                except _SOURCE_ERRORS as error:
                    reading.copy, reading.problems[source] = (
                        None,
                        (_failure_kind(error), _reason(error)),
                    )
                    reading.queue.rotate(-1)
                    if not self._deserves_retry(source, error):
                        reading.queue.pop()
                    if reading.queue and reading.queue[0][0] is source:
                        self._say_once(f"waiting for {source.name}", error)
                    elif reading.queue:
                        self._say_once(f"trying another copy, as {source.name} gave none", error)
                except OutOfMemory as error:
                    raise RestoreFailed("host", str(error)) from None
                else:
                    source.failing_since = None
                    return file
            raise _all_sources_failed(name, reading.problems.values())

    def _deserves_retry(self, source: _Source, error: Exception) -> bool:
        if isinstance(error, _PERMANENT_ERRORS):
            return False
        now = trio.current_time()
        source.failing_since, source.retry_at = source.failing_since or now, now + RETRY_S
        return now - source.failing_since < source.patience

    def _say_once(self, what: str, error: Exception) -> None:
        if what not in self._said:
            self._said.add(what)
            self._context.say(f"{what}: {_reason(error)}")

    def _sources(self, restore: Restore, name: str) -> deque[_Candidate]:
        """Lists where to try for a file, in order: this host, a few peers, the store, the rest."""
        rank = rank_of(name)
        holders = [
            holder
            for holder in restore.holders
            if holder.nonce != self._me
            and (holder.shared if rank is None else rank in holder.ranks)
        ]
        if holders and name != shared_file(0):  # whose module buffers are best taken from rank 0
            first = hash((self._me, name)) % len(holders)
            holders = holders[first:] + holders[:first]
        sources: list[_Candidate] = [
            (self._peers[holder.nonce], partial(self._from_peer, restore, holder, name))
            for holder in holders
        ]
        if restore.folder:
            stored = self._in_store, partial(self._from_store, restore, name)
            sources.insert(PEERS_BEFORE_STORE, stored)
        if (file := self._buffers.file(restore.snapshot, name)) is not None:
            sources.insert(0, (_Source("this host", 0), partial(self._from_memory, restore, file)))
        return deque(sorted(sources, key=lambda pair: pair[0].failing_since is not None))

    async def _from_memory(self, restore: Restore, file: HeldFile) -> _Copy:
        async def verify(blocks: Sequence[int]) -> None:
            if not await is_intact(file.info, file.view, blocks):
                self._buffers.discard_file(restore.snapshot, file.info.name)
                raise Corrupt("the copy in this host's memory does not match its digests")

        return _Copy(file, verify)

    async def _from_peer(self, restore: Restore, holder: Holder, name: str) -> _Copy:
        connect = partial(self._context.peers.connect, holder.address, holder.nonce)

        async def fetch(channel: PeerChannel, blocks: Sequence[int]) -> None:
            await _reserve(file, blocks)
            request = Fetch(restore.snapshot, name, tuple(blocks))
            await fetch_blocks(channel, request, file.info, file.view)

        async def load(blocks: Sequence[int]) -> None:
            with await connect() as channel:
                await fetch(channel, blocks)

        with await connect() as channel:
            info = await fetch_info(channel, Fetch(restore.snapshot, name, ()))
            file = HeldFile(info, Region(info.size), 0)
            if 0 < info.size <= BLOCK_BYTES:  # any read needs its one block
                await fetch(channel, [0])
                return _Copy(file, load, verified={0})
        return _Copy(file, load)

    async def _from_store(self, restore: Restore, name: str) -> _Copy:
        manifest = await self._read_manifest(restore)
        info = next((file.info for file in manifest.files if file.info.name == name), None)
        if info is None:
            raise Corrupt(f"the manifest of {restore.folder} does not list it")
        file = HeldFile(info, Region(info.size), 0)

        async def load(blocks: Sequence[int]) -> None:
            await _reserve(file, blocks)
            async with self._open(restore) as store:
                await read_blocks(store, restore.folder, info, blocks, file.view)

        return _Copy(file, load)

    async def _read_manifest(self, restore: Restore) -> Manifest:
        async with self._manifest_lock:
            if self._manifest is None:
                async with self._open(restore) as store:
                    manifest = await read_manifest(store, restore.folder)
                held, wanted = manifest.snapshot, restore.snapshot
                if held.step != wanted.step or not (restore.origin or held == wanted):
                    raise Corrupt(f"{restore.folder} holds another snapshot than was committed")
                self._manifest = manifest
            return self._manifest

    async def _await_manifest(self, restore: Restore) -> Manifest:
        while True:
            try:
                manifest = await self._read_manifest(restore)
            except StoreError as error:
                if not self._deserves_retry(self._in_store, error):
                    raise
                self._say_once("waiting for the store", error)
                await trio.sleep(RETRY_S)
            else:
                self._in_store.failing_since = None
                return manifest

    def _open(self, restore: Restore) -> AbstractAsyncContextManager[Store]:
        return open_store(restore.origin) if restore.origin else nullcontext(self._context.store)


async def _fill(
    reading: _FileRead, copy: _Copy, ranges: Iterable[tuple[int, int]] | None
) -> HeldFile:
    """Loads and verifies the blocks that are wanted so far, and that this copy lacks."""
    if reading.served not in (None, copy.file.info):
        raise NotHeld("that copy differs from the one whose restore has begun")
    reading.wanted |= _blocks(ranges, copy.file.info.size)
    if missing := sorted(reading.wanted - copy.verified):
        await copy.load(missing)
        copy.verified.update(missing)
    reading.served = copy.file.info
    return copy.file


def _reason(error: Exception) -> str:
    return str(error) or "timed out"


def _failure_kind(error: Exception) -> FailureKind:
    if isinstance(error, Corrupt):
        return "corrupt"
    return "host" if isinstance(error, StoreError) else "follow_on"


def _all_sources_failed(name: str, problems: Iterable[tuple[FailureKind, str]]) -> RestoreFailed:
    """Builds the error. It blames the restore point only if every copy is damaged."""
    kinds = {reason: kind for kind, reason in problems}
    gravest: tuple[FailureKind, ...] = ("host", "follow_on")
    kind: FailureKind = next((each for each in gravest if each in kinds.values()), "corrupt")
    return RestoreFailed(kind, f"{name}: {'; '.join(kinds) or 'nobody holds it'}")


def _blocks(ranges: Iterable[tuple[int, int]] | None, size: int) -> set[int]:
    return {
        block
        for offset, length in ([(0, size)] if ranges is None else ranges)
        if length > 0
        for block in blocks_between(offset, min(offset + length, size))
    }


async def _reserve(file: HeldFile, blocks: Sequence[int]) -> None:
    """Reserves memory for just these blocks, one run of them at a time."""
    for run in block_runs(blocks, longest=len(blocks)):
        await file.region.reserve(run.start * BLOCK_BYTES, run_bytes(run, file.info))
