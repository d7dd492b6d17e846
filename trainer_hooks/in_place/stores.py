"""The stores through which communicators find their peers. Another thread can end their waits."""

import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

from ftd.protocol.records import Address
from trainer_hooks.in_place import internals
from trainer_hooks.in_place.internals.transports import Store, TCPStore

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0005, 0.05
_DIAL_S = 1.0


class Rendezvous(Store):
    """One communicator's keys, with as much of a store's interface as gloo and NCCL use."""

    def __init__(self, prefix: str, timeout: timedelta) -> None:
        super().__init__()
        self._prefix, self._timeout_s = f"ftd/{prefix}/", timeout.total_seconds()
        self._is_cut = threading.Event()
        self.written: dict[str, bytes] = {}
        self.read: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self.written[key] = bytes(value)
        self._put(self._prefix + key, bytes(value))

    def get(self, key: str) -> bytes:
        if key not in self.read:
            self.read[key] = self.written.get(key) or self._fetch(self._prefix + key)
        return self.read[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        """NCCL's monitor asks whether a peer wants a dump of its state, which none does here."""
        return all(key in self.written or key in self.read for key in keys)

    def clone(self) -> "Rendezvous":
        return self

    def cut(self) -> None:
        """Makes every call fail from now on, including one that is waiting."""
        self._is_cut.set()

    def hang_up(self) -> None:
        """Frees what it holds until it is used again."""

    def _put(self, key: str, value: bytes) -> None:
        raise NotImplementedError

    def _fetch(self, key: str) -> bytes:
        raise NotImplementedError

    def _until(self, succeeds: Callable[[], bool]) -> None:
        deadline, pause = time.monotonic() + self._timeout_s, _FIRST_PAUSE_S
        while not self._is_cut.is_set():
            if succeeds():
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out after {self._timeout_s:g} s in the c10d store")
            self._is_cut.wait(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_S)
        raise ConnectionAbortedError("the wait in the c10d store was aborted")


class ScriptRendezvous(Rendezvous):
    """Through the store of `init_process_group`, of any kind. It polls, to hold no lock there."""

    def __init__(self, store: Store, prefix: str, timeout: timedelta) -> None:
        super().__init__(prefix, timeout)
        self._store: Any = store

    def _put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def _fetch(self, key: str) -> bytes:
        self._until(lambda: self._store.check([key]))
        return bytes(self._store.get(key))


class TcpRendezvous(Rendezvous):
    """A client of c10d's TCPStore.

    torch's own cannot be interrupted, looks up host names, and backs off for up to seconds.
    """

    def __init__(self, address: Address, prefix: str, timeout: timedelta) -> None:
        super().__init__(prefix, timeout)
        self._address = address
        self._socket: socket.socket | None = None

    def cut(self) -> None:
        super().cut()
        if connection := self._socket:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def hang_up(self) -> None:
        connection, self._socket = self._socket, None
        if connection:
            connection.close()

    def _put(self, key: str, value: bytes) -> None:
        self._send(bytes([internals.transports.STORE_SET]) + _key(key) + _sized(value))
        self._fetch(key)  # a set has no reply, and could be lost if this end closed first

    def _fetch(self, key: str) -> bytes:
        self._send(struct.pack("=BQ", internals.transports.STORE_WAIT, 1) + _key(key))
        self._receive(1)
        self._send(bytes([internals.transports.STORE_GET]) + _key(key))
        return self._receive(struct.unpack("=Q", self._receive(8))[0])

    def _dial(self) -> bool:
        try:
            self._socket = connection = socket.create_connection(self._address, _DIAL_S)
        except TimeoutError:
            return False
        connection.settimeout(self._timeout_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(internals.transports.STORE_GREETING)
        return not self._is_cut.is_set()

    def _send(self, data: bytes) -> None:
        if self._socket is None:
            self._until(self._dial)
        assert self._socket is not None
        self._socket.sendall(data)

    def _receive(self, size: int) -> bytes:
        assert self._socket is not None
        return receive(self._socket, size)


def receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError("connection closed by peer")
        data += more
    return data


def _sized(data: bytes) -> bytes:
    return struct.pack("=Q", len(data)) + data


def _key(key: str) -> bytes:
    return _sized((internals.transports.STORE_KEY_PREFIX + key).encode())


class LazyStore(Store):
    """A generation's TCPStore for the script's own use. It connects only if it is used."""

    def __init__(self, address: Address, timeout: timedelta) -> None:
        super().__init__()
        self._address, self._timeout = address, timeout

    @cached_property
    def client(self) -> Store:
        return TCPStore(*self._address, timeout=self._timeout)


def _forward(name: str) -> Callable[..., Any]:
    return lambda store, *arguments: getattr(store.client, name)(*arguments)


for _name in ("set", "get", "add", "compare_set", "delete_key", "num_keys", "check", "wait"):
    setattr(LazyStore, _name, _forward(_name))


class StoreServer(threading.Thread):
    """Serves a TCPStore on a listening socket, which it owns, until `stop` is set."""

    def __init__(self, address: Address, listener: int, fail: Callable[[str], None]) -> None:
        super().__init__(name="ftd-store", daemon=True)
        self._address, self._listener, self._fail = address, listener, fail
        self.stop = threading.Event()
        self.start()

    def run(self) -> None:
        try:
            # It serves at once, and may then be slow to connect to itself.
            server = TCPStore(
                *self._address,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=self._listener,
            )
        except RuntimeError as error:
            if not self.stop.is_set():
                self._fail(f"cannot serve the c10d store: {error}")
            return
        self.stop.wait()
        del server
