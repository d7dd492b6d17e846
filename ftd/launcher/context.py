"""What the launcher's parts share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ftd.cell import Cell
from ftd.launcher.control.peer_links import PeerLinks
from ftd.launcher.notices import NoticeQueue
from ftd.launcher.processes.forkserver_client import ForkServerClient
from ftd.launcher.processes.script import Placement, UserScript
from ftd.launcher.snapshots.buffers import Buffers
from ftd.launcher.snapshots.key_digests import KeyDigestCache
from ftd.launcher.torchrun.logs import Logs
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.launcher import Orders
from ftd.protocol.records import Member, Settings, View
from ftd.store.base import Store


@dataclass(frozen=True)
class LauncherContext:
    me: Member
    settings: Settings
    script: UserScript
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
    audits: KeyDigestCache
    notices: NoticeQueue
    links: PeerLinks
    processes: ForkServerClient
    say: Callable[[str], None]

    def update_facts(self, **changes: Any) -> None:
        self.facts.set(replace(self.facts.value, **changes))
