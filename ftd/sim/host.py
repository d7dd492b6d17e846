"""One host: a model of its launcher, and the faults that can strike it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ftd.core import timing
from ftd.core.job.events import CooldownCleared, DrainOrdered, Event, TrainerReported
from ftd.core.job.job import Job
from ftd.protocol.consistency import KeyDigests
from ftd.protocol.job.facts import (
    STOP_COMMAND,
    Audit,
    HealthCheckResult,
    HostFacts,
    StackDump,
    UploadProgress,
)
from ftd.protocol.job.launcher import (
    Exit,
    Invocation,
    LauncherEvent,
    LauncherOrder,
    LedgerSeen,
    Orders,
    Probed,
    Received,
    Send,
    StartFrom,
)
from ftd.protocol.job.peers import HealthVerdict, LauncherPing, PeerMessage, Push
from ftd.protocol.job.progress import TrainerOrders
from ftd.protocol.records import Cause, Member, Settings, View
from ftd.sim.buffers import Buffers
from ftd.sim.clock import Process
from ftd.sim.daemon import Daemon
from ftd.sim.store import StoreClient
from ftd.sim.trainers import Trainers

if TYPE_CHECKING:
    from ftd.sim.cluster import Cluster

STOP_S = 0.02
RECONNECT_S = 0.05
INSPECT_S = 0.2
HEALTH_CHECK_S = 1.0
WATCH_S = 4.0


class Host(Process):
    def __init__(
        self,
        cluster: "Cluster",
        member: Member,
        settings: Settings,
        warm_s: float,
        start_from: StartFrom | None,
    ) -> None:
        super().__init__(cluster, member.name)
        self.cluster, self.me = cluster, member
        self.view = cluster.ledger[-1]
        self.invocation = Invocation(member, settings, "store/job", self.view.head.seq, start_from)
        self.facts, self.orders = HostFacts(master_port=29500), Orders()
        self.exit: Exit | None = None
        self.vanished = False
        self.daemon: Daemon | None = None
        self.trainers: Trainers | None = None
        self.drained: Cause | None = None
        self.drained_now = False
        self.unfit: HealthVerdict | None = None  # the health monitor's verdict
        self.symptoms = ""
        self.checkup_problem = ""
        self.slowdown = 1.0
        self.notes: list[str] = []
        self.buffers = Buffers(self)
        self.store = StoreClient(self, self._see)
        self.started_at = cluster.now
        self._beating = False
        self._stopping: Trainers | None = None
        self._watching: Orders | None = None  # the orders that began the watch
        self.start_daemon()
        self.later(warm_s, lambda: self.tell(warm=True))

    @property
    def job(self) -> Job | None:
        return self.daemon.job if self.daemon else None

    # Faults

    def kill(self) -> None:
        """The processes end, so their ports refuse and their connections close."""
        super().kill()
        self.kill_daemon()
        if self.trainers:
            self.trainers.end()

    def vanish(self) -> None:
        """The power fails, and nothing tells the others."""
        self.vanished = self.alive or self.vanished
        self.kill()

    def crash_trainer(self) -> None:
        if self.trainers and self.trainers.alive and not self.frozen:
            self.trainers.fail("signal", "SIGKILL")

    def hang(self, holding_gil: bool = False) -> None:
        """The present trainers reach no further collective."""
        if self.trainers:
            self.trainers.hung, self.trainers.holds_gil = True, holding_gil

    def signal(self) -> None:
        self.later(0, lambda: self.tell(exiting="SIGTERM"))

    def drain(self, drained: bool = True, now: bool = False) -> None:
        self.drained_now = now
        self.drained = Cause("drained", self.name) if drained else None
        self._emit(DrainOrdered(self.drained, now))
        self._emit(CooldownCleared())

    def kill_daemon(self) -> None:
        if self.daemon:
            self.daemon.gossip.stop()
            self.daemon = None
            if self.trainers:
                self.trainers.orphan()

    def start_daemon(self) -> None:
        if not self.alive or self.daemon:
            return
        self.daemon = Daemon(self)
        if self.trainers:
            self.trouble()
            self.later(RECONNECT_S, self.trainers.replay)

    # What the daemon is told

    def _emit(self, event: Event) -> None:
        if self.daemon:
            self.daemon.handle(event)

    def tell(self, **changes: object) -> None:
        self.facts = replace(self.facts, **changes)
        self._emit(self.facts)

    def _see(self, view: View) -> None:
        self.cluster.invariants.check_view(view)
        self.view = view
        self._emit(LedgerSeen(view))

    def trainers_report(self, trainers: Trainers) -> None:
        if self.daemon is None:
            return
        number, progress = trainers.generation.number, trainers.progress
        for local_rank, rank in enumerate(trainers.ranks):
            if local_rank and progress.stall_samples:
                seen = replace(progress.stall_samples[0], rank=rank)
                progress = replace(progress, stall_samples=(seen,))
            self.daemon.handle(TrainerReported(number, local_rank, progress))

    def _receive(self, sender: "Host", message: PeerMessage) -> None:
        if isinstance(message, LauncherPing):
            self.cluster.reply(self, sender, sender._emit, Probed(self.me.nonce, True))
        elif isinstance(message, Push):
            self.store.ledger.adopt(message.head, message.generation)
        else:
            self._emit(Received(sender.me.nonce, message))

    # What the daemon orders

    def perform(
        self, order: LauncherOrder | TrainerOrders, answer: Callable[[LauncherEvent], None]
    ) -> None:
        if isinstance(order, Send):
            self._send(self.cluster.launchers[order.to.nonce], order.message)
        elif isinstance(order, Orders):
            self._obey(order)
        elif not isinstance(order, TrainerOrders):
            self.spawn(self.store.serve(order), answer)
        elif self.trainers and self.trainers.generation.number == self.orders.generation:
            self.trainers.obey(order)

    def _send(self, target: "Host", message: PeerMessage) -> None:
        cluster = self.cluster
        if target.alive:
            cluster.stream(self, target, target._receive, self, message)
        elif not target.vanished and cluster.carries(self, target):
            cluster.reply(target, self, self._emit, Probed(target.me.nonce, False))

    def _beat(self) -> None:
        self._beating = self.orders.coordinating
        if self._beating:
            self.store.beat()
            self.later(timing.HEARTBEAT_S, self._beat)

    def _obey(self, orders: Orders) -> None:
        before, self.orders = self.orders, orders
        if orders.note and orders.note != before.note:
            self.notes.append(orders.note)
        if orders.exit:
            self.exit = orders.exit
            self.cluster.invariants.check_exit(self)
            if before.coordinating and self.store.works:
                self.cluster.delete(self.view.state.pruned)
            return self.kill()
        if not self._beating:
            self._beat()
        if orders.upload != before.upload:
            self.tell(upload=orders.upload and UploadProgress(orders.upload))
            if orders.upload:
                self.later(self.cluster.upload_s, self.buffers.upload, orders.upload)
        if orders.inspect and orders.inspect != before.inspect:
            self.later(INSPECT_S, self._inspect, orders.inspect)
        if orders.audit != before.audit:
            self.later(INSPECT_S, self._answer_audit, orders.audit)
        if orders.health_check != before.health_check:
            self.later(HEALTH_CHECK_S, self._check_up, orders.health_check)
        if orders.watch != before.watch:
            self._watching = orders if orders.watch else None
            if orders.watch:
                self.later(0, self._watch, orders)
            elif self.facts.stage:
                self.tell(stage=None)
        if orders.dismissed and not self.facts.exiting:
            self.tell(exiting=STOP_COMMAND)
        self.buffers.serve()
        self._follow_orders()

    def _inspect(self, inspection: str) -> None:
        self.tell(
            stacks=StackDump(inspection, self.trainers.signs.stacks() if self.trainers else ())
        )

    def _answer_audit(self, audit: Audit | None) -> None:
        """Each section has one key."""
        holding = self.buffers.holding(audit.snapshot) if audit else None
        digests = (*holding.digests.assumed, *holding.digests.kept) if holding else ()
        tables = (
            KeyDigests(digest.section, rank, {f"{digest.section.entry}.0.weight": digest.value})
            for digest in digests
            for rank in digest.ranks
        )
        self.tell(audit=audit, audited=tuple(tables))

    def _check_up(self, number: int) -> None:
        self.tell(health_check=HealthCheckResult(number, self.checkup_problem))

    def _watch(self, since: Orders) -> None:
        """What the launcher sees of stalled trainers from outside."""
        if since is not self._watching:
            return
        trainers = self.trainers
        if trainers and trainers.alive:
            work = self.facts.work + (trainers.is_working and not trainers.entered)
            if (trainers.stage, work) != (self.facts.stage, self.facts.work):
                self.tell(stage=trainers.stage, work=work)
        self.later(WATCH_S, self._watch, since)

    def _follow_orders(self) -> None:
        orders, facts, trainers = self.orders, self.facts, self.trainers
        if facts.trainers == "running" and trainers:
            must_stop = facts.generation != orders.generation or orders.trainers != "run"
            if must_stop and self._stopping is not trainers:
                self._stopping = trainers
                self.later(STOP_S, self._freeze, trainers)
        elif facts.generation != orders.generation:
            run = orders.trainers == "run" and self.view.state.generation == orders.generation
            self.tell(
                generation=orders.generation,
                trainers="running" if run else "stopped",
                attached=False,
                failure=None,
                exited=(),
                stage=None,
                expects_hooks=facts.expects_hooks or (run and self.cluster.script.hooked),
            )
            if run:
                self.trainers = Trainers(self, self.cluster.worlds[orders.generation])
                self.trainers.orders = (self.job and self.job.trainer_orders) or TrainerOrders()
                self.cluster.invariants.check_start(self, self.trainers)
                self.buffers.serve()

    def _freeze(self, trainers: Trainers) -> None:
        how = self.orders.trainers if self.orders.generation == self.facts.generation else ""
        wait_s = trainers.freeze(self.orders.rescue_s if how == "rescue" else 0)
        self.later(wait_s, self._kill_trainers, trainers, how)

    def _kill_trainers(self, trainers: Trainers, how: str) -> None:
        if trainers.alive:
            if how == "rescue" and self.orders.generation == self.facts.generation:
                trainers.rescue()
            trainers.replay()
            trainers.world.hurried |= self.drained_now
            trainers.flushed = how == "quit" and not trainers.failed
            trainers.end()
        self.buffers.give_back()
        self.later(self.cluster.script.exit_s, self._reap)

    def _reap(self) -> None:
        if self.facts.trainers == "running":
            self.tell(trainers="stopped")
        self._follow_orders()
