"""Commands that read ledgers which are long, or have lost records."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest

from benchmarks.ledger_writer import LedgerWriter, long_job
from ftd.protocol.records import Cause, Ended, Restore, Resumed, Settings
from ftd.protocol.snapshots import TENSORS_KEY, shared_file
from ftd.store.base import StoreLimits
from ftd.store.catalog import RECENT_RECORDS, read_catalog
from ftd.store.directory import DirectoryStore
from ftd.store.ledger import record_key
from tests.cli.stored_jobs import LAYOUT
from tests.cli.support import assert_fails
from tests.report.support import Page
from tests.store.support import safetensors_file

TINY = SimpleNamespace(
    layout=LAYOUT,
    files={
        shared_file(0): safetensors_file(
            {"w": ("F32", [1], bytes(4))}, {TENSORS_KEY: {"w": {"dtype": "F32", "shape": [1]}}}
        )
    },
)


class CountingStore(DirectoryStore):
    reads = 0

    async def get(self, key):
        self.reads += 1
        return await super().get(key)

    async def get_many(self, keys):
        self.reads += len(keys)
        return await super().get_many(keys)


async def survey(job, recent):
    store = CountingStore(str(job), StoreLimits())
    catalog = await read_catalog(store, recent)
    return [(entry.commit.folder, entry.in_lineage) for entry in catalog.entries], store.reads


def purge(shell, seqs):
    for seq in seqs:
        (shell.folder / "store/lm" / record_key(seq)).unlink()


@pytest.mark.parametrize("seed", range(6))
async def test_a_few_records_give_the_same_checkpoints_as_all(tmp_path, seed):
    draw = random.Random(seed)
    writer = LedgerWriter(tmp_path, Settings(keep_every=draw.choice([None, 2, 9]), keep_last=2))

    def crashes(counts=(0, 0, 0, 1, 3)):
        for _ in range(draw.choice(counts)):
            writer.crash()

    for _ in range(70):
        writer.commit(meanwhile=crashes, deletes=draw.random() < 0.8)
        if draw.random() < 0.06:
            writer.open(draw.choice([None, *writer.kept.values()]))
        crashes([0] * 8 + [1, 40])
    for recent in (1, None):
        assert (await survey(tmp_path, recent))[0] == writer.catalog()


async def test_the_list_of_a_long_ledger_is_complete_after_few_reads(tmp_path):
    writer = long_job(tmp_path, 6000, keep_every=50, crash_every=10)
    listed, reads = await survey(tmp_path, RECENT_RECORDS)
    assert listed == writer.catalog() and len(listed) > 40
    assert [in_lineage for _, in_lineage in listed[:3]] == [False, False, True]
    assert reads < RECENT_RECORDS + 2 * len(listed) + 50


def test_the_history_states_its_window(shell):
    writer = long_job(shell.folder / "lm", 300, keep_every=None, crash_every=5)
    count, whole = writer.view.head.seq + 1, shell.json("history", "lm", "--records", "all")
    done = shell.run("history", "lm", "--json", "--records", 50)
    assert f"newest 50 of {count} records; --records all" in done.stderr
    window = json.loads(done.stdout)
    assert window["records"] == {"first": count - 50, "last": count - 1, "missing": []}
    assert window["incidents"] == whole["incidents"][-3:] != whole["incidents"]
    assert window["checkpoints"] == whole["checkpoints"]
    assert "give a number above 0" in shell.run("history", "lm", "--records", "0").stderr


async def two_generations(job):
    """Records 2 to 7 and 8 to 12, with a commit in 5, 7 and 11."""
    await job.generation("n1 n2", Cause("formed"))
    await job.append(Resumed(1))
    await job.commit(10, TINY)
    restore = await job.commit(20, TINY)
    await job.generation("n1", Cause("lost", "n2"), restore=Restore(restore.snapshot), reached=20)
    await job.append(Resumed(1))
    await job.commit(30, TINY)
    await job.append(Ended("finished", "after step 30"))


@pytest.mark.parametrize(
    ("missing", "named", "recorded", "lanes"),
    [
        ([3], "3", [True, True, True], ["n1", "n2"]),
        (range(6), "0-5", [False, True, True], ["n1", "n2"]),
        (range(12), "0-11", [False, False, False], []),
    ],
)
async def test_each_command_says_what_is_missing(shell, job, missing, named, recorded, lanes):
    await two_generations(job)
    purge(shell, missing)

    def out(*words):
        done = shell.run(*words)
        warning = f"ftd: records are missing from the ledger: {named}\n"
        assert (done.returncode, done.stderr) == (0, warning)
        return done.stdout

    listed = json.loads(out("checkpoint", "list", "store/lm", "--json"))
    assert [(c["step"], c["in_lineage"]) for c in listed] == [(10, True), (20, True), (30, True)]
    assert [c["recorded"] for c in listed] == recorded and all(c["size"] for c in listed)
    told = out("history", "store/lm")
    assert f"(missing from the ledger: {named})" in told and "run finished after step 30" in told
    page = Page(out("report", "store/lm", "-o", "-"))
    assert sorted(page.lanes) == lanes and f"from the ledger: {named}" in page.text


async def test_checkpoints_outlive_their_ledger(shell, job):
    await two_generations(job)
    purge(shell, range(8, 13))
    assert "those after 7" in shell.run("checkpoint", "list", "store/lm").stderr
    shutil.rmtree(shell.folder / "store/lm/ledger")
    done = shell.run("checkpoint", "verify", "store/lm")
    assert done.returncode == 0 and "ledger is gone" in done.stderr
    assert done.stdout.count(": ok; missing from the ledger") == 3
    assert "step 30" in shell.run("checkpoint", "export", "store/lm", "w.safetensors").stdout
    assert_fails(shell.run("history", "store/lm"), "ledger is gone", "ftd checkpoint list")
