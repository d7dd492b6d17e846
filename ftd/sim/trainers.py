"""Synchronous trainers as their launcher and daemon see them. A host's ranks move as one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ftd.protocol.job import Failure, FailureKind, Holding, Progress, TrainerOrders
from ftd.protocol.snapshots import Layout, SnapshotId
from ftd.sim.clock import NEVER, Action
from ftd.sim.signs import Signs
from ftd.sim.world import RETRY_S, STORE_IS_DOWN, World

if TYPE_CHECKING:
    from ftd.sim.host import Host

SNAPSHOT_S = 0.01


@dataclass
class Script:
    steps: int = 10**6
    start_s: float = 0.1
    step_s: float = 0.25
    snapshot_every: int | None = None
    persist_every: int | None = None
    sharded: bool = False
    per_rank: bool = False
    rescue: bool = True
    hooked: bool = True
    nonfinite_from: float = NEVER
    epilogue_s: float = 0.05  # from leaving the block to the exit
    jitter: float = 0  # of a step's time, as the deviation of its logarithm
    works: bool = False  # whether `extra_s` shows as work, as compiling or loading would
    extra_s: "Callable[[Trainers], float]" = lambda trainers: 0  # added to the coming step
    phase: "Callable[[Trainers], str]" = lambda trainers: ""  # that `extra_s` is declared as
    hangs: "Callable[[Trainers], bool]" = lambda trainers: False
    crashes_on_import: "Callable[[Trainers], bool]" = lambda trainers: False
    crashes: "Callable[[Trainers], bool]" = lambda trainers: False
    stops: "Callable[[Trainers], bool]" = lambda trainers: False
    breaks: "Callable[[Trainers], bool]" = lambda trainers: False
    skips_snapshot: "Callable[[Trainers], bool]" = lambda trainers: False
    fingerprint: "Callable[[Trainers], str]" = lambda trainers: "model"


class Trainers:
    def __init__(self, host: "Host", world: World) -> None:
        self.host, self.world, self.script = host, world, host.cluster.script
        self.name, self.generation = host.name, world.generation
        self.ranks = tuple(world.ranks[host.me.nonce])
        self.step = self.generation.start_step
        self.stop_at = self.generation.stop_at
        self.alive = True
        self.entered = self.failed = self.at_boundary = self.parked = self.flushed = False
        self.hung = self.holds_gil = self.is_working = False
        self.collectives = 0
        self.own_s = 0.0
        self.signs = Signs(self)
        self.progress = Progress(persist_every=self.script.persist_every, stage="first")
        self.orders = TrainerOrders()
        world.trainers[host.me.nonce] = self
        self.later(self.script.start_s, self._import)

    def later(self, delay: float, action: Action) -> None:
        self.host.later(delay, self._act, action)

    def _act(self, action: Action) -> None:
        if self.alive and not self.failed:
            action()

    def end(self) -> None:
        if self.alive and not self.host.vanished:
            self.world.ended.append(self.host)
        self.alive = False
        self.world.leave(self)

    def fail(self, kind: FailureKind, summary: str) -> None:
        self.failed = True
        self.world.leave(self)
        traceback = f'File "train.py", line {len(summary)}\n{summary}'
        failure = Failure(kind, self.ranks[0], summary, traceback if kind != "signal" else "")
        # A rank that only saw a peer go stays, in case its state is to be rescued.
        if kind == "follow_on" and self.entered:
            self.host.tell(failure=failure)
        else:
            self.end()
            self.host.tell(failure=failure, trainers="stopped")

    def replay(self) -> None:
        if self.alive and self.entered:
            self.report()

    def obey(self, orders: TrainerOrders) -> None:
        self.orders = orders
        if not (self.alive and self.entered) or self.failed or self.holds_gil or self.progress.left:
            return
        self._answer_halt()
        if self.at_boundary:
            self._leave_boundary()

    def rescue(self) -> None:
        able = self.script.rescue and not self.script.sharded and not self.holds_gil
        if able and self.alive and self.entered and self.step > self.generation.start_step:
            self._snapshot(final=True)

    def report(self, **changes: Any) -> None:
        self.progress = replace(self.progress, step=self.step, **changes)
        if not self.holds_gil:
            self.host.trainers_report(self)

    def _import(self) -> None:
        if self.script.crashes_on_import(self):
            self.fail("exception", "ImportError: no module named flash")
        elif self.script.hooked:
            self._join(self._enter_block)
        else:
            self.later(self.script.steps * self.script.step_s, self._exit)

    def _join(self, then: Action) -> None:
        if not self.hung:
            self.collectives += 1
            self.world.join(self, then)

    def _enter_block(self) -> None:
        self.host.tell(attached=True)
        problem = self.world.fetch(self)
        if problem is STORE_IS_DOWN:
            self.later(1, self._enter_block)
        elif problem:
            self.fail(*problem)
        else:
            self.entered = self.at_boundary = True
            self.report()
            self.signs.watch()
            self.obey(self.orders)

    def _answer_halt(self) -> None:
        halt = self.orders.halt
        if halt and halt.id != self.progress.halt_id:
            self.report(halt_id=halt.id, halt_at=self.step + (not self.at_boundary))

    def _leave_boundary(self) -> None:
        halt = self.orders.halt
        ends = halt and halt.ends_loop and halt.at == self.step
        stopped = self.stop_at is not None and self.step >= self.stop_at
        if self.step >= self.script.steps or ends or stopped or self.script.breaks(self):
            self.at_boundary = False
            return self._leave_block()
        if halt and halt.at is None and self.step >= (self.progress.halt_at or 0):
            return
        if halt and halt.at == self.step:
            self.parked = self.parked or self._snapshot(final=True)
            if not self.parked:
                self.later(RETRY_S, lambda: self.obey(self.orders))
            return
        if not halt and self.progress.stop_at is not None:
            return
        self.at_boundary = self.parked = False
        self._begin_step()

    def _begin_step(self) -> None:
        script = self.script
        self.own_s = script.step_s * self.host.slowdown
        if script.jitter:
            self.own_s *= self.host.cluster.random.lognormvariate(0, script.jitter)
        extra_s = script.extra_s(self)
        self.is_working = script.works and extra_s > 0
        if phase := script.phase(self):
            self.report(stage="phase", phase=phase)
        self.later(self.own_s + extra_s, self._compute)

    def _compute(self) -> None:
        self.is_working = False
        self.hung = self.hung or self.script.hangs(self)
        if self.script.crashes(self):
            self.fail("exception", "ValueError: bad batch")
        else:
            self._join(self._finish_step)

    def _finish_step(self) -> None:
        stopping = self.progress.stop_at is None and self.script.stops(self)
        self.step += 1
        if self.step > self.world.reached:
            self.world.reached, self.world.stepped_at = self.step, self.host.cluster.now
        period = self.script.snapshot_every or self.orders.period
        if self.step == self.generation.start_step + 1 or (period and self.step % period == 0):
            self._snapshot(final=False)
        stop_at = self.step if stopping else self.progress.stop_at
        self.report(
            step_s=self.world.step_s,
            snapshot_s=SNAPSHOT_S,
            stop_at=stop_at,
            stage="step",
            phase="",
            sightings=(),
            timing=self.signs.step_finished(),
        )
        self.at_boundary = True
        self.obey(self.orders)

    def _snapshot(self, final: bool) -> bool:
        script, world = self.script, self.world
        if script.skips_snapshot(self):
            return False
        layout = Layout(world.size, 2, script.fingerprint(self), script.sharded, script.per_rank)
        snapshot = SnapshotId(self.step, self.generation.number, final)
        own = Holding(snapshot, layout, True, self.ranks)
        return self.host.buffers.seal(own, world.neighbours[self.host])

    def _leave_block(self) -> None:
        saved = self._snapshot(final=True)
        self.report(left=True, stage="left" if saved else "save")
        if saved:
            self.later(self.script.epilogue_s, self._exit)
        else:
            self.later(RETRY_S, self._leave_block)

    def _exit(self) -> None:
        self.end()
        self.host.tell(trainers="done", exited=self.ranks)
