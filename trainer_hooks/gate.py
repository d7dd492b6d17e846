"""The trainer's end of the daemon's socket: progress goes out, and orders to halt come in.

A side thread does the talking, so the training loop never waits on the daemon unless held.
"""

import enum
import os
import select
import threading
import time
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.control import TrainerHello
from ftd.protocol.framing import Disconnected
from ftd.protocol.job import Halt, Progress, TrainerOrders
from ftd.protocol.trainer import Contact
from trainer_hooks.witness import Witness

REPORT_EVERY_S = 0.1
FIRST_ORDERS_S = 2.0
HOLD_WITHOUT_DAEMON_S = 10.0


class Verdict(enum.Enum):
    GO = enum.auto()
    FLUSH = enum.auto()
    END_LOOP = enum.auto()


class Gate:
    def __init__(self, contact: Contact, progress: Progress, witness: Witness) -> None:
        self.period: int | None = None
        self._contact, self._witness = contact, witness
        self._changed = threading.Condition()
        self._progress = progress
        self._sent: Progress | None = None
        self._boundary = progress.step  # the first that this rank has not passed
        self._halt: Halt | None = None
        self._ordered = False
        self._orphaned_at: float | None = time.monotonic()  # since when there have been no orders
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        threading.Thread(target=self._keep_in_touch, name="ftd-daemon", daemon=True).start()

    def await_orders(self) -> None:
        """A flush may have begun while this rank was starting, counting on it not to train."""
        with self._changed:
            self._changed.wait_for(lambda: self._ordered, FIRST_ORDERS_S)

    def report(self, *, urgent: bool = False, **changes: Any) -> None:
        with self._changed:
            self._progress = replace(self._progress, **changes)
        if urgent:
            os.eventfd_write(self._wake, 1)

    def deliver(self, timeout: float = 0.2) -> None:
        """Sends the progress now, as the trainer may be about to end."""
        os.eventfd_write(self._wake, 1)
        with self._changed:
            self._changed.wait_for(lambda: self._sent == self._progress, timeout)

    def stop(self) -> None:
        with self._changed:
            if self._progress.stop_at is None:
                self.report(urgent=True, stop_at=self._boundary)

    def arrive(self, step: int, flushed: bool) -> Verdict:
        """Waits at the boundary for as long as the rank is held there."""
        with self._changed:
            while (verdict := self._verdict(step, flushed)) is None:
                self._changed.wait(0.5)
            if verdict is Verdict.GO:
                self._boundary = step + 1
            return verdict

    def _verdict(self, step: int, flushed: bool) -> Verdict | None:
        halt, stopping = self._halt, self._progress.stop_at is not None
        if halt is not None and halt.at is not None:
            if step < halt.at:
                return Verdict.GO
            if step == halt.at and halt.ends_loop:
                return Verdict.END_LOOP
            if step == halt.at and not flushed and not stopping:
                return Verdict.FLUSH
        if self._orphaned_at and time.monotonic() - self._orphaned_at > HOLD_WITHOUT_DAEMON_S:
            self._halt = None
            return Verdict.GO
        return None if halt is not None or stopping else Verdict.GO

    def _obey(self, orders: TrainerOrders) -> None:
        with self._changed:
            if orders.halt is not None and orders.halt.id != (self._halt and self._halt.id):
                self.report(halt_id=orders.halt.id, halt_at=self._boundary)
            self.period, self._halt = orders.period, orders.halt
            self._ordered, self._orphaned_at = True, None
            self._changed.notify_all()

    def _keep_in_touch(self) -> None:
        while True:
            with suppress(Disconnected):
                channel = BlockingChannel.connect(self._contact.daemon_socket)
                try:
                    self._converse(channel)
                finally:
                    channel.close()
            with self._changed:
                self._orphaned_at, self._sent = self._orphaned_at or time.monotonic(), None
            time.sleep(REPORT_EVERY_S)

    def _is_news(self, progress: Progress) -> bool:
        """A host's ranks step together, so its first tells the daemon of each step for all."""
        sent = self._sent
        if sent is None or self._contact.local_rank == 0 or not sent.snapshot_s:
            return True
        return (
            replace(progress, step=sent.step, step_s=sent.step_s, snapshot_s=sent.snapshot_s)
            != sent
        )

    def _converse(self, channel: BlockingChannel) -> None:
        contact = self._contact
        channel.send(TrainerHello(contact.launcher, contact.generation, contact.local_rank))
        poller = select.poll()
        poller.register(channel.socket, select.POLLIN)
        poller.register(self._wake, select.POLLIN)
        woken = True
        while True:
            if seen := self._witness.look(self._progress):
                self.report(**seen)
            if (progress := self._progress) != self._sent and (woken or self._is_news(progress)):
                channel.send(progress)
                with self._changed:
                    self._sent = progress
                    self._changed.notify_all()
            woken = False
            for descriptor, _ in poller.poll(REPORT_EVERY_S * 1000):
                if descriptor == self._wake:
                    woken = True
                    os.eventfd_read(self._wake)
                else:
                    channel.fill()
            while (orders := channel.take(TrainerOrders)) is not None:
                self._obey(orders)
