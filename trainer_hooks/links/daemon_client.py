"""The trainer's end of the daemon's socket: progress goes out, and orders come in."""

import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from msgspec.structs import replace

from ftd.core.checkpoint.boundary import BarrierHold, BoundaryAction
from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.control import TrainerHello
from ftd.protocol.framing import Disconnected
from ftd.protocol.job.in_place import Park
from ftd.protocol.job.progress import Progress, TrainerOrders
from ftd.protocol.trainer import Contact
from trainer_hooks.monitoring.stall_sampler import StallSampler

REPORT_EVERY_S = 0.1
FIRST_ORDERS_S = 2.0
REPEAT_S = 1.0
_EACH_STEP = ("step", "step_s", "snapshot_s", "begun", "taken", "stride")


class DaemonClient:
    """Reports this rank's progress to the daemon, and holds the rank at a step barrier.

    A side thread does the talking and reconnects, so the training loop waits for the daemon only at
    a barrier. The same thread runs the stall sampler.
    """

    def __init__(
        self,
        contact: Contact,
        progress: Progress,
        sampler: StallSampler,
        on_park: Callable[[], None] = lambda: None,
    ) -> None:
        self.orders = TrainerOrders()
        self.park: Park | None = None  # the last such order, which a new coordinator may yet lack
        self._on_park, self._is_closed = on_park, False
        self._contact, self._sampler = contact, sampler
        self._changed = threading.Condition()
        self._progress = progress
        self._sent: Progress | None = None
        self._sent_at = 0.0
        self._hold = BarrierHold(progress.step, time.monotonic())
        self._ordered = False
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        threading.Thread(target=self._stay_connected, name="ftd-daemon", daemon=True).start()

    def await_orders(self) -> None:
        """Waits briefly for the daemon's first orders.

        A flush may have begun while this rank was starting, and counts on it not to train.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._ordered, FIRST_ORDERS_S)

    def await_comparison(self, timeout: float) -> None:
        """Waits until the ranks have been compared, and so know what each must save for itself."""

        def is_over() -> bool:
            return self.orders.known_differences is None or self.orders.known_differences.compared

        with self._changed:
            self._changed.wait_for(is_over, timeout)

    @property
    def is_daemon_too_old(self) -> bool:
        return self._ordered and self.orders.known_differences is None

    @property
    def is_daemon_too_old_for_heartbeats(self) -> bool:
        return self._ordered and not self.orders.serves_heartbeats

    def report(self, *, urgent: bool = False, **changes: Any) -> None:
        """Updates fields of the progress. An `urgent` change wakes the side thread to send it."""
        with self._changed:
            self._progress = replace(self._progress, **changes)
            if urgent and not self._is_closed:
                os.eventfd_write(self._wake, 1)

    def send_now(self, timeout: float = 0.2) -> None:
        """Sends the progress now and waits for that, as the trainer may be about to end."""
        self.report(urgent=True)
        with self._changed:
            self._changed.wait_for(lambda: self._sent == self._progress, timeout)

    def stop(self) -> None:
        """Asks the coordinator to end the loop on all ranks, for `run.stop()`."""
        with self._changed:
            if not self._hold.stopping:
                self._hold.stopping = True
                self.report(urgent=True, stop_at=self._hold.boundary)

    def arrive(
        self, step: int, flushed: bool, savable: bool, unless: Callable[[], object] = lambda: False
    ) -> BoundaryAction | None:
        """Waits at a boundary while a barrier holds the rank, and returns what to do next.

        It returns None if `unless` becomes true first.
        """
        with self._changed:
            while (action := self._hold.arrive(step, flushed, time.monotonic(), savable)) is None:
                if unless():
                    return None
                self._changed.wait(0.5)
            self._progress = replace(self._progress, begun=self._hold.boundary)
            return action

    def wait_for(self, condition: Callable[[], object]) -> None:
        """Tests the condition at each new order, and at each call of `wake`."""
        with self._changed:
            self._changed.wait_for(condition)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        """Ends the side thread. No order is obeyed after this, and nothing more is sent."""
        with self._changed:
            self.report(urgent=True)
            self._is_closed = True

    def beat(self, step: int) -> BoundaryAction:
        """Like `arrive`, for a call of `heartbeat()`."""
        with self._changed:
            while (action := self._hold.beat(step, time.monotonic())) is None:
                self._changed.wait(0.5)
            return action

    def _obey(self, orders: TrainerOrders) -> None:
        with self._changed:
            if self._hold.obey(orders.barrier) and orders.barrier:
                self.report(barrier_id=orders.barrier.id, barrier_at=self._hold.boundary)
            if orders.park is not None and not self._is_closed:
                self.park = orders.park
                self._on_park()
            self.orders, self._ordered = orders, True
            self._changed.notify_all()

    def _stay_connected(self) -> None:
        address = self._contact.daemon_socket
        while not self._is_closed:
            with suppress(Disconnected), closing(BlockingChannel.connect(address)) as channel:
                self._exchange(channel)
            with self._changed:
                self._hold.orphan(time.monotonic())
                self._sent = None
            time.sleep(REPORT_EVERY_S)
        with self._changed:
            os.close(self._wake)

    def _should_send(self, progress: Progress) -> bool:
        """Whether a change of progress is worth a message.

        A host's ranks step together, so local rank 0 reports each step for all of them.
        """
        sent = self._sent
        if sent is None or self._contact.local_rank == 0:
            return True
        if not sent.snapshot_s and sent.resumed_at is None:
            return True
        steady = replace(progress, **{name: getattr(sent, name) for name in _EACH_STEP})
        # Repeated now and then, as the daemon must learn of a snapshot that this rank missed.
        return steady != sent or time.monotonic() - self._sent_at >= REPEAT_S

    def _exchange(self, channel: BlockingChannel) -> None:
        """Sends progress and takes orders until the connection breaks."""
        contact = self._contact
        channel.send(TrainerHello(contact.launcher, contact.generation, contact.local_rank))
        poller = select.poll()
        poller.register(channel.socket, select.POLLIN)
        poller.register(self._wake, select.POLLIN)
        woken = True
        while not self._is_closed:
            if seen := self._sampler.poll(self._progress):
                self.report(**seen)
            if (progress := self._progress) != self._sent and (
                woken or self._should_send(progress)
            ):
                channel.send(progress)
                with self._changed:
                    self._sent, self._sent_at = progress, time.monotonic()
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
