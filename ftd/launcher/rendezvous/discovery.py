"""Finding the job, for hosts that were given no `--rdzv-id`.

The runs of one command are the jobs NAME-1, NAME-2 and so on. A host joins the newest if that is
still running, and otherwise takes the next number, as its peers then do too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import trio

from ftd.core import timing
from ftd.errors import FtdError
from ftd.launcher.rendezvous.abandoned import is_alive
from ftd.launcher.rendezvous.endpoint import JobIdentity, ask_endpoint, check_same_store
from ftd.protocol.records import Address
from ftd.store.base import Store
from ftd.store.catalog import checkpoint_folders
from ftd.store.ledger import Ledger
from ftd.store.opening import join_location, open_store

OWN_ARGUMENTS_S = 5


@dataclass(frozen=True)
class CommandIdentity:
    prefix: str  # stands for the command, less the script's arguments
    name: str  # the prefix, and those arguments
    follows: bool  # in a static launch, node 0 opens the job


class JobDiscovery:
    def __init__(
        self, store: str, family: CommandIdentity, host: str, say: Callable[[str], None]
    ) -> None:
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
            mine = JobIdentity(family.name, "", root.location, self._host, family.prefix)
            if endpoint is not None and (theirs := await ask_endpoint(endpoint, mine)):
                await check_same_store(self._store, mine, theirs)
            await trio.sleep(timing.POLL_S)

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
            has_checkpoints = bool(await checkpoint_folders(store))
            view = await Ledger(store).refresh()
            if view is None and not has_checkpoints:
                return "absent"
            if view is not None and view.state.status == "new":
                return "new"
            may_run = view is None or view.state.status == "open"
            if may_run and await is_alive(store, view, self._say):
                return "running"
        return "over"
