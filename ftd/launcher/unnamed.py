"""Finding the job, for hosts that were given no `--rdzv-id`.

The runs of one command are the jobs NAME-1, NAME-2 and so on. A host joins the newest if that is
still running, and otherwise takes the next number, as its peers then do too.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import trio

from ftd.core import timing
from ftd.errors import FtdError
from ftd.launcher.endpoint import Identity, ask_endpoint, check_same_store
from ftd.protocol.framing import Disconnected
from ftd.protocol.records import Address, Member, View
from ftd.protocol.secure import Absent, SecureChannel
from ftd.store.base import HEARTBEAT_KEY, Store
from ftd.store.concurrency import for_each
from ftd.store.ledger import Ledger
from ftd.store.opening import join_location, open_store

KEY_NAME = "key"
CALL_S = 1
CALLS_AT_ONCE = 32
TAKEOVER_S = 2  # beyond the lease, for a spare of the earlier run to take it over
OWN_ARGUMENTS_S = 5


@dataclass(frozen=True)
class Family:
    prefix: str  # stands for the command, less the script's arguments
    name: str  # the prefix, and those arguments
    follows: bool  # in a static launch, node 0 opens the job


class Finder:
    def __init__(self, store: str, family: Family, host: str, say: Callable[[str], None]) -> None:
        self._store, self._family, self._host, self._say = store, family, host, say
        self._over: set[str] = set()

    async def find(self, endpoint: Address | None, patience: float) -> str:
        async with open_store(self._store) as root:
            if not self._family.follows:
                return (await self._current(self._family.name, await root.list("")))[0]
            with trio.move_on_after(patience):
                return await self._follow(root, endpoint)
        raise FtdError(
            f"node 0 has not opened the job in {patience:g} s; give all hosts one --store, and the "
            "same script, --master-addr and --master-port, or else the same --rdzv-id"
        )

    async def _follow(self, root: Store, endpoint: Address | None) -> str:
        """Hosts of a static launch may have their own arguments, but equal ones come first."""
        family, began, said = self._family, trio.current_time(), False
        while True:
            jobs, names = await root.list(""), [family.name]
            if is_late := trio.current_time() - began > OWN_ARGUMENTS_S:
                names += sorted({j.rpartition("-")[0] for j in jobs if j.startswith(family.prefix)})
            for name in names:
                job, state = await self._current(name, jobs)
                if state == "running" or (state == "new" and name == family.name):
                    return job
            if is_late and not said:
                said = True
                self._say(f"waiting for node 0 to open the job in {root.location}")
            mine = Identity(family.name, "", root.location, self._host, family.prefix)
            if endpoint is not None and (theirs := await ask_endpoint(endpoint, mine)):
                await check_same_store(self._store, mine, theirs)
            await trio.sleep(timing.POLL)

    async def _current(self, name: str, jobs: list[str]) -> tuple[str, str]:
        """The first run that is not over. A listing may be stale, so it is only where to begin."""
        numbers = (job.removeprefix(f"{name}-") for job in jobs if job.startswith(f"{name}-"))
        number = max((int(text) for text in numbers if text.isdecimal()), default=1)
        while True:
            if (job := f"{name}-{number}") not in self._over:
                if (state := await self._state(job)) != "over":
                    return job, state
                self._over.add(job)
            number += 1

    async def _state(self, job: str) -> Literal["absent", "new", "running", "over"]:
        async with open_store(join_location(self._store, job)) as store:
            ledger = Ledger(store)
            if (view := await ledger.refresh()) is None:
                return "absent"
            if view.state.status == "new":
                return "new"
            if view.state.status == "open" and await self._is_alive(store, ledger, view):
                return "running"
        return "over"

    async def _is_alive(self, store: Store, ledger: Ledger, view: View) -> bool:
        """A run whose hosts were all killed is still open in its ledger."""
        began, heartbeat = trio.current_time(), await store.get(HEARTBEAT_KEY)
        members = view.generation.members if view.generation else ()
        answers = await _call(members, await store.get(KEY_NAME) or b"")
        if any(answers):
            return True
        self._say(f"no host of {view.state.name} answers; making sure that it is over")
        lease = timing.LEASE_REFUSED if len(answers) == len(members) else timing.LEASE
        while trio.current_time() - began < lease + TAKEOVER_S:
            await trio.sleep(timing.POLL)
            if await ledger.refresh() != view or await store.get(HEARTBEAT_KEY) != heartbeat:
                return True
        return False


async def _call(members: tuple[Member, ...], key: bytes) -> list[bool]:
    """True for a member that answers, False for one that is gone, and nothing for a silent one."""
    answers: list[bool] = []

    async def call(member: Member) -> None:
        with suppress(Disconnected), trio.move_on_after(CALL_S):
            try:
                with await SecureChannel.connect(member.address, key, member.nonce):
                    answers.append(True)
                    calling.cancel()
            except Absent:
                answers.append(False)

    with trio.move_on_after(timing.LEASE_REFUSED) as calling:
        await for_each(members, call, at_once=CALLS_AT_ONCE)
    return answers
