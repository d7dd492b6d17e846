"""Writes long ledgers by the ledger's own rules, and knows what their catalog should be."""

from pathlib import Path

import msgspec

from ftd.core.ledger import expired, extend
from ftd.protocol.records import (
    Cause,
    Committed,
    Created,
    Generation,
    Member,
    Pruned,
    Restore,
    Resumed,
    Saving,
    Settings,
)
from ftd.protocol.snapshots import Layout, SnapshotId
from ftd.store.ledger import record_key

LAYOUT = Layout(32, 1, "fingerprint")
MEMBERS = tuple(Member(f"n{i}", f"{i:016x}", ("127.0.0.1", 1), 8) for i in range(4))


class LedgerWriter:
    """Checkpoints are empty folders."""

    def __init__(self, job: Path, settings: Settings) -> None:
        self.job, self.settings, self.view = job, settings, None
        self.kept: dict[str, Committed] = {}
        self._parents: dict[Committed, Committed | None] = {}
        self._tip: Committed | None = None
        self._step = 0
        (job / "ledger").mkdir(parents=True)
        self.add(Created("uuid", job.name))
        self.open(None)

    def add(self, body) -> None:
        time = self.view.head.time + 100 if self.view else 1.8e9
        self.view = extend(self.view, body, MEMBERS[0].nonce, "0" * 16, time)
        (self.job / record_key(self.view.head.seq)).write_bytes(msgspec.json.encode(self.view.head))

    def _generation(self, cause: Cause, restore: Restore | None, **fields) -> None:
        number = self.view.state.generation + 1
        self.add(Generation(number, MEMBERS, True, (cause,), restore, step_s=1, **fields))
        self.add(Resumed(1))

    def open(self, commit: Committed | None) -> None:
        """A new run, as with --resume-from."""
        self._tip, self._step = commit, commit.snapshot.step if commit else 0
        restore = commit and Restore(commit.snapshot, commit.folder)
        self._generation(Cause("opened", "n0"), restore, opens=self.settings, rolls_back=True)

    def crash(self) -> None:
        self._step += 7
        restore = Restore(SnapshotId(self._step, self.view.state.generation), layout=LAYOUT)
        self._generation(Cause("crashed", "n1", (8,), "SIGKILL"), restore, reached=self._step + 1)

    def commit(self, meanwhile=lambda: None, deletes: bool = True) -> Committed:
        self._step += 100
        snapshot = SnapshotId(self._step, self.view.state.generation)
        folder = f"checkpoints/step-{self._step:09d}-{self.view.head.seq + 1}"
        self.add(Saving(snapshot, folder, LAYOUT))
        (self.job / folder).mkdir(parents=True)
        meanwhile()
        self.add(commit := Committed(snapshot, folder, 1 << 30))
        self._parents[commit], self._tip, self.kept[folder] = self._tip, commit, commit
        if folders := expired(self.view.state):
            self.add(Pruned(folders, "retention"))
        for folder in folders:
            del self.kept[folder]
            if deletes:
                (self.job / folder).rmdir()
        return commit

    def catalog(self) -> list[tuple[str, bool]]:
        """Each unpruned commit's folder, and whether the job descends from it."""
        lineage, commit = set(), self._tip
        while commit:
            lineage.add(commit)
            commit = self._parents[commit]
        return [(folder, commit in lineage) for folder, commit in self.kept.items()]


def long_job(job: Path, records: int, keep_every: int | None, crash_every: int) -> LedgerWriter:
    """An early rollback leaves checkpoints behind, at the far end of the ledger."""
    writer = LedgerWriter(job, Settings(keep_every=keep_every))
    commits = [writer.commit() for _ in range(30)]
    writer.open(commits[-3])
    count = 0
    while writer.view.head.seq + 1 < records:
        writer.commit()
        if (count := count + 1) % crash_every == 0:
            writer.crash()
    return writer
