"""Opening the job that a command line names."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from ftd.errors import FtdError
from ftd.protocol.records import Record
from ftd.store.base import Store, StoreError
from ftd.store.catalog import Entry, NoJob, jobs_in, listed, read_records
from ftd.store.opening import open_store
from ftd.text import one_line


@asynccontextmanager
async def open_job(location: str) -> AsyncIterator[tuple[Store, list[Record]]]:
    async with open_store(location) as store:
        try:
            records = await read_records(store)
        except NoJob as error:
            raise FtdError(f"{error}; {await _hint(store.location)}") from None
        yield store, records


async def _hint(location: str) -> str:
    parent = location.rstrip("/").rpartition("/")[0]
    if parent not in ("", "s3:/"):
        with suppress(StoreError):
            async with open_store(parent) as store:
                if jobs := await jobs_in(store):
                    return one_line(f"the jobs in {parent} are: {listed(jobs)}")
    return "give STORE/JOB, where JOB is the --rdzv-id of `ftd run`"


def checkpoint_json(entry: Entry) -> dict[str, Any]:
    commit = entry.commit
    return {
        "step": entry.step,
        "generation": commit.snapshot.generation,
        "folder": commit.folder,
        "time": entry.time,
        "size": commit.size,
        "finite": not commit.nonfinite,
        "nonfinite": commit.nonfinite,
        "in_lineage": entry.in_lineage,
    }
