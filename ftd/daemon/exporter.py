"""Serves the metrics over HTTP, one request per connection. Its errors never stop the daemon."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import structlog
import trio

from ftd.daemon.config import METRICS_PORT, MetricsConfig
from ftd.daemon.tcp_owner import caller_uid
from ftd.errors import FtdError
from ftd.network import listen_on, resolve, split_address
from ftd.protocol.channel import PendingConnections, serve
from ftd.sockets import FIRST_ORDINARY_UID

MAX_CONNECTIONS = 64
MAX_REQUEST_BYTES = 8192
EXCHANGE_TIMEOUT_S = 5
RETRY_S = 10
REUSE_S = 0.25  # of a page, so that no rate of scrapes costs much
log = structlog.get_logger()


class Exporter:
    """Listens on the metrics port, and answers with the page that `render` makes for a user."""

    def __init__(self, config: MetricsConfig, render: Callable[[int | None], bytes]) -> None:
        self._config, self._render = config, render
        self._scope = trio.CancelScope()
        self._pending, self._lookups = PendingConnections(MAX_CONNECTIONS), trio.CapacityLimiter(1)
        self._pages: dict[int | None, bytes] = {}  # by reader
        self._stale_at = -math.inf

    def reconfigure(self, config: MetricsConfig) -> None:
        if (config.enabled, config.bind) != (self._config.enabled, self._config.bind):
            self._scope.cancel()
        self._config, self._stale_at = config, -math.inf

    async def run(self) -> None:
        while True:
            with trio.CancelScope() as self._scope:
                if not self._config.enabled:
                    await trio.sleep_forever()
                with await self._listen() as listener:
                    await serve(listener, self._answer, 2 * MAX_CONNECTIONS)

    async def _listen(self) -> trio.socket.SocketType:
        """Opens the port, trying again for as long as that fails."""
        host, port = split_address(self._config.bind, METRICS_PORT)
        warned = False
        while True:
            try:
                ip = await trio.to_thread.run_sync(resolve, host, abandon_on_cancel=True)
                listener = trio.socket.from_stdlib_socket(listen_on(ip, port))
            except (OSError, FtdError) as error:
                if not warned:
                    log.warning("no metrics until their port is free", port=port, reason=str(error))
                warned = True
                await trio.sleep(RETRY_S)
            else:
                log.info("serving metrics", address=ip, port=listener.getsockname()[1])
                return listener

    async def _answer(self, sock: trio.socket.SocketType) -> None:
        with suppress(OSError, trio.BrokenResourceError), self._pending.wait(EXCHANGE_TIMEOUT_S):
            stream, request = trio.SocketStream(sock), b""
            while b"\n\r\n" not in request and b"\n\n" not in request:
                if len(request) >= MAX_REQUEST_BYTES:
                    request = b""
                    break
                if not (more := await stream.receive_some(MAX_REQUEST_BYTES - len(request))):
                    return
                request += more
            await stream.send_all(await self._response(request, sock))

    async def _response(self, request: bytes, sock: trio.socket.SocketType) -> bytes:
        words = request.partition(b"\n")[0].split()
        if len(words) != 3 or not words[2].startswith(b"HTTP/1."):
            status = HTTPStatus.BAD_REQUEST
        elif words[0] not in (b"GET", b"HEAD"):
            status = HTTPStatus.METHOD_NOT_ALLOWED
        else:
            is_page = words[1].partition(b"?")[0] == b"/metrics"
            status = HTTPStatus.OK if is_page else HTTPStatus.NOT_FOUND
        body = b"GET /metrics\n"
        if status == HTTPStatus.OK:
            body = self._current_page(await self._reader(sock))
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
            "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nAllow: GET, HEAD\r\n"
            "X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if words[:1] == [b"HEAD"] else body)

    async def _reader(self, sock: trio.socket.SocketType) -> int | None:
        """Returns the uid of the ordinary user who asks, or None if all jobs may be shown."""
        ends = sock.getpeername()[:2], sock.getsockname()[:2]
        uid = await trio.to_thread.run_sync(caller_uid, *ends, limiter=self._lookups)
        return None if uid is None or uid < FIRST_ORDINARY_UID or uid == os.geteuid() else uid

    def _current_page(self, reader: int | None) -> bytes:
        if trio.current_time() >= self._stale_at:
            self._pages, self._stale_at = {}, trio.current_time() + REUSE_S
        if reader not in self._pages:
            self._pages[reader] = self._render(reader)
        return self._pages[reader]
