"""All of a job's checkpoints. `JobState` lists only the newest, so this reads the whole ledger."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from ftd.errors import FtdError
from ftd.protocol.records import Committed, Generation, Pruned, Record, Restore
from ftd.protocol.snapshots import SnapshotId
from ftd.store.base import Corrupt, Store, StoreError, key_in
from ftd.store.checkpoints import read_manifest
from ftd.store.concurrency import for_each
from ftd.store.ledger import READS_AT_ONCE, Ledger, record_key
from ftd.store.manifest import Manifest
from ftd.text import one_line

_NAMED = 20
_FOLDERS_PROBED = 200


class NoJob(FtdError):
    """Neither a job nor a store with jobs is at that location."""


class Entry(Struct, frozen=True):
    commit: Committed
    time: float
    in_lineage: bool  # the job's present state descends from it

    @property
    def name(self) -> str:
        return self.commit.folder.rpartition("/")[2]

    @property
    def step(self) -> int:
        return self.commit.snapshot.step


class _Descent:
    """The tree of all commits, pruned ones included, and where on it the job is."""

    def __init__(self) -> None:
        self._parents: dict[str, Committed | None] = {}
        self._by_snapshot: dict[SnapshotId, Committed] = {}
        self._tip: Committed | None = None

    def commit(self, commit: Committed) -> None:
        self._parents[commit.folder] = self._tip
        self._tip = self._by_snapshot[commit.snapshot] = commit

    def restore(self, point: Restore | None) -> None:
        if point is None or point.origin:
            self._tip = None
        elif point.snapshot in self._by_snapshot:  # perhaps on a branch that was left earlier
            self._tip = self._by_snapshot[point.snapshot]
        else:
            self._tip = next((c for c in self.lineage() if c.snapshot <= point.snapshot), None)

    def lineage(self) -> Iterator[Committed]:
        commit = self._tip
        while commit is not None:
            yield commit
            commit = self._parents[commit.folder]


def catalog(records: Sequence[Record]) -> list[Entry]:
    """The unpruned commits, in the order in which they were made."""
    descent = _Descent()
    kept: dict[str, tuple[Committed, float]] = {}
    for record in records:
        match record.body:
            case Committed() as commit:
                descent.commit(commit)
                kept[commit.folder] = commit, record.time
            case Generation(restore=point):
                descent.restore(point)
            case Pruned(folders):
                for folder in folders:
                    kept.pop(folder, None)
    lineage = {commit.folder for commit in descent.lineage()}
    return [Entry(commit, time, folder in lineage) for folder, (commit, time) in kept.items()]


async def read_records(store: Store) -> list[Record]:
    """The job's ledger. Where there is none, the error names the jobs one level down."""
    if records := await Ledger(store).records():
        return records
    if jobs := await jobs_in(store):
        raise FtdError(
            one_line(f"{store.location} is a store, not a job; add one of its jobs: {listed(jobs)}")
        )
    raise NoJob(one_line(f"there is no job at {store.location}"))


async def jobs_in(store: Store) -> list[str]:
    """Only a hint for error messages, so whatever cannot be read is passed over."""
    jobs = []

    async def probe(name: str) -> None:
        with suppress(StoreError):
            if await store.size(key_in(name, record_key(0))) is not None:
                jobs.append(name)

    with suppress(StoreError):
        await for_each((await store.list(""))[:_FOLDERS_PROBED], probe, at_once=READS_AT_ONCE)
    return sorted(jobs)


async def find_checkpoint(store: Store, which: str | None) -> Committed:
    """`which` is a step, a folder's name, or None or "latest" for the newest of the lineage."""
    return choose(catalog(await read_records(store)), which, store.location).commit


def choose(entries: Sequence[Entry], which: str | None, location: str) -> Entry:
    if not entries:
        raise FtdError(one_line(f"{location} has no checkpoints"))
    if which is None or which == "latest":
        matches = [entry for entry in entries if entry.in_lineage]
        problem = "has left all of its checkpoints behind"
    else:
        wanted = which.rstrip("/")
        step = (wanted.lstrip("0") or "0") if wanted.isdigit() else None
        matches = [e for e in entries if wanted in (e.name, e.commit.folder) or step == str(e.step)]
        problem = f"has no checkpoint {which!r}"
    if not matches:
        existing = listed([f"{entry.step} ({entry.name})" for entry in reversed(entries)])
        raise FtdError(one_line(f"{location} {problem}; choose a step or a name: {existing}"))
    # A job that rolled back can have saved one step twice.
    return max(reversed(matches), key=lambda entry: entry.in_lineage)


async def manifest_of(store: Store, commit: Committed) -> Manifest:
    """Refuses a folder whose contents are intact, but are those of another checkpoint."""
    manifest = await read_manifest(store, commit.folder)
    if manifest.snapshot != commit.snapshot:
        raise Corrupt(
            f"{store.location}/{commit.folder} holds step {manifest.snapshot.step} of generation "
            f"{manifest.snapshot.generation}, which is not the snapshot that was committed there."
        )
    return manifest


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
