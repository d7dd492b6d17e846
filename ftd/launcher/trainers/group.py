"""Starts each generation that the daemon orders, once, and routes trainers' calls to it."""

import os
import socket
from contextlib import suppress

import trio

from ftd.launcher.context import LauncherContext
from ftd.launcher.torchrun.error_files import (
    ERROR_FILE_VARIABLE,
    pass_on_root_cause,
    read_error_file,
)
from ftd.launcher.trainers.attempt import Attempt
from ftd.network import listen_on
from ftd.protocol.blocking import peer_uid
from ftd.protocol.channel import Channel, serve
from ftd.protocol.control import PROTOCOL
from ftd.protocol.forkserver import Exited
from ftd.protocol.job.facts import FailureKind
from ftd.protocol.job.progress import Stage
from ftd.protocol.trainer import Attach, Crashed, Denied, Imported, Quit, Raised

HELLO_TIMEOUT_S = 10


class TrainerGroup:
    def __init__(self, host: LauncherContext, master_port: int = 0) -> None:
        self._host = host
        self._exit_codes: dict[int, int] = {}
        host.processes.before_exit = self._read_last_error
        self._fixed = self._hold_port(master_port) if master_port else None
        self._attempt: Attempt | None = None
        self._reserved = self._reserve_port()

    def fail(self, kind: FailureKind, reason: str) -> None:
        if self._attempt is not None:
            self._attempt.raised(0, Raised(kind, reason, ""))

    def stage(self) -> Stage | None:
        return self._attempt.stage() if self._attempt else None

    def pass_on_root_cause(self) -> None:
        try:
            pass_on_root_cause(self._host.logs.places.error_files, self._exit_codes)
        except OSError as error:
            self._host.say(f"cannot write {ERROR_FILE_VARIABLE}: {error}")

    def _read_last_error(self, exited: Exited) -> None:
        """It counts only for a trainer that has not told the launcher itself."""
        self._exit_codes[exited.local_rank] = exited.code
        path = self._host.logs.places.error_files.get(exited.local_rank)
        if exited.code and path and self._attempt and (recorded := read_error_file(path)):
            self._attempt.raised(exited.local_rank, recorded.raised)

    async def run(self) -> None:
        with trio.socket.socket(socket.AF_UNIX) as listener:
            await listener.bind(f"\0{self._host.trainer_socket}")
            listener.listen(128)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(serve, listener, self._answer, 4 * self._host.me.nproc + 16)
                while True:
                    await self._next_generation()

    def _hold_port(self, port: int) -> socket.socket | None:
        """On one host, all old trainers are dead before new ones start, so a port can be reused."""
        try:
            return listen_on(self._host.me.address[0], port)
        except OSError as error:
            self._host.say(f"cannot use port {port} ({error.strerror}); MASTER_PORT is a free one")
            return None

    def _reserve_port(self) -> socket.socket:
        """For the workers' store, should this host be first in the next generation."""
        reserved = self._fixed.dup() if self._fixed else listen_on(self._host.me.address[0])
        self._host.update_facts(master_port=reserved.getsockname()[1])
        return reserved

    async def _next_generation(self) -> None:
        host = self._host
        orders = await host.orders.until(lambda o: o.generation > host.facts.value.generation)
        generation = host.view.value.generation
        if generation is not None and generation.number != orders.generation:
            generation = None  # superseded already
        starts, store_socket = generation is not None and orders.trainers == "run", None
        if generation is not None and generation.training and generation.members[0] == host.me:
            # Ranks elsewhere may have called the port already, so it serves no later generation.
            store_socket, self._reserved = self._reserved, self._reserve_port()
            starts &= store_socket.getsockname()[1] == generation.master_port
        host.update_facts(
            generation=orders.generation,
            trainers="running" if starts else "stopped",
            attached=False,
            failure=None,
            exited=(),
            stage=None,
        )
        try:
            if starts and generation:
                self._exit_codes = {}
                if self._fixed:
                    _hang_up_on_callers(self._fixed)
                self._attempt = Attempt(host, generation)
                await self._attempt.run(store_socket)
        finally:
            self._attempt = None
            if store_socket:
                store_socket.close()

    async def _answer(self, sock: trio.socket.SocketType) -> None:
        if peer_uid(sock) != os.geteuid():
            return
        channel = Channel(sock)
        with trio.fail_after(HELLO_TIMEOUT_S):
            hello = await channel.receive(Attach | Crashed | Imported)
        attempt = self._attempt
        if attempt is None or attempt.generation.number != hello.generation:
            return
        if isinstance(hello, Imported):
            self._host.update_facts(expects_hooks=True)
        elif isinstance(hello, Crashed):
            attempt.raised(hello.local_rank, hello.raised)
            await channel.send(Quit())
        elif hello.protocol != PROTOCOL:
            await channel.send(Denied("fatal", "trainer_hooks and ftd are of different versions"))
        else:
            await attempt.attach(channel, hello.local_rank)


def _hang_up_on_callers(listener: socket.socket) -> None:
    listener.setblocking(False)
    with suppress(OSError):
        for _ in range(socket.SOMAXCONN):
            listener.accept()[0].close()
    listener.setblocking(True)
