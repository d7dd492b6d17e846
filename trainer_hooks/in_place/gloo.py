"""A gloo communicator that can be given up at any moment.

gloo works on private copies, and a result is copied out under the lock that `fence` takes. So
neither a thawed peer nor a late worker thread can reach the script's tensors, and ending the
connections is only a matter of freeing threads, descriptors and memory.
"""

import queue
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from ftd.protocol.failures import describe
from ftd.protocol.records import Address
from trainer_hooks.in_place import internals, sockets
from trainer_hooks.in_place.collectives import POINT_TO_POINT, Call
from trainer_hooks.in_place.communicator import Communicator, Link
from trainer_hooks.in_place.staging import Buffers, Staged
from trainer_hooks.in_place.works import Work

_RETRY_S = 0.05
_without_futures: set[str] = set()  # the methods whose Work has none


class Gloo(Communicator):
    def __init__(self, link: Link) -> None:
        self._lock = threading.Condition()
        self._pending: dict[Work, Staged] = {}
        self._busy = 0  # calls that gloo has not returned from, whether or not they are given up
        self._buffers, self._waiters = Buffers(), _Waiters()
        self._connections: sockets.Connections = {}
        super().__init__(link)

    def launch(self, call: Call, work: Work) -> None:
        self.await_peers()
        staged = Staged(call.collective, self._buffers)
        if not self._enter(work, staged):
            return
        if call.method == "monitored_barrier":  # which blocks
            self._waiters.run(partial(self._await, work, lambda: call.on(self._group)))
            return
        try:
            native = call.on(self._group, staged.copy_of)
        except Exception as error:
            self._leave(work, error)
            if work.error:
                raise
            return
        if call.collective.name in POINT_TO_POINT:
            # gloo notices their end only within `wait`, which the script may never call.
            with self._lock:
                self._busy -= 1
                self._lock.notify_all()
                if self._pending.pop(work, None):
                    work.before_wait = partial(self._await_message, work, staged, native)
        elif future := _future_of(call.method, native):
            future.add_done_callback(lambda done: self._await(work, done.value))
        else:
            self._waiters.run(partial(self._await, work, native.wait))

    def fence(self) -> bool:
        with self._lock:
            pending, self._pending = self._pending, {}
            self._lock.notify_all()
        for work in pending:
            work.end(self.failure)
        return True

    def finish(self) -> None:
        with self._lock:
            self._lock.wait_for(
                lambda: not self._pending, self.link.request.timeout.total_seconds()
            )

    def trim(self) -> None:
        self._buffers.trim()

    def _enter(self, work: Work, staged: Staged) -> bool:
        with self._lock:
            if not self.failure:
                self._pending[work] = staged
                self._busy += 1
                return True
        work.end(self.failure)
        return False

    def _await_message(self, work: Work, staged: Staged, native: Any) -> None:
        def wait() -> None:
            native.wait()
            if work.collective.name != "send":
                work.sender = internals.groups.sender_of(native)

        if self._enter(work, staged):
            self._waiters.run(partial(self._await, work, wait))

    def _await(self, work: Work, wait: Callable[[], object]) -> None:
        try:
            wait()
        except Exception as error:
            self._leave(work, error)
        else:
            self._leave(work, None)

    def _leave(self, work: Work, error: Exception | None) -> None:
        if error and not self.failure and _is_lost_peer(error):
            self.fail(str(error).partition("\n")[0])
        with self._lock:
            failure = self.failure
            if (staged := self._pending.pop(work, None)) and not (error or failure):
                try:
                    staged.deliver()
                except Exception as refusal:  # as of an output whose elements overlap
                    error = refusal
            self._busy -= 1
            self._lock.notify_all()
        if staged:
            work.end(failure, None if failure else error)

    def _live(self) -> None:
        connecting = threading.Thread(target=self._connect, name="ftd-connect", daemon=True)
        connecting.start()
        self._closed.wait()
        while connecting.join(_RETRY_S) or connecting.is_alive():  # type: ignore[func-returns-value]
            own, peers = self._listeners()
            for listener in own if peers else ():
                sockets.stand_in_for_peers(listener, len(self.link.ranks))
            self._cut(sockets.find(own, peers))
        self._cut(self._connections)
        with self._lock:
            self._lock.wait_for(lambda: not self._busy)  # at most until gloo's timeout
        self._waiters.stop()
        self._group = None
        self.backend = None  # last, as its destructor lets go of the GIL to join gloo's threads
        self._buffers = Buffers()
        self.released.set()

    def _connect(self) -> None:
        request, ranks, rank, store, _ = self.link
        try:
            self.backend = dist.ProcessGroupGloo(store, rank, len(ranks), request.timeout)
            self._group = internals.groups.group_around(self.backend, store, "cpu")
        except Exception as error:
            self._note_problem(error)
        self._ready.set()
        store.hang_up()
        if self.backend:
            # Now, since a peer's port may be another communicator's by the time this is closed.
            self._connections = sockets.find(*self._listeners())

    def _listeners(self) -> tuple[set[Address], set[Address]]:
        """Returns this rank's, of which there is one for each interface, and its peers'."""
        store = self.link.store
        own = set(map(internals.transports.gloo_listener, list(store.written.values())))
        return own, set(map(internals.transports.gloo_listener, list(store.read.values()))) - own

    def _cut(self, connections: sockets.Connections) -> None:
        found = sockets.reopen(connections)
        sockets.drain(found)
        # Only for reading at first: gloo would queue a write that fails, and never wake it.
        sockets.shut(found, socket.SHUT_RD)
        with self._lock:
            self._lock.wait_for(lambda: not self._busy, _RETRY_S)
        # Closing would not tell the peers, if a forked process has the descriptors too.
        sockets.shut(found, socket.SHUT_RDWR)
        for each in found:
            each.close()


def _future_of(method: str, native: Any) -> Any:
    if method not in _without_futures:
        try:
            return native.get_future()
        except RuntimeError:
            _without_futures.add(method)
    return None


def _is_lost_peer(error: Exception) -> bool:
    return "gloo/transport" in str(error) or describe(error).kind == "follow_on"


class _Waiters:
    """Threads that make gloo's blocking calls, so that the caller stays free to give up."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def run(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        if not self._idle.acquire(blocking=False):
            thread = threading.Thread(target=self._serve, name="ftd-waiter", daemon=True)
            thread.start()
            self._threads.append(thread)

    def stop(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task
            self._idle.release()
