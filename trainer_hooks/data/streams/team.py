"""What the parts of one rank's pipeline share: its settings, workers, peers and voice."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ftd.protocol.console import say
from trainer_hooks.data.peers import Peers
from trainer_hooks.data.streams.order import Order
from trainer_hooks.data.streams.pool import Crew, Forget, Worker
from trainer_hooks.data.streams.sources import Source
from trainer_hooks.data.streams.spool import Spool
from trainer_hooks.data_source import Supervision


@dataclass(frozen=True)
class Settings:
    source: Source
    order: Order
    global_batch: int
    micro_batch: int | None
    drop_last: bool
    fixed_shape: bool
    options: Mapping[str, Any]


class Voice:
    """Says a thing about each subject once, on the group's first rank."""

    def __init__(self, peers: Peers) -> None:
        self.supervision = Supervision(say, lambda name: nullcontext(), nullcontext)
        self._peers = peers
        self._subjects: set[str] = set()

    def remark(self, subject: str, text: str) -> None:
        if subject not in self._subjects and self._peers.share.rank == 0:
            self._subjects.add(subject)
            self.supervision.notify(text)


class Team:
    """Starts this rank's workers. With `num_workers=0` there is one, inside the trainer."""

    def __init__(self, settings: Settings, peers: Peers, voice: Voice) -> None:
        self.settings, self.peers, self.voice, self.share = settings, peers, voice, peers.share
        self.processes: int = settings.options.get("num_workers", 0)
        self.spool = Spool() if self.processes else None
        crew = Crew(settings.source, settings.order, settings.options, self.spool)
        self.workers = [Worker(crew, number) for number in range(self.processes or 1)]

    def start_over(self) -> bool:
        """Has the workers drop their streams and samples. False if they have to be replaced."""
        if any(worker.is_broken for worker in self.workers):
            return False
        try:
            for pending in [worker.submit(Forget()) for worker in self.workers]:
                pending.result()
        except Exception:  # of a task that was read ahead; it recurs if the task is still needed
            return False
        if self.spool:
            self.spool.clear()
        self.share = self.peers.share
        return True

    def discard(self, samples: list[Any]) -> None:
        """Frees samples that no worker will collate."""
        if self.spool:
            self.spool.discard(samples)

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
