"""Keeps a fork server running, and starts and kills trainers through it."""

import operator
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import psutil
import trio
from msgspec.structs import replace

from ftd.errors import FtdError
from ftd.launcher.processes import children
from ftd.launcher.processes.bootstrap import interpreter
from ftd.launcher.processes.descendants import (
    LAST_SWEEP_S,
    SWEEP_S,
    adopt_orphans,
    kill_descendants,
)
from ftd.protocol.channel import Channel
from ftd.protocol.forkserver import (
    ColdFallback,
    Exited,
    Kill,
    Killed,
    Prepare,
    Ready,
    Spawn,
    Started,
)
from ftd.protocol.framing import Disconnected
from ftd.tasks import Cell

SERVER_MODULE = "ftd.launcher.processes.forkserver"
WARM_UP_TIMEOUT_S = 900  # imports from a busy network file system
MAX_EARLY_DEATHS = 3
# A driver may take minutes to free a trainer's GPU. The coordinator decides how long the job waits
# for that, and meanwhile this host's snapshots may be the only ones.
EXIT_TIMEOUT_S = 3600.0
SLOW_EXIT_S = 10.0
ANSWER_S = 40.0  # for the fork server to finish a sweep


class ForkServerClient:
    """The launcher's end of the fork server. `ready` says whether trainers can start now."""

    def __init__(
        self, environment: Mapping[str, str], plan: Prepare, say: Callable[[str], None]
    ) -> None:
        self.ready = Cell(False)
        self.on_exit: Callable[[Exited], None] = lambda exited: None
        self.before_exit: Callable[[Exited], None] = lambda exited: None  # of real exits only
        self.trainers: dict[int, psutil.Process] = {}  # those that run, by local rank
        self._environment, self._plan, self._say = environment, plan, say
        self._channel: Channel | None = None
        # The local ranks that have not exited; None once all is killed.
        self._alive: Cell[frozenset[int] | None] = Cell(None)
        self._sweeps = Cell(0)
        self._dying_since: float | None = None
        self._has_warmed = self._is_slow = False

    async def run(self) -> None:
        """Starts the server, and another whenever it dies, after killing all that it left."""
        adopt_orphans()
        early_deaths = 0
        while early_deaths < MAX_EARLY_DEATHS:
            self._has_warmed = False
            ours, theirs = socket.socketpair()
            with theirs:
                command = [*interpreter(SERVER_MODULE), str(theirs.fileno())]
                server = children.HelperProcess(
                    command, env=self._environment, pass_fds=[theirs.fileno()]
                )
            try:
                with suppress(Disconnected), Channel(trio.socket.from_stdlib_socket(ours)) as link:
                    await self._listen(link)
            finally:
                self._channel = None
                early_deaths = 0 if self._has_warmed else early_deaths + 1
                await server.end(children.EXIT_TIMEOUT_S if self._has_warmed else 0)
                self.ready.set(False)
                with trio.CancelScope(shield=True):
                    stuck = await _sweep(LAST_SWEEP_S)
            for local_rank in self._alive.value or ():
                self.on_exit(Exited(local_rank, -9))
            while not self._record_sweep(stuck):
                stuck = await _sweep(SWEEP_S)
        raise FtdError(
            f"Python keeps dying as it imports torch (exit code {server.process.returncode}); "
            f"try `{sys.executable} -c 'import torch'`"
        )

    async def _listen(self, channel: Channel) -> None:
        """Waits for the server to import torch, then handles its events."""
        with trio.move_on_after(WARM_UP_TIMEOUT_S) as importing:
            await channel.send(self._plan)
            ready = await channel.receive(Ready)
        if importing.cancelled_caught:
            raise FtdError(f"torch has not finished importing after {WARM_UP_TIMEOUT_S} s")
        if ready.error:
            raise FtdError(
                f"cannot import torch ({ready.error}); install ftd with its `torch` extra"
            )
        self._channel, self._has_warmed = channel, True
        self.ready.set(True)
        while True:
            event = await channel.receive(Started | Exited | Killed | ColdFallback)
            if isinstance(event, Killed):
                if self._record_sweep(event.stuck):
                    self.ready.set(True)
                else:
                    await channel.send(Kill())
            elif isinstance(event, ColdFallback):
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

    def _record_sweep(self, stuck: Sequence[int]) -> bool:
        """Takes in the pids that survived a sweep. Returns whether all are gone."""
        now, names = trio.current_time(), ", ".join(map(str, stuck))
        self._sweeps.set(self._sweeps.value + 1)
        if not stuck:
            self._dying_since, self._is_slow = None, False
            self.trainers.clear()
            self._alive.set(None)
            return True
        self._dying_since = self._dying_since or now
        if now - self._dying_since > EXIT_TIMEOUT_S:
            raise FtdError(
                f"process {names} outlived SIGKILL by {EXIT_TIMEOUT_S:g} s, so it is blocked in "
                "the kernel; this host leaves the job, and may need a reboot"
            )
        if now - self._dying_since > SLOW_EXIT_S and not self._is_slow:
            self._is_slow = True
            self._say(
                f"process {names} is slow to exit after SIGKILL; waiting, with snapshots kept"
            )
            self.ready.set(False)  # or a job that has given this host up would take it back now
        return False

    async def spawn(self, order: Spawn, listener: int | None) -> None:
        await self.ready.until(bool)
        self._alive.set(frozenset(range(len(order.trainers))))
        await self._send(order, listener)

    async def kill(self) -> None:
        """Returns once the trainers and all their descendants are gone, or `run` gives up."""
        if self._alive.value is None:
            return
        await self._send(Kill())
        while self._alive.value is not None:
            with trio.move_on_after(ANSWER_S) as silence:
                await self._sweeps.until(partial(operator.lt, self._sweeps.value))
            if silence.cancelled_caught and self._channel is not None:
                self._channel.socket.close()  # the server itself is stuck, so `run` replaces it

    async def _send(self, order: Spawn | Kill, listener: int | None = None) -> None:
        """Ignores a server that has gone, as `run` then reports the trainers as killed."""
        if self._channel is not None:
            with suppress(Disconnected):
                await self._channel.send(order, listener)


async def _sweep(seconds: float) -> list[int]:
    return await trio.to_thread.run_sync(kill_descendants, children.running, seconds)
