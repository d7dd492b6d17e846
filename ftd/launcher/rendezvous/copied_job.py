"""Keeps a host that was started on a copy of a running job's folder away from the original.

A copy has the original's key, UUID and addresses, and one store may have a different path on each
host. What a copy lacks is a heartbeat: its members write theirs elsewhere.
"""

from collections.abc import Callable
from contextlib import suppress

import trio

from ftd.core import timing
from ftd.errors import FtdError
from ftd.launcher.rendezvous.abandoned import ping_members
from ftd.protocol.job.peers import PeerMessage, Push, Report
from ftd.protocol.records import Generation, Member, View
from ftd.store.base import HEARTBEAT_KEY, Store, StoreError
from ftd.tasks import Cell, alongside

LOOKS_PER_BEAT = 10


class CopiedJobGuard:
    """Filters this host's messages until the running job is seen to write to this very store."""

    def __init__(
        self,
        store: Store,
        view: Cell[View],
        key: bytes,
        send: Callable[[Member, PeerMessage], None],
    ) -> None:
        self._store, self._view, self._key, self._send = store, view, key, send
        found = view.value
        self._number = found.state.generation
        is_open = found.state.status == "open"
        # The job's members, until their heartbeat has shown in this store.
        self._unverified = found.generation.members if found.generation and is_open else ()
        self._withheld: tuple[Member, Report] | None = None
        self._looks = 0  # at the heartbeat, that the store answered

    def send(self, to: Member, message: PeerMessage) -> None:
        """Sends, but holds back what would change an unverified job: a join or a takeover."""
        if self._unverified:
            if isinstance(message, Report) and message.generation == self._number:
                self._withheld = to, message
                return
            body = message.head.body if isinstance(message, Push) else None
            if isinstance(body, Generation) and body.opens and to in self._unverified:
                return
        self._send(to, message)

    async def verify(self) -> None:
        """Raises if the members keep answering for a lease, yet write no heartbeat here."""
        if not self._unverified:
            return
        async with alongside(self._refuse_a_copy):
            await self._watch_heartbeat()

    async def _watch_heartbeat(self) -> None:
        authors = {member.nonce.encode() for member in self._unverified}
        last, pause = b"", timing.HEARTBEAT_S / LOOKS_PER_BEAT
        slow_at = trio.current_time() + 2 * timing.HEARTBEAT_S
        while self._view.value.state.generation == self._number:
            with suppress(StoreError):
                beat = await self._store.get(HEARTBEAT_KEY) or b""
                if self._looks and beat != last and beat.partition(b" ")[0] in authors:
                    self._unverified = ()
                    if self._withheld:
                        self._send(*self._withheld)
                    return
                last, self._looks = beat, self._looks + 1
            await trio.sleep(pause if trio.current_time() < slow_at else timing.POLL_S)

    async def _refuse_a_copy(self) -> None:
        # Counted, not timed, so that a pause of this host or of its store is no evidence.
        answered, name = 0, self._unverified[0].name
        while answered * timing.HEARTBEAT_S < timing.TAKEOVER_LEASE_S:
            looks = self._looks
            await trio.sleep(timing.HEARTBEAT_S)
            is_evidence = self._looks > looks and any(
                await ping_members(self._unverified, self._key)
            )
            answered = answered + 1 if is_evidence else 0
        raise FtdError(
            f"job {self._view.value.state.name} is running on {name}, but does "
            f"not write to {self._store.location}, which looks like a copy of its folder; to join "
            "the job, give its own --store and --rdzv-id, and to branch off, start a new "
            "--rdzv-id with --resume-from the path of a checkpoint's folder"
        )
