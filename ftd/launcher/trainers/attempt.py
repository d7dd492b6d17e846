"""One generation's trainers on this host, from their fork until the last one is reaped.

A trainer that uses `trainer_hooks` attaches, and so has a `TrainerLink`. An attempt with no links
is a script without hooks, or one that has yet to reach `supervise` or `heartbeat`.

In a recovery in place, one attempt leaves its trainers running and the next takes them over.
"""

import signal
import socket
from collections.abc import Mapping
from contextlib import suppress

import psutil
import trio

from ftd.core.detection import signal_blame
from ftd.core.detection.hangs import most_patient
from ftd.launcher.context import LauncherContext
from ftd.launcher.processes.dying import exit_code_if_dying
from ftd.launcher.trainers.failures import AttemptPhase, FailureReporter
from ftd.launcher.trainers.graceful_stop import GracefulStop
from ftd.launcher.trainers.link import TrainerLink
from ftd.launcher.trainers.replication import Replicator
from ftd.launcher.trainers.rescue import rescue
from ftd.launcher.trainers.restore import Restorer
from ftd.launcher.trainers.spawning import resume_trainers, start_trainers
from ftd.protocol.blocking import peer_credentials
from ftd.protocol.channel import Channel
from ftd.protocol.forkserver import Exited
from ftd.protocol.job.facts import Failure, OwnSave
from ftd.protocol.job.launcher import Orders
from ftd.protocol.job.progress import Stage
from ftd.protocol.open_files import PLANNED_FLUSH_S
from ftd.protocol.records import Generation
from ftd.protocol.signals import stop_signals
from ftd.protocol.trace import trace
from ftd.protocol.trainer import Quit
from ftd.tasks import Notifier, alongside

QUIT_S = 0.5  # for a trainer's side thread to flush its files, after a fault
CLEAN_UP_S = 1.0  # for a trainer's own `finally` blocks, after an error of its own
CLEAN_UP_SHARE = 0.1  # of what a restart costs, for either of those if it is longer
SHUTDOWN_TIMEOUT_S = 30.0  # torchrun's default
COORDINATOR_S = 2.0  # for the stop that reaches all hosts' trainers together
DYING_POLL_S = 0.5


class Attempt:
    """Starts the trainers, serves them until the orders change, and then stops them."""

    def __init__(self, context: LauncherContext, generation: Generation) -> None:
        self._context, self.generation = context, generation
        self.ranks = generation.ranks()[context.me.nonce]
        self._phase: AttemptPhase = "running"
        self.failures = FailureReporter(context, self.ranks.start, lambda: self._phase)
        self._links: dict[int, TrainerLink] = {}  # by local rank, like the next two
        self._exited: set[int] = set()
        # Trainers that a wrapper such as a shell script started, with its exit if that is held.
        self._wrapped: dict[int, Exited | None] = {}
        self._changed = Notifier()  # fires on news of any trainer
        self._replicator = Replicator(context, generation)
        self._restorer = Restorer(context, generation)
        self._graceful_stop = GracefulStop(context.fork_server.trainers.values, context.say)

    async def run(
        self, tcp_store_socket: socket.socket | None, waiting: Mapping[int, Channel] | None = None
    ) -> bool:
        """Returns False once every process is gone, or True if the next generation keeps them.

        The first member has a socket for c10d's TCPStore. `waiting` leads to the trainers of a
        generation that begins in place.
        """
        context = self._context
        trace("decided")
        context.fork_server.on_exit = self._on_exit
        context.gpu_release.trainers_start()
        async with alongside(self._watch_for_dying) as nursery:
            if waiting is None:
                nursery.start_soon(start_trainers, context, self.generation, tcp_store_socket)
            else:
                await self._take_over(waiting, tcp_store_socket)
            nursery.start_soon(self._restorer.prefetch, self.ranks)
            nursery.start_soon(self._replicator.run)
            nursery.start_soon(self._watch_for_finish)
            nursery.start_soon(self._watch_own_save)
            nursery.start_soon(self.failures.run)
            orders = await self._wait_for_stop_order()
            trace("ordered")
            is_kept = self._is_kept(orders)
            if not is_kept:
                await self._stop(orders)
        if is_kept:
            self._phase = "killing"  # what fails from now on is for the next attempt to report
            self._restorer.release()
        else:
            await self.kill()
        return is_kept

    async def _take_over(
        self, waiting: Mapping[int, Channel], tcp_store_socket: socket.socket | None
    ) -> None:
        alive = waiting.keys() & self._context.fork_server.trainers.keys()
        if gone := [rank for local_rank, rank in enumerate(self.ranks) if local_rank not in alive]:
            self.failures.add(Failure("exit", gone[0], "ended while it waited for the new ranks"))
        else:
            await resume_trainers(self._context, self.generation, tcp_store_socket, waiting)

    def _is_kept(self, orders: Orders) -> bool:
        following = self._context.view.value.generation
        if following is None or following.in_place is None or orders.trainers != "run":
            return False
        is_next = orders.generation == following.number == self.generation.number + 1
        return is_next and self._context.me.nonce not in following.in_place.joiners

    @property
    def channels(self) -> dict[int, Channel]:
        return {rank: link.channel for rank, link in self._links.items() if link.connected}

    async def let_go(self) -> None:
        """Frees the slots of each trainer that has gone on to the next generation, or has died."""
        for link in self._links.values():
            await link.ended.wait()
            link.release_slots()

    async def _stop(self, orders: Orders) -> None:
        """Rescues what the orders ask for, and gives the trainers their time to end."""
        context, number = self._context, self.generation.number
        await self._look_for_dying()
        if (orders.generation, orders.trainers) == (number, "rescue"):
            await rescue(context, self.generation, self._links, self._changed)
        trace("flushed")
        await self.failures.wait_for_expected_signal()
        # After a fault there is no signal to pass on, as a collective save could only hang.
        signal_name = context.facts.value.exiting or orders.stop_signal
        went_on = orders.trainers == "quit" and any(x.went_on for x in self._links.values())
        if signal_name and (went_on or not self._links) and orders.generation == number:
            await self._stop_gracefully(signal_name)
        await self._ask_to_quit((orders.generation, orders.trainers) == (number, "quit"))

    async def attach(self, channel: Channel, local_rank: int, heartbeat: bool) -> None:
        """Serves a trainer that uses `supervise` or `heartbeat`, until its connection ends."""
        context, count = self._context, len(self.ranks)
        if self._phase == "killing" or local_rank in self._links or not 0 <= local_rank < count:
            return
        if self._phase == "graceful_stop":  # it has hooks after all, and no step to lose
            with suppress(psutil.Error, KeyError):
                context.fork_server.trainers[local_rank].kill()
            return
        restorer, replicator, failures = self._restorer, self._replicator, self.failures
        link = self._links[local_rank] = TrainerLink(
            channel,
            local_rank,
            context,
            restorer,
            replicator,
            failures,
            self._changed,
            heartbeat,
            self.generation.set_up_in,
        )
        context.update_facts(attached=len(self._links) == count)
        started = context.fork_server.trainers.get(local_rank)
        if started is not None and started.pid != peer_credentials(channel.socket)[0]:
            self._wrapped[local_rank] = None
        try:
            with link.cancel_scope:
                await link.serve()
        finally:
            if wrappers_exit := self._wrapped.pop(local_rank, None):
                self._on_exit(wrappers_exit)

    def stage(self) -> Stage:
        """Of the stages that the running trainers are in, the one with the longest timeout."""
        running = (rank for rank in range(len(self.ranks)) if rank not in self._exited)
        links = (self._links.get(local_rank) for local_rank in running)
        return most_patient(link.stage if link else "start" for link in links)

    def _on_exit(self, exited: Exited) -> None:
        context, local_rank, code = self._context, exited.local_rank, exited.code
        signals = stop_signals(context.options.signals)
        if local_rank in self._wrapped and signal_blame.died_of(code, signals):
            self._wrapped[local_rank] = exited  # the hooks survive what killed their shell
            return
        self._exited.add(local_rank)
        if link := self._links.get(local_rank):
            link.has_exited = True
        if code and self._may_have_saved(exited):  # a failure would end the other ranks' saves
            failure = signal_blame.exit_failure(self.ranks[local_rank], code)
            context.say(f"rank {failure.rank} was told to save, and has ended: {failure.summary}")
            code = 0
        if signal_blame.exit_suggests_signal(code, signals, has_hooks=bool(self._links)):
            self.failures.expect_signal()
        if code:
            self.failures.add(signal_blame.exit_failure(self.ranks[local_rank], code))
        elif context.orders.value.trainers == "run":
            context.update_facts(exited=(*context.facts.value.exited, self.ranks[local_rank]))
        self._changed.fire()

    def _may_have_saved(self, exited: Exited) -> bool:
        """Whether the exit may be the one that `heartbeat()` asked for."""
        link = self._links.get(exited.local_rank)
        was_told = link is not None and link.told_at is not None and not link.went_on
        has_raised = self.ranks[exited.local_rank] in self.failures.by_rank
        return was_told and not has_raised and signal_blame.may_follow_own_save(exited.code)

    async def _watch_for_dying(self) -> None:
        while True:
            await self._context.orders.until(lambda orders: orders.watch)
            await self._look_for_dying()
            await trio.sleep(DYING_POLL_S)

    async def _look_for_dying(self) -> None:
        """Finds a crash whose exit is slow, and would pass for a hang or a collective's error."""
        pids = {rank: each.pid for rank, each in self._context.fork_server.trainers.items()}
        with trio.move_on_after(DYING_POLL_S):
            codes = await trio.to_thread.run_sync(
                lambda: [*map(exit_code_if_dying, pids.values())], abandon_on_cancel=True
            )
            for local_rank, code in zip(pids, codes, strict=True):
                if code and local_rank not in {*self._exited, *self._wrapped}:
                    self._on_dying(Exited(local_rank, code))

    def _on_dying(self, exited: Exited) -> None:
        """Reports the failure. The trainer keeps its slots, as a device may still write to them."""
        rank, signals = self.ranks[exited.local_rank], stop_signals(self._context.options.signals)
        if link := self._links.get(exited.local_rank):
            link.can_rescue = False
        if rank not in self.failures.by_rank and not self._may_have_saved(exited):
            if signal_blame.died_of(exited.code, signals):
                self.failures.expect_signal()
            self._context.fork_server.before_exit(exited)
            self.failures.add(signal_blame.exit_failure(rank, exited.code))
        self._changed.fire()

    async def _watch_for_finish(self) -> None:
        """Frees the restore's copies once they are read, and reports when all exit cleanly."""
        context, count, links = self._context, len(self.ranks), self._links.values()
        await self._changed.until(lambda: self._exited or sum(x.restored for x in links) == count)
        self._restorer.release()
        await self._changed.until(lambda: len(self._exited) == count)
        await self._drain_links()
        if not self._links and not self.failures.by_rank:
            with trio.move_on_after(signal_blame.SIGNAL_AFTER_EXIT_S):
                await context.facts.until(lambda facts: facts.exiting)
                return  # the script may only have saved
        was_told = any(link.told_at is not None for link in links)
        if not (self.failures.by_rank or was_told) and context.orders.value.trainers == "run":
            context.update_facts(trainers="done")

    async def _watch_own_save(self) -> None:
        """Reports when `heartbeat()` has returned True, and when every rank has acted on that."""
        context, links = self._context, self._links.values()
        await self._changed.until(lambda: any(link.told_at is not None for link in links))
        step = min(link.told_at for link in links if link.told_at is not None)
        context.update_facts(own_save=OwnSave(step))
        await self._changed.until(lambda: all(link.has_exited or link.went_on for link in links))
        if any(link.went_on for link in links):
            context.update_facts(own_save=OwnSave(step, "ignored"))
        elif not self.failures.by_rank and context.orders.value.trainers == "run":
            context.update_facts(own_save=OwnSave(step, "saved"))

    async def _wait_for_stop_order(self) -> Orders:
        """Returns the orders once they no longer say to run this generation.

        It returns sooner if this host is leaving and the coordinator is slow, so that a script
        without hooks still gets the signal in time.
        """
        context, running = self._context, (self.generation.number, "run")

        async def stop_unasked() -> None:
            await context.facts.until(lambda facts: facts.exiting)
            await trio.sleep(COORDINATOR_S)
            if not self._links and context.facts.value.trainers == "running":
                nursery.cancel_scope.cancel()

        async with alongside(stop_unasked) as nursery:
            nursery.start_soon(self._graceful_stop.saves.track_open_files, lambda: not self._links)
            await context.orders.until(lambda new: (new.generation, new.trainers) != running)
        return context.orders.value

    async def _stop_gracefully(self, signal_name: str) -> None:
        self._phase, timeout = "graceful_stop", self._context.options.shutdown_timeout
        seconds = SHUTDOWN_TIMEOUT_S if timeout is None else timeout
        number = signal.Signals.__members__.get(signal_name, signal.SIGTERM)
        await self._graceful_stop.stop(number, seconds, self._is_any_host_saving)

    def _is_any_host_saving(self, saving_here: bool) -> bool:
        """Publishes this host's answer too. A sharded save needs every rank until all are done."""
        self._context.update_facts(saving=saving_here)
        return saving_here or self._context.orders.value.saving

    async def _ask_to_quit(self, is_planned: bool) -> None:
        """Lets trainers with hooks flush their files, and those that raised run their clean-up."""
        share_s = CLEAN_UP_SHARE * self._context.view.value.state.restart_s
        quit_s = max(PLANNED_FLUSH_S if is_planned else QUIT_S, share_s)
        with trio.move_on_after(QUIT_S):
            for link in list(self._links.values()):
                if link.restored and link.connected:
                    await link.send(Quit(quit_s))
        with trio.move_on_after(quit_s - QUIT_S):
            await self._changed.until(lambda: not self._flushing())
        await self._drain_links()
        for rank in self._flushing() if is_planned else ():
            self._context.say(f"rank {rank} is killed with its logs unflushed: it does not answer")
        failures = self.failures.by_rank.values()
        culprits = {f.rank - self.ranks.start for f in failures if f.kind != "follow_on"}
        with trio.move_on_after(max(CLEAN_UP_S, share_s)):
            await self._changed.until(lambda: culprits <= self._exited)

    def _flushing(self) -> list[int]:
        links = self._links.values()
        alive = (x for x in links if x.connected and x.restored and not x.has_exited)
        return [self.ranks[link.local_rank] for link in alive]

    async def _drain_links(self) -> None:
        """Waits for a last snapshot that may still be in a socket, and for its digests."""
        links = self._links.values()
        with trio.move_on_after(QUIT_S):  # a trainer's children may hold the socket open
            await self._changed.until(lambda: not any(x.connected and x.restored for x in links))
        await self._changed.until(lambda: not any(link.sealing for link in links))

    async def kill(self) -> None:
        """Kills what is left of the trainers, and frees the memory that they were using."""
        self._phase, links = "killing", self._links.values()
        await self._context.fork_server.kill()
        trace("exited")
        for link in links:
            link.cancel_scope.cancel()
        await self._changed.until(lambda: not any(link.connected for link in links))
        for link in links:
            link.release_slots()
        self._restorer.release()  # if cut short, it would hold its copies until a full collection
        await self._context.gpu_release.wait()
        if self._context.facts.value.trainers == "running":
            self._context.update_facts(trainers="stopped")
