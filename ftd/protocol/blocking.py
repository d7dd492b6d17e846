"""Messages and descriptors over a Unix socket, for processes that run no event loop."""

import os
import socket
import struct
import threading
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any, Self

from ftd.protocol.framing import MAX_DESCRIPTORS, Disconnected, FrameBuffer, decode, frame

SEND_TIMEOUT_S = 30


def peer_credentials(sock: Any) -> tuple[int, int, int]:
    """The pid, uid and gid of the other end."""
    layout = struct.Struct("iII")
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    return layout.unpack(credentials)


def peer_uid(sock: Any) -> int:
    return peer_credentials(sock)[1]


class BlockingChannel:
    """A connection that carries framed messages. Any thread may send, and one thread receives."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.settimeout(None)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _timeval(SEND_TIMEOUT_S))
        self._frames = FrameBuffer()
        self._descriptors: deque[int] = deque()
        self._sending = threading.Lock()

    @classmethod
    def connect(cls, path: str) -> Self:
        with ExitStack() as on_error:
            try:
                channel = cls(on_error.enter_context(socket.socket(socket.AF_UNIX)))
                channel.socket.connect(path)
            except OSError as error:
                raise Disconnected(error.strerror or str(error)) from None
            on_error.pop_all()
        return channel

    def send(self, message: object) -> None:
        try:
            with self._sending:
                self.socket.sendall(frame(message), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise Disconnected(str(error)) from None

    def try_send(self, message: object) -> bool:
        """Like `send`, but returns False if the other end is gone."""
        try:
            self.send(message)
        except Disconnected:
            return False
        return True

    def receive(self, expected: Any, timeout: float | None = None) -> Any:
        """Returns the next message. Without a timeout, waits while the connection stays open."""
        while (message := self.take(expected)) is None:
            self.fill(timeout)
        return message

    def take(self, expected: Any) -> Any:
        """Returns the next message if it has arrived in full, or None."""
        payload = self._frames.take()
        return None if payload is None else decode(payload, expected)

    def fill(self, timeout: float | None = None) -> None:
        """Reads from the socket once."""
        try:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _timeval(timeout or 0))
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, MAX_DESCRIPTORS)
        except BlockingIOError:
            raise Disconnected(f"no answer in {timeout:g} s") from None
        except OSError as error:
            raise Disconnected(str(error)) from None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors.extend(descriptors)
        self._frames.feed(data)

    def descriptor(self) -> int:
        """Returns the descriptor that came with the last message. The caller closes it."""
        return self._descriptors.popleft()

    def close(self) -> None:
        # Unlike a bare close, this wakes a receiving thread and is seen despite forked copies.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


def _timeval(seconds: float) -> bytes:
    return struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
