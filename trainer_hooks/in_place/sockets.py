"""Finds a gloo communicator's connections, and ends them. gloo itself has no abort."""

import os
import socket
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from ftd.protocol.records import Address
from trainer_hooks.in_place import internals

_SO_PEERNAME = 28  # unlike getpeername(2), it answers while the socket is still connecting
_BYTE_COUNTS = slice(120, 136)  # in a tcp_info: those acknowledged and those received
_QUIET_S, _DRAIN_S = 0.01, 1.0

Connections = dict[int, int]  # the inode of each descriptor


def find(own: Collection[Address], peers: Collection[Address]) -> Connections:
    """Returns the connections that were accepted at `own`, or made to `peers`."""
    found = {}
    for descriptor, each in _duplicates(map(int, os.listdir("/proc/self/fd"))):
        with each, suppress(OSError):
            is_tcp = each.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
            if is_tcp and (_peer(each) in peers or each.getsockname()[:2] in own):
                found[descriptor] = os.fstat(each.fileno()).st_ino
    return found


def reopen(connections: Connections) -> list[socket.socket]:
    """Returns new descriptors for those that gloo has not closed. The caller closes them."""
    sockets = []
    for descriptor, each in _duplicates(connections):
        if os.fstat(each.fileno()).st_ino == connections[descriptor]:
            sockets.append(each)
        else:
            each.close()
    return sockets


def drain(sockets: list[socket.socket]) -> None:
    """Waits a little for the messages that are under way.

    When a connection ends, gloo wakes those who wait for a message that has not begun, but not
    those whose message is partly sent or partly received. They sleep until their timeout.
    """
    deadline, before = time.monotonic() + _DRAIN_S, None
    while (now := list(map(_traffic, sockets))) != before and time.monotonic() < deadline:
        before = now
        time.sleep(_QUIET_S)


def shut(sockets: list[socket.socket], how: int) -> None:
    for each in sockets:
        with suppress(OSError):
            each.shutdown(how)


def stand_in_for_peers(listener: Address, size: int) -> None:
    """Connects to this process's own listener as each rank, to end gloo's wait for them."""
    for rank in range(size):
        with suppress(OSError), socket.create_connection(listener, _DRAIN_S) as connection:
            connection.sendall(internals.transports.gloo_greeting(rank))


def _duplicates(descriptors: Iterable[int]) -> Iterator[tuple[int, socket.socket]]:
    """Yields a duplicate of each socket, which stays the same one whatever other threads close."""
    for descriptor in descriptors:
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            duplicate = os.dup(descriptor)
        except OSError:
            continue
        try:
            # With this flag Python leaves the mode alone, even if there is a default timeout.
            each = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=duplicate)
        except OSError:
            os.close(duplicate)
        else:
            yield descriptor, each


def _peer(connection: socket.socket) -> Address:
    """Raises OSError for a socket that only listens."""
    size, first, last = (16, 4, 8) if connection.family == socket.AF_INET else (28, 8, 24)
    raw = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, size)
    return socket.inet_ntop(connection.family, raw[first:last]), int.from_bytes(raw[2:4])


def _traffic(connection: socket.socket) -> bytes:
    with suppress(OSError):
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.stop)
        return info[_BYTE_COUNTS]
    return b""
