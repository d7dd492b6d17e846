"""Messages and descriptors over a Unix socket, under trio."""

import array
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import trio

from ftd.protocol.framing import Disconnected, FrameBuffer, decode, frame

SEND_TIMEOUT_S = 30


class Channel:
    """A connection that carries framed messages. Any failure raises `Disconnected`."""

    def __init__(self, sock: trio.socket.SocketType) -> None:
        self.socket = sock
        self.frames = FrameBuffer()
        self._sending = trio.StrictFIFOLock()

    @classmethod
    async def connect(cls, path: str) -> Self:
        sock = trio.socket.socket(socket.AF_UNIX)
        try:
            await sock.connect(path)
        except OSError as error:
            sock.close()
            raise Disconnected(error.strerror or str(error)) from None
        return cls(sock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    async def send(self, message: object, descriptor: int | None = None) -> None:
        await self.send_frame(frame(message), descriptor)

    async def send_frame(self, framed: bytes, descriptor: int | None = None) -> None:
        data = memoryview(framed)
        rights = []
        if descriptor is not None:
            rights.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor])))
        try:
            with trio.fail_after(SEND_TIMEOUT_S):
                try:
                    self._sending.acquire_nowait()  # which saves a round of the event loop
                except trio.WouldBlock:
                    await self._sending.acquire()
                try:
                    while data:
                        data = data[await self.socket.sendmsg([data], rights) :]
                        rights = []
                finally:
                    self._sending.release()
        except (OSError, trio.ClosedResourceError, trio.TooSlowError) as error:
            self.socket.close()
            raise Disconnected(str(error) or "the other end stopped reading") from None

    async def receive(self, expected: Any) -> Any:
        while (payload := self.frames.take()) is None:
            await self.fill()
        return decode(payload, expected)

    async def fill(self) -> None:
        try:
            self.frames.feed(await self.socket.recv(1 << 16))
        except (OSError, trio.ClosedResourceError) as error:
            raise Disconnected(str(error)) from None


class PendingConnections:
    """Bounds the connections that have yet to show who they are.

    When it is full the oldest is dropped. A real caller is quick, so silent ones cannot keep it
    out.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._waiting: dict[trio.CancelScope, None] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    @contextmanager
    def wait(self, seconds: float) -> Iterator[None]:
        """Raises `trio.TooSlowError` at the deadline, or when the room is needed."""
        if len(self._waiting) >= self._room:
            oldest = next(iter(self._waiting))
            del self._waiting[oldest]
            oldest.cancel()
        with trio.fail_after(seconds) as scope:
            self._waiting[scope] = None
            try:
                yield
            finally:
                self._waiting.pop(scope, None)


async def serve(
    listener: trio.socket.SocketType,
    handle: Callable[[trio.socket.SocketType], Awaitable[None]],
    limit: int,
    on_accept_error: Callable[[OSError], None] = lambda error: None,
) -> None:
    """Handles up to `limit` connections at once. One that breaks affects no other."""
    room = trio.Semaphore(limit)

    async def handle_one(sock: trio.socket.SocketType) -> None:
        try:
            with sock:
                await handle(sock)
        except* (Disconnected, trio.TooSlowError):
            pass
        finally:
            room.release()

    async with trio.open_nursery() as nursery:
        while True:
            await room.acquire()
            try:
                sock, _ = await listener.accept()
            except OSError as error:  # out of descriptors, or the caller has gone already
                room.release()
                on_accept_error(error)
                await trio.sleep(0.1)
            else:
                nursery.start_soon(handle_one, sock)


class Outbox:
    """A bounded queue in front of a connection, so that a slow reader blocks no sender."""

    def __init__(self, limit: int) -> None:
        self._put, self._get = trio.open_memory_channel[object](limit)
        self._overflowed = False

    def put(self, message: object) -> None:
        try:
            self._put.send_nowait(message)
        except trio.WouldBlock:
            self._overflowed = True

    async def pump(self, send: Callable[[object], Awaitable[None]]) -> None:
        while True:
            try:
                message = self._get.receive_nowait()  # `send` lets other tasks run
            except trio.WouldBlock:
                message = await self._get.receive()
            # Both ends replay their state on a new connection, which makes up for the loss.
            if self._overflowed:
                raise Disconnected("the other end fell too far behind")
            await send(message)
