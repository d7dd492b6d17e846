"""Keeps a warm parent running, and starts and kills trainers through it."""

import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

import psutil
import trio
from msgspec.structs import replace

from ftd.cell import Cell
from ftd.errors import FtdError
from ftd.launcher import children
from ftd.launcher.bootstrap import interpreter
from ftd.launcher.descendants import KILL_TIMEOUT_S, adopt_orphans, kill_descendants
from ftd.protocol.channel import Channel
from ftd.protocol.framing import Disconnected
from ftd.protocol.warm import Cold, Exited, Kill, Killed, Prepare, Spawn, Started, Warm

WARM_UP_TIMEOUT_S = 900  # imports from a busy network file system
MAX_EARLY_DEATHS = 3


class Processes:
    def __init__(
        self, environment: Mapping[str, str], plan: Prepare, say: Callable[[str], None]
    ) -> None:
        self.ready = Cell(False)
        self.on_exit: Callable[[Exited], None] = lambda exited: None
        self.before_exit: Callable[[Exited], None] = lambda exited: None
        self.trainers: dict[int, psutil.Process] = {}  # those that run, by local rank
        self._environment, self._plan, self._say = environment, plan, say
        self._channel: Channel | None = None
        # Local ranks; None once all is killed.
        self._alive: Cell[frozenset[int] | None] = Cell(None)

    async def run(self) -> None:
        adopt_orphans()
        early_deaths = 0
        while early_deaths < MAX_EARLY_DEATHS:
            ours, theirs = socket.socketpair()
            with theirs:
                parent = children.Child(
                    interpreter("ftd.launcher.warm_parent"),
                    [str(theirs.fileno())],
                    env=self._environment,
                    pass_fds=[theirs.fileno()],
                )
            try:
                with suppress(Disconnected), Channel(trio.socket.from_stdlib_socket(ours)) as link:
                    await self._listen(link)
            finally:
                early_deaths = 0 if self.ready.value else early_deaths + 1
                await parent.end(children.EXIT_TIMEOUT_S if self.ready.value else 0)
                self.ready.set(False)
                with trio.CancelScope(shield=True):
                    stuck = await trio.to_thread.run_sync(kill_descendants, children.running)
            for local_rank in self._alive.value or ():
                self.on_exit(Exited(local_rank, -9))
            self._killed(tuple(stuck))
        raise FtdError(
            f"Python keeps dying as it imports torch (exit code {parent.process.returncode}); "
            f"try `{sys.executable} -c 'import torch'`"
        )

    async def _listen(self, channel: Channel) -> None:
        with trio.move_on_after(WARM_UP_TIMEOUT_S) as importing:
            await channel.send(self._plan)
            warm = await channel.receive(Warm)
        if importing.cancelled_caught:
            raise FtdError(f"torch has not finished importing after {WARM_UP_TIMEOUT_S} s")
        if warm.error:
            raise FtdError(
                f"cannot import torch ({warm.error}); install ftd with its `torch` extra"
            )
        self._channel = channel
        self.ready.set(True)
        while True:
            event = await channel.receive(Started | Exited | Killed | Cold)
            if isinstance(event, Killed):
                self._killed(event.stuck)
            elif isinstance(event, Cold):
                self._plan = replace(self._plan, warm=False)
                self._say(f"trainers start cold, so restarts are slower: {event.reason}")
            elif isinstance(event, Started):
                with suppress(psutil.NoSuchProcess):
                    self.trainers[event.local_rank] = psutil.Process(event.pid)
            else:
                self.trainers.pop(event.local_rank, None)
                self._alive.set((self._alive.value or frozenset()) - {event.local_rank})
                self.before_exit(event)
                self.on_exit(event)

    def _killed(self, stuck: tuple[int, ...]) -> None:
        if stuck:
            raise FtdError(
                f"process {', '.join(map(str, stuck))} outlived SIGKILL, so it is blocked in the "
                "kernel; this host leaves the job, and may need a reboot"
            )
        self.trainers.clear()
        self._alive.set(None)

    async def spawn(self, order: Spawn, listener: int | None) -> None:
        await self.ready.until(bool)
        assert self._channel is not None
        self._alive.set(frozenset(range(len(order.trainers))))
        with suppress(Disconnected):  # `run` then reports the trainers as killed
            await self._channel.send(order, listener)

    async def kill(self) -> None:
        """Returns once the trainers and all their descendants are gone."""
        if self._alive.value is None or self._channel is None:
            return
        with suppress(Disconnected):
            await self._channel.send(Kill())
        with trio.move_on_after(KILL_TIMEOUT_S + 10):
            await self._alive.until(lambda alive: alive is None)
            return
        self._channel.socket.close()  # the parent itself is stuck, so `run` replaces it
        await self._alive.until(lambda alive: alive is None)
