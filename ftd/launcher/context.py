"""What the launcher's parts share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ftd.cell import Cell
from ftd.launcher.control.peer_links import Links
from ftd.launcher.notices import Notices
from ftd.launcher.processes.forkserver_client import Processes
from ftd.launcher.processes.script import Placement, Script
from ftd.launcher.snapshots.buffers import Buffers
from ftd.launcher.snapshots.key_digests import Audits
from ftd.launcher.torchrun.logs import Logs
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.launcher import Orders
from ftd.protocol.records import Member, Settings, View
from ftd.store.base import Store


@dataclass(frozen=True)
class Host:
    me: Member
    settings: Settings
    script: Script
    placement: Placement
    logs: Logs
    signals: tuple[str, ...]  # that ask this host to leave
    shutdown_timeout: float | None
    daemon_socket: str
    trainer_socket: str
    scratch: str
    facts: Cell[HostFacts]
    orders: Cell[Orders]
    view: Cell[View]
    store: Store
    buffers: Buffers
    audits: Audits
    notices: Notices
    links: Links
    processes: Processes
    say: Callable[[str], None]

    def note(self, **changes: Any) -> None:
        self.facts.set(replace(self.facts.value, **changes))
