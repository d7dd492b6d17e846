"""The trainer's end of the launcher's socket, once the state is restored."""

import os
import threading
import time
from collections.abc import Callable

from ftd.core.checkpoint.boundary import SnapshotNeed
from ftd.core.checkpoint.slots import capacity
from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.failures import describe
from ftd.protocol.framing import Disconnected
from ftd.protocol.snapshots import Contents, SnapshotId
from ftd.protocol.trainer import (
    Contact,
    Denied,
    Freeze,
    Lease,
    Leased,
    Offer,
    Quit,
    Rescue,
    Resume,
    Sealed,
    Vetoed,
)
from trainer_hooks.links.restore_source import Refusal
from trainer_hooks.state import Buffer, Rescued, Snapshotter, TornCapture
from trainer_hooks.state.interface import Notify
from trainer_hooks.state.tensors.devices import numa_node

SEAL_S = 1.0  # at least, for the copies of a snapshot that a rescue finds under way
_Order = Leased | Denied | Freeze | Rescue | Quit | Resume


class LauncherClient:
    """Writes snapshots into buffers that the launcher leases out, and obeys its orders.

    The training thread calls `snapshot`. A listener thread takes leases, and orders to freeze,
    rescue and quit. A short-lived thread seals each snapshot: it waits for the copies, and reports
    them.
    """

    def __init__(
        self,
        channel: BlockingChannel,
        contact: Contact,
        snapshotter: Snapshotter,
        notify: Notify,
        on_quit: Callable[[float], None],
        is_stuck: Callable[[float], bool],
        on_resume: Callable[[], None],
        buffers: dict[int, Buffer],
    ) -> None:
        """`is_stuck` says, given the seconds waited, if the step will not reach its boundary.

        `buffers` are those that are mapped, by slot. They outlive a generation, as pinning is slow.
        """
        self.resume: tuple[Resume, int | None] | None = None  # with the TCPStore's socket
        self.in_error = False  # the training thread is waiting after an exception
        self.released = threading.Event()  # the launcher has no more use for this rank's state
        self.state_bytes = 0  # at the first snapshot
        self.dropped: list[SnapshotId] = []  # taken but void, for the training thread to pop
        self._channel, self._contact = channel, contact
        self._snapshotter, self._on_quit = snapshotter, on_quit
        self._notify, self._is_stuck, self._on_resume = notify, is_stuck, on_resume
        self._numa_node = numa_node(snapshotter.device)
        self._own_bytes = 0  # of the last snapshot, in this rank's own files
        self._size = self._capacity = 0  # of the last snapshot, and of the slots to ask for
        self._slowest_s = 0.0  # of the snapshots so far
        # Held while a buffer is being filled, which keeps a freeze from interleaving with it.
        self._changed = threading.Condition()
        self._buffers = buffers
        self._lease: int | None = None
        self._asked = self._sealing = self._frozen = False
        self._problem: Exception | None = None
        self._rescued: Rescued | None = None
        self._listener = threading.Thread(target=self._listen, name="ftd-launcher", daemon=True)
        self._listener.start()

    def snapshot(
        self, snapshot: SnapshotId, need: SnapshotNeed, longest_step_s: float
    ) -> float | None:
        """Takes a snapshot. Returns how long it blocked training, or None if no buffer came."""
        with self._changed:
            began = time.perf_counter()
            capture = self._snapshotter.prepare()
            waiting_since = time.perf_counter()
            size, self.state_bytes = capture.nbytes, self.state_bytes or capture.state_bytes
            self._size, self._capacity = size, capacity(self._capacity, size, self._size)
            self._own_bytes = capture.own_bytes
            outgrown = self._lease is not None and self._buffers[self._lease].size < size
            patience = need.patience(size, longest_step_s, outgrown)
            if not self._changed.wait_for(lambda: self._has_lease(size), patience):
                return None
            waited = time.perf_counter() - waiting_since
            assert self._lease is not None
            slot, self._lease = self._lease, None
            finish = capture.write(self._buffers[slot], snapshot.final)
            self._sealing = True
            blocked = time.perf_counter() - began - waited
        # On CUDA the copies are still running.
        threading.Thread(
            target=self._seal,
            args=(slot, snapshot, finish, began + waited),
            name="ftd-seal",
            daemon=True,
        ).start()
        return blocked

    def _has_lease(self, size: int) -> bool:
        """Whether a buffer of `size` is ready to be written. If none is leased, asks for one."""
        if self._problem is not None:
            raise self._problem
        if self._frozen or self._sealing:
            return False
        if self._lease is not None and self._buffers[self._lease].size >= size:
            return True
        self._ask()
        return False

    def _ask(self) -> None:
        if not self._asked:
            self._asked, self._lease = True, None
            pinned = self._snapshotter.copier.pinned_bytes
            self._channel.send(Lease(self._capacity, self._numa_node, pinned, self._own_bytes))

    def _seal(
        self, slot: int, id: SnapshotId, finish: Callable[[], Contents], began: float
    ) -> None:
        """Waits for a snapshot's copies, and hands its buffer back to the launcher."""
        try:
            try:
                contents = finish()
            except TornCapture as reason:
                self.dropped.append(id)
                self._notify("deferred", str(reason))
            else:
                self._slowest_s = max(self._slowest_s, took_s := time.perf_counter() - began)
                self._channel.send(Sealed(slot, id, contents, took_s))
            with self._changed:
                if not (id.final or self._frozen):
                    self._ask()  # so that the next buffer is ready before it is needed
        except Exception as error:
            self._problem = error
        finally:
            with self._changed:
                self._sealing = False
                self._changed.notify_all()

    def await_seal(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._sealing, timeout)
        if self._problem is not None:
            raise self._problem

    def disconnect(self) -> None:
        self._on_quit = lambda within_s: None
        self._channel.close()
        self._listener.join(timeout=60)

    def close(self) -> None:
        self.disconnect()
        with self._changed:
            while self._buffers and not self._listener.is_alive():
                self._buffers.popitem()[1].close()

    def _listen(self) -> None:
        try:
            while True:
                message = self._channel.receive(_Order)
                try:
                    self._obey(message)
                except Disconnected:
                    raise
                except Exception as error:
                    self._channel.send(describe(error))
                    self._give_up(error)
        except Disconnected as error:
            self._give_up(RuntimeError(f"lost the launcher: {error}"))
        finally:
            self.released.set()

    def _give_up(self, error: Exception) -> None:
        """Keeps the first error, for the training thread to raise at its next snapshot."""
        with self._changed:
            self._problem = self._problem or error
            self._changed.notify_all()

    def _obey(self, message: _Order) -> None:
        match message:
            case Leased():
                self._map(message)
                with self._changed:
                    self._asked, self._lease = False, message.slot
                    self._changed.notify_all()
            case Denied():
                self._give_up(Refusal(message))
            case Freeze(patience_s):
                self._channel.send(self._freeze(patience_s))
            case Rescue(share, leased):
                assert self._rescued is not None
                contents = self._rescued.write(share, self._map(leased))
                snapshot = SnapshotId(self._rescued.step, self._contact.generation, final=True)
                self._channel.send(
                    Sealed(leased.slot, snapshot, contents) if contents else Vetoed()
                )
            case Quit(within_s):
                self._on_quit(within_s)
            case Resume():
                listener = self._channel.descriptor() if message.serves_store else None
                self.resume = message, listener
                self._on_resume()

    def _map(self, leased: Leased) -> Buffer:
        """Maps a leased buffer unless it is mapped, and unmaps those that the launcher freed."""
        descriptor = self._channel.descriptor()
        for slot in self._buffers.keys() - {leased.slot, *leased.live}:
            self._buffers.pop(slot).close()
        if leased.slot in self._buffers:
            os.close(descriptor)
        else:
            self._buffers[leased.slot] = Buffer(descriptor, leased.size)
        return self._buffers[leased.slot]

    def _freeze(self, patience_s: float) -> Offer:
        """Stops training for good, and returns the offer of a step that can be rescued, if any."""
        with self._changed:
            self._frozen = True
            # On a dead device a copy never ends, and its buffer is not ours to give.
            if not self._changed.wait_for(lambda: not self._sealing, SEAL_S + self._slowest_s):
                return Offer(None, writing=True)
        if self._snapshotter.can_rescue:
            self._rescued = self._snapshotter.freeze(
                patience_s, lambda waited_s: self.in_error or self._is_stuck(waited_s)
            )
        if self._rescued is None:
            return Offer(None)
        sizes = map(self._rescued.nbytes, range(self._contact.local_world_size))
        return Offer(self._rescued.step, tuple(sizes))
