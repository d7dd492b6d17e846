"""Tells whether a job that is open in its ledger still has hosts. All may have been killed."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import trio

from ftd.core import timing
from ftd.protocol.framing import Disconnected
from ftd.protocol.records import Member, View
from ftd.protocol.secure import Absent, SecureChannel
from ftd.store.base import HEARTBEAT_KEY, KEY_NAME, Store
from ftd.store.ledger import Ledger
from ftd.tasks import for_each

CALL_S = 1
CALLS_AT_ONCE = 32
TAKEOVER_S = 2  # beyond the lease, for a spare of the earlier run to take it over


async def is_alive(store: Store, view: View | None, say: Callable[[str], None]) -> bool:
    """Whether a member answers, or the ledger or the heartbeat moves within a takeover lease.

    `view` is None if the ledger is gone.
    """
    began, heartbeat = trio.current_time(), await store.get(HEARTBEAT_KEY)
    members = view.generation.members if view and view.generation else ()
    answers = await ping_members(members, await store.get(KEY_NAME) or b"")
    if any(answers):
        return True
    name = view.state.name if view else store.location
    say(f"no host of {name} answers; making sure that it is over")
    all_refused = len(answers) == len(members)
    lease = timing.TAKEOVER_LEASE_REFUSED_S if all_refused else timing.TAKEOVER_LEASE_S
    ledger = Ledger(store)
    ledger.view = view
    while trio.current_time() - began < lease + TAKEOVER_S:
        await trio.sleep(timing.POLL_S)
        if await ledger.refresh() != view or await store.get(HEARTBEAT_KEY) != heartbeat:
            return True
    return False


async def ping_members(members: Sequence[Member], key: bytes) -> list[bool]:
    """Returns True for a member that answers, False for one that is gone, and nothing if silent."""
    answers: list[bool] = []

    async def ping(member: Member) -> None:
        with suppress(Disconnected), trio.move_on_after(CALL_S):
            try:
                with await SecureChannel.connect(member.address, key, member.nonce):
                    answers.append(True)
                    calling.cancel()
            except Absent:
                answers.append(False)

    with trio.move_on_after(timing.TAKEOVER_LEASE_REFUSED_S) as calling:
        await for_each(members, ping, at_once=CALLS_AT_ONCE)
    return answers
