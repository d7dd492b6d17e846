"""From a job's store to its timeline."""

import time

import trio

from ftd.core import timing
from ftd.protocol.records import Record
from ftd.report.timeline import Timeline
from ftd.store.base import HEARTBEAT_KEY, Store
from ftd.store.concurrency import for_each
from ftd.store.ledger import READS_AT_ONCE, Ledger

RECORDS_HELD = 8 * READS_AT_ONCE
HEARTBEAT_WAIT_S = 3 * timing.HEARTBEAT


async def read_timeline(store: Store) -> Timeline | None:
    """None if there is no job in the store."""
    ledger = Ledger(store)
    if (view := await ledger.refresh()) is None:
        return None
    beats = view.state.status == "open" and await _has_heartbeat(store)
    now = time.time()
    head = (await ledger.refresh() or view).head
    timeline, batch = Timeline(), dict[int, Record]()

    async def fetch(seq: int) -> None:
        batch[seq] = await ledger.existing(seq)

    for first in range(0, head.seq + 1, RECORDS_HELD):
        numbers = range(first, min(first + RECORDS_HELD, head.seq + 1))
        await for_each(numbers, fetch, at_once=READS_AT_ONCE)
        for seq in numbers:
            timeline.add(batch.pop(seq))
    timeline.close(now if beats and head.state.status == "open" else None)
    return timeline


async def _has_heartbeat(store: Store) -> bool:
    """The ledger of a job whose hosts have all died looks like that of one that trains on."""
    first = await store.get(HEARTBEAT_KEY)
    deadline = trio.current_time() + HEARTBEAT_WAIT_S
    while trio.current_time() < deadline:
        await trio.sleep(timing.HEARTBEAT / 5)
        if await store.get(HEARTBEAT_KEY) != first:
            return True
    return False
