"""What happens at a step boundary under `ftd run`."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from statistics import median_low
from typing import Any

from msgspec.structs import replace

from ftd.core.checkpoint.boundary import (
    MUST_SNAPSHOT_S,
    BoundaryAction,
    SnapshotNeed,
    SnapshotSchedule,
)
from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.control import PROTOCOL
from ftd.protocol.failures import describe
from ftd.protocol.framing import Disconnected
from ftd.protocol.job.facts import FailureKind, Protection
from ftd.protocol.job.progress import STAGES, Progress, Stage
from ftd.protocol.open_files import flush_files
from ftd.protocol.snapshots import SnapshotId
from ftd.protocol.trainer import Attach, Contact, Protected, Raised, Restored, RestorePoint
from trainer_hooks.gate import Gate
from trainer_hooks.gradients import Gradients
from trainer_hooks.notices import Notices
from trainer_hooks.restore_source import LauncherSource, Refusal, expect
from trainer_hooks.signals import SignalShield
from trainer_hooks.slots import Slots
from trainer_hooks.state import Snapshotter, StateError
from trainer_hooks.stopwatch import EXCUSED, FORWARD, OTHER, WAITING, Stopwatch
from trainer_hooks.waits import Waits
from trainer_hooks.witness import Witness

# A rescue takes a rank that has been in a collective for this long to be waiting for a dead one.
COLLECTIVE_S = 1.0


class Supervised:
    _entered = False

    def __init__(
        self,
        contact: Contact,
        snapshotter: Snapshotter,
        notices: Notices,
        snapshot_every: int | None,
        persist_every: int | None,
    ) -> None:
        self._contact, self._snapshotter = contact, snapshotter
        self._notices = notices
        self._savable = True  # this boundary
        self._protection: Protection | None = None
        # As plain integers, since NumPy's cannot be sent.
        self._snapshot_every = snapshot_every and int(snapshot_every)
        self._persist_every = persist_every and int(persist_every)
        self._step_times: deque[float] = deque(maxlen=9)
        self._snapshot_times: deque[float] = deque(maxlen=5)
        self._step_began = 0.0
        self._longest_step_s = 0.0
        self._stopwatch = Stopwatch(contact.rank, snapshotter.device)
        self._first_part = FORWARD  # of a step, unless the script takes its batches from ftd
        self._stage: Stage = "save"
        self._phases: list[str] = []
        self._pid = os.getpid()
        self._shield = SignalShield(self._signalled)

    def enter(self) -> int:
        if Supervised._entered:
            raise RuntimeError("a script has one supervise() block; call steps() in it again")
        Supervised._entered = True
        contact = self._contact
        self._channel = BlockingChannel.connect(f"\0{contact.launcher_socket}")
        self._shield.open()
        self._channel.send(Attach(PROTOCOL, contact.generation, contact.local_rank))
        try:
            point: RestorePoint = expect(self._channel, RestorePoint)
            self._notices.connect(self._channel)
            self._stage_file = self._channel.descriptor()
            self._start = point.step
            self._schedule = SnapshotSchedule(point.step, self._snapshot_every, self._persist_every)
            every = self._persist_every
            progress = Progress(point.step, persist_every=every, stage=self._stage, taken=())
            self._gate = Gate(contact, progress, Witness(contact.rank, self._snapshotter.device))
            self._snapshotter.begin(contact.launch, contact.fresh, contact.started_at)
            self._awaits_comparison = contact.world_size > 1 and not (
                point.layout and point.layout.comparison
            )
            if point.layout is None:
                self._snapshotter.start_afresh()
            else:
                self._snapshotter.restore(LauncherSource(self._channel, point, point.layout))
        except Exception as error:
            self._report(error)
            self._channel.close()
            self._shield.close()
            raise
        self._slots = Slots(self._channel, contact, self._snapshotter, self._quit, self._is_stuck)
        self._channel.send(Restored(self._snapshotter.can_rescue))
        on_cuda = self._snapshotter.device is not None
        self._gradients = Gradients(self._snapshotter.inventory, self._notices)
        self._snapshotter.on_step.append(self._gradients.stepped)
        self._waits = Waits(self._stopwatch, self._snapshotter.modules, on_cuda)
        self._enter_stage("first")
        self._gate.await_orders()
        if self._gate.is_daemon_too_old and contact.world_size > 1:
            self._notices(
                "inexact",
                "this host's daemon is too old to compare the ranks, so large tensors that differ "
                "between them are not saved for each; upgrade it",
            )
        return point.step

    def reach(self, step: int) -> None:
        """A boundary. The one that a generation starts at holds nothing new to rescue."""
        self._snapshotter.boundary(step, rescuable=self._savable and step > self._start)
        protection = self._protection
        if protection and protection.no_rescue != self._snapshotter.no_rescue:
            self._tell_protection()

    def _tell_protection(self) -> None:
        size, no_rescue = self._slots.state_bytes, self._snapshotter.no_rescue
        self._protection = Protection(size, self._snapshot_every, self._persist_every, no_rescue)
        self._try_send(Protected(self._protection))

    def admit(self, step: int) -> bool:
        """Returns when the step may begin, or False if the loop is to end."""
        if self._contact.stop_at is not None and step >= self._contact.stop_at:
            return False
        self._snapshot_if_due(step)
        flushed = False
        while (verdict := self._gate.arrive(step, flushed, self._savable)) is BoundaryAction.FLUSH:
            self._snapshot(step, SnapshotNeed.MUST, final=True)
            flushed = True
        if verdict is not BoundaryAction.GO:
            return False
        self._enter_stage("step" if step > self._start else "first")
        self._step_began = time.perf_counter()
        self._stopwatch.begin(self._first_part)
        return True

    def timed(self, batches: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, float]]:
        self._first_part = OTHER
        return self._stopwatch.timed(batches)

    def finished(self, step: int) -> None:
        self._step_times.append(time.perf_counter() - self._step_began)
        self._savable = not self._gradients.are_pending()
        self._longest_step_s = max(self._step_times)
        typical = median_low(self._step_times)
        self._gate.report(urgent=step == self._start + 1, step=step, step_s=typical)
        if timing := self._stopwatch.end():
            self._gate.report(timing=timing)

    def loop_left(self) -> None:
        """Whatever follows a loop, such as a last evaluation, is no step."""
        if self._stage != "left":
            self._enter_stage("phase")

    def _enter_stage(self, stage: Stage) -> None:
        if stage != self._stage:
            self._stage = stage
            self._report_stage()

    def _report_stage(self) -> None:
        in_phase = self._phases and self._stage != "left"
        stage, phase = ("phase", self._phases[-1]) if in_phase else (self._stage, "")
        self._gate.report(stage=stage, phase=phase)
        # The side thread cannot tell of it if what follows keeps the GIL.
        os.pwrite(self._stage_file, bytes([STAGES.index(stage)]), 0)

    def loop_ended(self, step: int) -> None:
        self._snapshot_if_due(step, ends_loop=True)

    def stop(self) -> None:
        self._gate.stop()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phases.append(name[:80].encode(errors="replace").decode())
        self._report_stage()
        part = self._stopwatch.switch(EXCUSED)
        try:
            yield
        finally:
            self._stopwatch.resume(part)
            self._phases.pop()
            self._report_stage()

    def _snapshot_if_due(self, step: int, ends_loop: bool = False) -> None:
        if need := self._schedule.need(step, self._gate.orders, ends_loop, self._savable):
            self._snapshot(step, need)
            if self._awaits_comparison:
                # Once in a job's life, or one that is soon over might end with nothing saved.
                self._awaits_comparison = False
                size, longest_s = self._slots.state_bytes, self._longest_step_s
                self._gate.await_comparison(
                    SnapshotNeed.SOON.patience(size, longest_s, outgrown=False)
                )

    def _snapshot(self, step: int, need: SnapshotNeed, final: bool = False) -> None:
        self._enter_stage("save")
        snapshot = SnapshotId(step, self._contact.generation, final)
        if known_differences := self._gate.orders.known_differences:
            self._snapshotter.keep_per_rank(known_differences.differing)
        blocked = self._slots.snapshot(snapshot, need, self._longest_step_s)
        self._schedule.tried(snapshot, taken=blocked is not None)
        if blocked is not None:
            self._snapshot_times.append(blocked)
            self._gate.report(
                snapshot_s=median_low(self._snapshot_times), taken=self._schedule.taken
            )
            if self._protection is None:
                self._tell_protection()
        elif need is SnapshotNeed.MUST:
            raise RuntimeError(f"no snapshot buffer came free in {MUST_SNAPSHOT_S:g} s")

    def _is_stuck(self, waited_s: float) -> bool:
        """On the side thread. With no optimizer begun, only the device can still be behind."""
        if self._snapshotter.optimizer_stepped or self._snapshotter.optimizer_unfinished:
            return self._stopwatch.part == WAITING and waited_s > COLLECTIVE_S
        return waited_s > COLLECTIVE_S + self._longest_step_s

    def leave(self, step: int, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            return  # a forked child is unwinding, and the sockets are its parent's
        self._waits.close()
        self._gradients.close()
        try:
            if error is None:
                self._save(step)
            else:
                self._fail(error, step)
        finally:
            self._gate.report(left=True)
            self._enter_stage("left")
            self._gate.deliver(timeout=1)
            self._slots.close()
            self._shield.close()

    def _save(self, step: int) -> None:
        try:
            self._gate.report(urgent=True, left=True, step=step, left_at=(step, self._contact.rank))
            if not self._savable:
                self._notices(
                    "inexact",
                    f"gradients are pending after step {step}, the last, and are not saved; a job "
                    "that resumes there goes on without them",
                )
            self.reach(step)
            self._snapshot(step, SnapshotNeed.MUST, final=True)
            self._slots.await_seal(MUST_SNAPSHOT_S)
        except Exception as error:
            self._fail(error, step)
            raise

    def _fail(self, error: BaseException, step: int) -> None:
        """Holds the exception back until the launcher has had its chance of a rescue."""
        self._slots.in_error = True
        self._gate.deliver()
        if self._report(error, step):
            self._slots.released.wait()  # the launcher bounds its own waits, and its death ends it

    def _report(self, error: BaseException, step: int | None = None) -> bool:
        kind: FailureKind | None = "fatal" if isinstance(error, StateError) else None
        raised = describe(error, error.kind if isinstance(error, Refusal) else kind)
        return self._try_send(replace(raised, step=step))

    def _signalled(self, name: str) -> None:
        self._try_send(Raised("signal", f"got {name}, though its launcher did not", ""))

    def _try_send(self, message: object) -> bool:
        """Returns False if the launcher is gone."""
        try:
            self._channel.send(message)
        except Disconnected:
            return False
        return True

    def _quit(self) -> None:
        """On the side thread. A flush never returns to user code, but an error goes on its way."""
        self._gate.deliver()
        flush_files()
        if self._slots.in_error:
            self._slots.released.set()
        else:
            self._channel.close()
            os._exit(0)
