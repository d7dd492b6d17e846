"""The launcher's connection to its daemon, which it restores for as long as the job lasts."""

import subprocess
from collections.abc import Callable
from contextlib import suppress

import trio

from ftd.errors import FtdError
from ftd.launcher.processes.children import HelperProcess, python_module
from ftd.protocol.channel import Channel, Outbox
from ftd.protocol.control import LauncherHello, Refused, Welcome
from ftd.protocol.framing import MAX_JOB_FRAME_BYTES, Disconnected
from ftd.protocol.job.launcher import LauncherEvent, LauncherOrder
from ftd.sockets import require_trusted_daemon

QUEUED = 65536
RETRY_S = 0.05
REFUSED_RETRY_S = 2
STEADY_S = 1
WELCOME_TIMEOUT_S = 10
ABSENCE_NOTED_S = 5
ABSENCE_LIMIT_S = 600
MAX_FAILED_STARTS = 3

Tell = Callable[[LauncherEvent], None]
Obey = Callable[[LauncherOrder, Tell], None]  # is given an order, and where to send its answer


class DaemonLink:
    """Connects to the daemon, and reconnects whenever it goes away.

    It starts a private daemon where none runs, but waits for a system daemon that has gone.
    """

    def __init__(self, path: str, name: str, say: Callable[[str], None]) -> None:
        self._path, self._name, self._say = path, name, say
        self._outbox: Outbox | None = None
        self._may_start = True
        self._child: HelperProcess | None = None
        self._failed_starts = 0
        self._was_welcome, self._refusal = False, ""

    def tell(self, event: LauncherEvent) -> None:
        """Queues an event. It is dropped while the daemon is away: the next hello has the state."""
        if self._outbox is not None:
            self._outbox.put(event)

    async def run(
        self, hello: Callable[[], LauncherHello], obey: Obey, is_training: Callable[[], bool]
    ) -> None:
        """Keeps the connection up. Raises if the daemon stays away and no training is under way."""
        last_seen, said = trio.current_time(), False
        try:
            while True:
                try:
                    channel = await Channel.connect(self._path)
                except Disconnected:
                    await self._start_daemon()
                else:
                    began = trio.current_time()
                    with channel:
                        require_trusted_daemon(channel.socket, self._path)
                        welcomed = await self._run_session(channel, hello, obey)
                        # A daemon that drops this job at once, each time, is as good as absent.
                        if welcomed and trio.current_time() - began > STEADY_S:
                            last_seen, said = trio.current_time(), False
                absent_for = trio.current_time() - last_seen
                if absent_for > ABSENCE_LIMIT_S and not is_training():
                    raise FtdError(f"the daemon at {self._path} has not come back; start it again")
                if absent_for > ABSENCE_NOTED_S and not said and not self._may_start:
                    said = True
                    self._say(
                        f"the daemon at {self._path} is away; trainers go on without it, "
                        "but no checkpoint is committed until it is back"
                    )
                await trio.sleep(RETRY_S if absent_for < ABSENCE_NOTED_S else 10 * RETRY_S)
        finally:
            if self._child is not None:
                await self._child.end()  # a private daemon exits when its input closes

    async def _run_session(
        self, channel: Channel, hello: Callable[[], LauncherHello], obey: Obey
    ) -> bool:
        """Says hello, and obeys until the connection ends. Returns whether it was welcomed."""
        outbox = self._outbox = Outbox(QUEUED)
        answer = None
        try:
            with suppress(Disconnected), trio.move_on_after(WELCOME_TIMEOUT_S):
                await channel.send(hello())
                answer = await channel.receive(Welcome | Refused)
            if isinstance(answer, Refused):
                await self._on_refusal(answer.reason)
                return False
            if answer is not None:
                self._may_start, self._failed_starts = answer.private, 0
                self._was_welcome, self._refusal = True, ""
                channel.frames.limit = MAX_JOB_FRAME_BYTES
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(outbox.pump, channel.send)
                    while True:
                        # Answers go to the daemon that asked, not to its successor.
                        obey(await channel.receive(LauncherOrder), outbox.put)
        except* Disconnected:
            pass
        finally:
            self._outbox = None
        return answer is not None

    async def _on_refusal(self, reason: str) -> None:
        """Raises at the start. Later it only warns, so that a new config costs no training."""
        if not self._was_welcome:
            raise FtdError(reason)
        if reason != self._refusal:
            self._say(f"trainers go on without saving, as the daemon now refuses them: {reason}")
        self._refusal = reason
        await trio.sleep(REFUSED_RETRY_S)

    async def _start_daemon(self) -> None:
        if not self._may_start or (self._child and self._child.process.poll() is None):
            return
        if self._child is not None:
            await self._child.end()
        if self._failed_starts >= MAX_FAILED_STARTS:
            raise FtdError(f"a daemon cannot start at {self._path}; choose another --socket")
        self._failed_starts += 1
        arguments = ["daemon", "--private", f"--socket={self._path}", f"--node-name={self._name}"]
        self._child = HelperProcess(python_module("ftd", *arguments), stdin=subprocess.PIPE)
