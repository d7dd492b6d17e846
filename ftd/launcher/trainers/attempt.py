"""One generation's trainers on this host, from their fork to the last one's reaping."""

import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil
import trio

from ftd.cell import Notifier
from ftd.core.detection.failure_blame import blame_order
from ftd.core.detection.hangs import most_patient
from ftd.launcher.context import LauncherContext
from ftd.launcher.trainers.graceful_stop import GracefulStop
from ftd.launcher.trainers.link import TrainerLink
from ftd.launcher.trainers.replication import Replication
from ftd.launcher.trainers.rescue import rescue
from ftd.launcher.trainers.restore import Restorer
from ftd.launcher.trainers.spawning import start_trainers
from ftd.launcher.trainers.trace import trace
from ftd.protocol.blocking import peer_credentials
from ftd.protocol.channel import Channel
from ftd.protocol.forkserver import Exited
from ftd.protocol.job.facts import Failure, FailureKind
from ftd.protocol.job.launcher import Orders
from ftd.protocol.job.progress import Stage
from ftd.protocol.records import Generation
from ftd.protocol.signals import stop_signals
from ftd.protocol.trainer import Quit, Raised

QUIT_S = 0.5  # for a trainer's side thread to flush its files
CLEAN_UP_S = 1.0  # for a trainer's own `finally` blocks, after an error of its own
CLEAN_UP_SHARE = 0.1  # or this share of what a restart costs, if that is longer
GRACE_S = 30.0  # torchrun's default --shutdown-timeout
COORDINATOR_S = 2.0  # for the stop that reaches all hosts' trainers together
# A scheduler signals processes one by one, so the launcher's turn may come after a trainer has
# died of the signal, or has handled it and exited as if it had finished.
SIGNAL_AFTER_DEATH_S = 2.0
SIGNAL_AFTER_EXIT_S = 1.0
_SIGNS_OF_A_SIGNAL = ("KeyboardInterrupt", "RuntimeError: DataLoader worker")


class Attempt:
    def __init__(self, host: LauncherContext, generation: Generation) -> None:
        self.generation = generation
        self._host = host
        self._ranks = generation.ranks()[host.me.nonce]
        self._trainers: dict[int, TrainerLink] = {}
        self._exited: set[int] = set()
        self._wrapped: dict[int, Exited | None] = {}  # trainers that a program of the user's began
        self._failures: dict[int, Failure] = {}
        self._changed = Notifier()
        self._killing = self._in_grace = False
        self._signal_expected_until: float | None = None
        self._replication = Replication(host, generation)
        self._scopes: list[trio.CancelScope] = []
        self._restorer = Restorer(
            generation,
            host.me.nonce,
            host.buffers,
            host.links,
            host.store,
            host.settings.store_timeout,
            host.say,
        )
        self._grace = GracefulStop(lambda: host.processes.trainers.values(), host.say)

    async def run(self, store_socket: socket.socket | None) -> None:
        host, number = self._host, self.generation.number
        trace("decided")
        host.processes.on_exit = self._on_exit
        async with trio.open_nursery() as nursery:
            nursery.start_soon(start_trainers, host, self.generation, store_socket)
            nursery.start_soon(self._restorer.prefetch, self._ranks)
            nursery.start_soon(self._replication.run)
            nursery.start_soon(self._notice_end)
            nursery.start_soon(self._report_held_failure)
            orders = await self._await_stop()
            trace("ordered")
            if (orders.generation, orders.trainers) == (number, "rescue"):
                await rescue(host, self.generation, self._trainers.values(), self._changed)
            trace("flushed")
            await self._await_expected_signal()
            if not self._trainers and orders.generation == number:
                await self._give_grace(host.facts.value.exiting or orders.stop_signal)
            await self._quit()
            nursery.cancel_scope.cancel()
        self._killing = True
        await host.processes.kill()
        trace("exited")
        for scope in self._scopes:
            scope.cancel()
        await self._changed.until(lambda: not self._any(lambda trainer: trainer.connected))
        for trainer in self._trainers.values():
            trainer.give_back()
        self._restorer.release()  # if cut short, it would hold its copies until a full collection
        if host.facts.value.trainers == "running":
            host.update_facts(trainers="stopped")

    async def _await_stop(self) -> Orders:
        """A script without hooks gets this host's signal even if the coordinator is slow."""
        host, running = self._host, (self.generation.number, "run")

        async def stop_unasked() -> None:
            await host.facts.until(lambda facts: facts.exiting)
            await trio.sleep(COORDINATOR_S)
            if not self._trainers and host.facts.value.trainers == "running":
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_unasked)
            nursery.start_soon(self._grace.saves.keep_track, lambda: not self._trainers)
            await host.orders.until(lambda orders: (orders.generation, orders.trainers) != running)
            nursery.cancel_scope.cancel()
        return host.orders.value

    async def _give_grace(self, name: str) -> None:
        host = self._host
        if not name:
            return  # after a fault, a collective save could only hang
        self._in_grace = True
        seconds = GRACE_S if host.shutdown_timeout is None else host.shutdown_timeout
        number = signal.Signals.__members__.get(name, signal.SIGTERM)
        await self._grace.give(number, seconds, self._is_any_host_saving)

    def _is_any_host_saving(self, here: bool) -> bool:
        """A sharded save needs every rank until the slowest host has written its files."""
        self._host.update_facts(saving=here)
        return here or self._host.orders.value.saving

    def stage(self) -> Stage:
        running = (rank for rank in range(len(self._ranks)) if rank not in self._exited)
        links = (self._trainers.get(local_rank) for local_rank in running)
        return most_patient(link.stage if link else "start" for link in links)

    def _any(self, condition: Callable[[TrainerLink], object]) -> bool:
        return any(map(condition, self._trainers.values()))

    async def attach(self, channel: Channel, local_rank: int) -> None:
        if self._killing or local_rank in self._trainers or not 0 <= local_rank < len(self._ranks):
            return
        if self._in_grace:  # it has hooks after all, and no step to lose
            with suppress(psutil.Error, KeyError):
                self._host.processes.trainers[local_rank].kill()
            return
        trainer = self._trainers[local_rank] = TrainerLink(
            channel,
            local_rank,
            self._host,
            self._restorer,
            self._changed,
            partial(self._said, local_rank),
            partial(self._replication.add, local_rank),
        )
        self._host.update_facts(attached=len(self._trainers) == len(self._ranks))
        started = self._host.processes.trainers.get(local_rank)
        if started is not None and started.pid != peer_credentials(channel.socket)[0]:
            self._wrapped[local_rank] = None
        try:
            with trio.CancelScope() as scope:
                self._scopes.append(scope)
                await trainer.serve()
        finally:
            if wrappers_exit := self._wrapped.pop(local_rank, None):
                self._on_exit(wrappers_exit)

    def _said(self, local_rank: int, raised: Raised) -> None:
        """The hooks outlive a signal, which is a failure only if the launcher did not get it."""
        if not (raised.kind == "signal" and self._host.facts.value.exiting):
            self.raised(local_rank, raised)

    def raised(self, local_rank: int, raised: Raised) -> None:
        """A rank's first word counts, and of the ranks, the one most to blame."""
        if self._killing or local_rank in self._failures:
            return
        host, rank = self._host, self._ranks.start + local_rank
        self._failures[local_rank] = Failure(
            raised.kind, rank, raised.summary, raised.traceback, raised.os_error, raised.step
        )
        if raised.summary.startswith(_SIGNS_OF_A_SIGNAL):
            self._expect_signal()
        elif raised.kind == "exception" and (self._in_grace or host.facts.value.exiting):
            # No incident will show it, and it may be the script's own save that failed.
            host.say(f"rank {rank} raised as it was being stopped:")
            for line in raised.traceback.splitlines():
                host.say(f"  {line}")
        if self._signal_expected_until is None:
            self._report_failure()

    def _report_failure(self) -> None:
        if self._failures and not self._in_grace:
            self._host.update_facts(failure=min(self._failures.values(), key=blame_order))

    def _expect_signal(self) -> None:
        """Holds a failure back, as other ranks may be saving on the same signal."""
        if self._signal_expected_until is None:
            self._signal_expected_until = trio.current_time() + SIGNAL_AFTER_DEATH_S
            self._changed.fire()

    async def _await_expected_signal(self) -> None:
        if self._signal_expected_until is not None:
            with trio.move_on_at(self._signal_expected_until):
                await self._host.facts.until(lambda facts: facts.exiting)
            self._signal_expected_until = None
            self._report_failure()

    async def _report_held_failure(self) -> None:
        while True:
            await self._changed.until(lambda: self._signal_expected_until is not None)
            await self._await_expected_signal()

    def _on_exit(self, exited: Exited) -> None:
        heard = stop_signals(self._host.signals)
        signalled = -exited.code in heard or exited.code - 128 in heard
        if signalled and exited.local_rank in self._wrapped:
            self._wrapped[exited.local_rank] = exited  # the hooks outlive what killed their shell
            return
        self._exited.add(exited.local_rank)
        if trainer := self._trainers.get(exited.local_rank):
            trainer.has_exited = True
        may_have_saved = not exited.code and not self._trainers
        if may_have_saved or signalled:
            self._expect_signal()
        if exited.code:
            kind, summary = _explain(exited.code)
            self.raised(exited.local_rank, Raised(kind, summary, ""))
        elif self._host.orders.value.trainers == "run":
            rank = self._ranks[exited.local_rank]
            self._host.update_facts(exited=(*self._host.facts.value.exited, rank))
        self._changed.fire()

    async def _notice_end(self) -> None:
        count = len(self._ranks)
        await self._changed.until(
            lambda: self._exited or sum(t.restored for t in self._trainers.values()) == count
        )
        self._restorer.release()
        await self._changed.until(lambda: len(self._exited) == count)
        await self._last_words()
        if not self._trainers and not self._failures:
            with trio.move_on_after(SIGNAL_AFTER_EXIT_S):
                await self._host.facts.until(lambda facts: facts.exiting)
                return  # the script may only have saved
        if not self._failures and self._host.orders.value.trainers == "run":
            self._host.update_facts(trainers="done")

    async def _last_words(self) -> None:
        """A last snapshot may still be in a socket, which a trainer's children may hold open."""
        with trio.move_on_after(QUIT_S):
            await self._changed.until(lambda: not self._any(lambda t: t.connected and t.restored))
        await self._changed.until(lambda: not self._any(lambda trainer: trainer.sealing))

    async def _quit(self) -> None:
        with trio.move_on_after(QUIT_S):
            for trainer in list(self._trainers.values()):
                if trainer.restored and trainer.connected:
                    await trainer.send(Quit())
        await self._last_words()
        culprits = {rank for rank, failure in self._failures.items() if failure.kind != "follow_on"}
        restart_s = self._host.view.value.state.restart_s
        with trio.move_on_after(max(CLEAN_UP_S, CLEAN_UP_SHARE * restart_s)):
            await self._changed.until(lambda: culprits <= self._exited)


def _explain(code: int) -> tuple[FailureKind, str]:
    if code > 0:
        return "exit", f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    # NCCL's watchdog and gloo's threads abort the process when a peer goes.
    return "abort" if -code == signal.SIGABRT else "signal", f"killed by {name}"
