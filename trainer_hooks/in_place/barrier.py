"""The commit barrier, on TCP connections of its own.

In round k each rank sends to the rank 2**k after it, and hears from the one 2**k before it. After
log2(size) rounds it has heard of everybody. That takes a fraction of any collective of gloo's, as
no other thread is involved, and no order holds between it and the script's collectives.
"""

import secrets
import socket
import struct
import threading
from contextlib import suppress
from datetime import timedelta
from functools import cache

import msgspec
import torch.distributed as dist

from trainer_hooks.in_place import internals, sockets
from trainer_hooks.in_place.communicator import Communicator, Link
from trainer_hooks.in_place.stores import ScriptRendezvous, receive

_EXTREMES = struct.Struct("!QQ")  # the least and the greatest token so far
_GREETING = struct.Struct("!16sB")  # the listener's secret, and the round


class Barrier(Communicator):
    def __init__(self, link: Link) -> None:
        self._rounds = range((len(link.ranks) - 1).bit_length())
        self._to: dict[int, socket.socket] = {}
        self._from: dict[int, socket.socket] = {}
        self._sockets: list[socket.socket] = []
        self._in_use = threading.Lock()
        super().__init__(link)

    def agree(self, token: int) -> bool | None:
        """Waits for every rank. Returns whether all gave this token, or None if it has failed."""
        if not self.await_peers():
            return None
        least = most = token % 2**64
        try:
            with self._in_use:
                for number in self._rounds:
                    self._to[number].sendall(_EXTREMES.pack(least, most), socket.MSG_NOSIGNAL)
                    heard = _EXTREMES.unpack(receive(self._from[number], _EXTREMES.size))
                    least, most = min(least, heard[0]), max(most, heard[1])
        except BaseException as error:  # a signal handler's too, which leaves the rounds askew
            self.fail(f"the commit barrier failed: {error}")
            if isinstance(error, OSError):
                return None
            raise
        return least == most

    def close(self, reason: str) -> None:
        super().close(reason)
        sockets.shut(list(self._sockets), socket.SHUT_RDWR)

    def _live(self) -> None:
        try:
            self._connect()
        except Exception as error:
            self._note_problem(error)
        self._ready.set()
        self.link.store.hang_up()
        self._closed.wait()
        sockets.shut(self._sockets, socket.SHUT_RDWR)
        with self._in_use:
            while self._sockets:
                self._sockets.pop().close()
        self.released.set()

    def _connect(self) -> None:
        _, ranks, rank, store, _ = self.link
        host, secret = _own_host(), secrets.token_bytes(16)
        listener = self._keep(socket.socket(_family(host)))
        listener.bind((host, 0))
        listener.listen()
        store.set(str(rank), msgspec.msgpack.encode((host, listener.getsockname()[1], secret)))
        for number in self._rounds:
            published = store.get(str((rank + 2**number) % len(ranks)))
            host, port, theirs = msgspec.msgpack.decode(published, type=tuple[str, int, bytes])
            self._to[number] = connection = self._keep(socket.socket(_family(host)))
            connection.connect((host, port))
            connection.sendall(_GREETING.pack(theirs, number), socket.MSG_NOSIGNAL)
        while len(self._from) < len(self._rounds):
            connection = self._keep(listener.accept()[0])
            with suppress(OSError):  # a stranger, such as a port scanner
                said, number = _GREETING.unpack(receive(connection, _GREETING.size))
                if secrets.compare_digest(said, secret):
                    self._from[number] = connection
                    continue
            self._drop(connection)
        self._drop(listener)

    def _keep(self, each: socket.socket) -> socket.socket:
        self._sockets.append(each)
        if self.failure:
            raise ConnectionAbortedError(self.failure)
        each.settimeout(self.link.request.timeout.total_seconds())
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return each

    def _drop(self, each: socket.socket) -> None:
        self._sockets.remove(each)
        each.close()


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@cache
def _own_host() -> str:
    """Returns the address that gloo would listen at, by asking a group of one."""
    timeout = timedelta(minutes=1)
    store = ScriptRendezvous(internals.transports.HashStore(), "", timeout)
    dist.ProcessGroupGloo(store, 0, 1, timeout)
    return internals.transports.gloo_listener(next(iter(store.written.values())))[0]
