"""Jobs in a store, written as a launcher would write them."""

import secrets
from contextlib import asynccontextmanager

from ftd.protocol.records import (
    Cause,
    Committed,
    Created,
    Generation,
    Member,
    Restore,
    Saving,
    Settings,
)
from ftd.protocol.snapshots import Layout, SnapshotId
from ftd.store.checkpoints import upload_file, write_manifest
from ftd.store.ledger import Ledger
from ftd.store.opening import open_store
from tests.store.support import info_of

LAYOUT = Layout(1, 1, "fingerprint")


class StoredJob:
    def __init__(self, store):
        self.store, self.ledger = store, Ledger(store)

    async def append(self, body):
        view = self.ledger.view
        author = view.generation.members[0].nonce if view and view.generation else "n1"
        assert await self.ledger.append(view.head.seq if view else -1, body, author)

    async def generation(self, hosts, *causes, training=True, **fields):
        members = tuple(Member(name, name, ("127.0.0.1", 1), 2) for name in hosts.split())
        number = self.ledger.view.state.generation + 1
        await self.append(Generation(number, members, training, causes, **fields))

    async def open(self, cause="opened", **fields):
        await self.generation("n1", Cause(cause, "n1"), training=False, opens=Settings(), **fields)

    async def roll_back(self, commit):
        await self.open(restore=commit and Restore(commit.snapshot, commit.folder), rolls_back=True)

    async def commit(self, step, source=None, nonfinite=()):
        """Without a `source` of files, there are only the records."""
        view, layout = self.ledger.view, source.layout if source else LAYOUT
        snapshot = SnapshotId(step, view.state.generation)
        folder = f"checkpoints/step-{step:09d}-{view.head.seq + 1}"
        await self.append(Saving(snapshot, folder, layout))
        files = []
        for name, data in source.files.items() if source else ():
            memory = memoryview(bytearray(data))
            files.append(await upload_file(self.store, folder, info_of(name, memory), memory))
        if source:
            await write_manifest(self.store, folder, view.state.job, snapshot, layout, files)
        commit = Committed(snapshot, folder, sum(file.info.size for file in files), nonfinite)
        await self.append(commit)
        return commit


@asynccontextmanager
async def stored_job(location):
    async with open_store(str(location)) as store:
        job = StoredJob(store)
        await job.append(Created(secrets.token_hex(16), str(location).rpartition("/")[2]))
        await job.open()
        yield job
