"""The ledger in a store: numbered records, each written with create-if-absent."""

import secrets
import time
from collections.abc import Callable

import msgspec
import trio

from ftd.core.ledger import extend
from ftd.protocol.records import LEDGER_FORMAT, Body, Generation, Record, View
from ftd.store.base import Store, StoreError
from ftd.store.concurrency import for_each

READS_AT_ONCE = 16


class _AnyFormat(msgspec.Struct):
    format: int


def record_key(seq: int) -> str:
    return f"ledger/{seq:012d}.json"


class Ledger:
    def __init__(self, store: Store, on_news: Callable[[View], None] = lambda view: None) -> None:
        self.view: View | None = None
        self.on_news = on_news
        self._store = store
        self._appending = trio.Lock()

    async def read(self, seq: int) -> Record | None:
        data = await self._store.get(record_key(seq))
        return None if data is None else self._decode(data, seq)

    def _decode(self, data: bytes, seq: int) -> Record:
        where = f"{self._store.location}/{record_key(seq)}"
        try:
            version = msgspec.json.decode(data, type=_AnyFormat).format
            if version > LEDGER_FORMAT:
                raise StoreError(
                    f"{where} has format {version}, and this ftd reads up to {LEDGER_FORMAT}. "
                    "Upgrade ftd."
                )
            record = msgspec.json.decode(data, type=Record)
            if record.seq != seq:
                raise ValueError(f"it says that it is record {record.seq}")
        except (msgspec.DecodeError, ValueError) as error:
            raise StoreError(
                f"{where} is damaged ({error}). Restore it from a backup, or start a job "
                "under a new id with --resume-from one of this job's checkpoint folders."
            ) from None
        return record

    async def existing(self, seq: int) -> Record:
        record = await self.read(seq)
        if record is None:
            raise StoreError(f"{self._store.location}/{record_key(seq)} is missing.")
        return record

    async def refresh(self) -> View | None:
        """Finds the newest record by galloping, so n new ones cost about 2 log n reads."""
        known = self.view.head.seq if self.view else -1
        newest, stride = None, 1
        while record := await self.read(known + stride):
            newest, known, stride = record, record.seq, stride * 2
        absent = known + stride
        while absent - known > 1:
            middle = (known + absent) // 2
            if record := await self.read(middle):
                newest, known = record, middle
            else:
                absent = middle
        if newest is not None:
            await self._catch_up(newest)
        return self.view

    async def _catch_up(self, head: Record) -> None:
        if not self.adopt(head, None):
            body = (await self.existing(head.state.generation_seq)).body
            self.adopt(head, body if isinstance(body, Generation) else None)

    def adopt(self, head: Record, generation: Generation | None) -> bool:
        """Takes a record that was read or pushed. False if its generation is still unknown."""
        if self.view is not None and head.seq <= self.view.head.seq:
            return True
        if isinstance(head.body, Generation):
            generation = head.body
        generation = generation or (self.view.generation if self.view else None)
        if (generation.number if generation else -1) != head.state.generation:
            return False
        self.view = View(head, generation)
        self.on_news(self.view)
        return True

    def _stamp(self) -> tuple[str, float]:
        """A new record's nonce and time."""
        return secrets.token_hex(8), time.time()

    async def append(self, after: int, body: Body, author: str) -> bool:
        """Writes record `after + 1`, unless somebody else has. Either way the view moves on."""
        async with self._appending:
            if (self.view.head.seq if self.view else -1) != after:
                return False
            view = extend(self.view, body, author, *self._stamp())
            key, failure = record_key(view.head.seq), None
            try:
                if await self._store.create(key, msgspec.json.encode(view.head) + b"\n"):
                    self.adopt(view.head, view.generation)
                    return True
            except StoreError as error:
                failure = error
            # The write may have landed with its reply lost, or a retry may have met it.
            winner = await self.read(view.head.seq)
            if winner is None:
                raise failure or StoreError(f"{self._store.location}/{key} is not readable yet.")
            await self._catch_up(winner)
            if winner.nonce != view.head.nonce:
                await self.refresh()
            return winner.nonce == view.head.nonce

    async def records(self) -> list[Record]:
        view = await self.refresh()
        found: dict[int, Record] = {}

        async def fetch(seq: int) -> None:
            found[seq] = await self.existing(seq)

        await for_each(range(view.head.seq + 1 if view else 0), fetch, at_once=READS_AT_ONCE)
        return [found[seq] for seq in sorted(found)]
