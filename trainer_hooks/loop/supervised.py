"""What happens at a step boundary under `ftd run`."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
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
from ftd.protocol.job.facts import FailureKind, Protection
from ftd.protocol.job.progress import STAGES, Progress, Stage
from ftd.protocol.open_files import flush_outputs
from ftd.protocol.snapshots import SnapshotId
from ftd.protocol.trainer import Attach, Contact, Protected, Restored, RestorePoint
from trainer_hooks.links.daemon_client import DaemonClient
from trainer_hooks.links.launcher_client import LauncherClient
from trainer_hooks.links.notices import NoticeSender
from trainer_hooks.links.restore_source import LauncherSource, Refusal, expect
from trainer_hooks.loop.claims import claim
from trainer_hooks.loop.gradients import GradientTracker
from trainer_hooks.loop.signal_shield import SignalShield
from trainer_hooks.monitoring.collective_timer import CollectiveTimer
from trainer_hooks.monitoring.stall_sampler import StallSampler
from trainer_hooks.monitoring.stopwatch import EXCUSED, FORWARD, OTHER, WAITING, Stopwatch
from trainer_hooks.state import Buffer, Snapshotter, StateError

# A rescue takes a rank that has been in a collective for this long to be waiting for a dead one.
COLLECTIVE_S = 1.0


class Regrouped(Exception):
    """The job has other ranks now, and goes on from this step. Raised only with `--in-place`."""

    def __init__(self, step: int) -> None:
        self.step = step


class Supervised:
    """Connects a `Run` to its launcher and daemon: restores, snapshots, reports and obeys.

    `Run` calls `enter` once; then `reach_boundary`, `begin_step` and `end_step` for each step; and
    `leave` once.
    """

    _entered = False

    def __init__(
        self,
        contact: Contact,
        snapshotter: Snapshotter,
        notices: NoticeSender,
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
        self._shield = SignalShield()
        self._buffers: dict[int, Buffer] = {}
        self._awaits_comparison = False

    def enter(self) -> int:
        """Connects, restores the state, and starts monitoring. Returns the step to start at."""
        if Supervised._entered:
            raise RuntimeError("a script has one supervise() block; call steps() in it again")
        claim("supervise")
        Supervised._entered = True
        contact, snapshotter = self._contact, self._snapshotter
        self._attach()
        on_cuda = snapshotter.device is not None
        self._track_gradients()
        snapshotter.updates.on_step.append(lambda optimizer: self._gradients.stepped(optimizer))
        self._collective_timer = CollectiveTimer(self._stopwatch, snapshotter.modules, on_cuda)
        self._enter_stage("first")
        self._daemon.await_orders()
        if self._daemon.is_daemon_too_old and contact.world_size > 1:
            self._notices(
                "inexact",
                "this host's daemon is too old to compare the ranks, so large tensors that differ "
                "between them are not saved for each; upgrade it",
            )
        return self._start

    def _attach(self) -> None:
        """Connects to the launcher and the daemon for one generation, and takes its state."""
        contact, snapshotter = self._contact, self._snapshotter
        self._channel = BlockingChannel.connect(f"\0{contact.launcher_socket}")
        self._shield.open(self._channel)
        self._channel.send(Attach(PROTOCOL, contact.generation, contact.local_rank))
        try:
            point = expect(self._channel, RestorePoint)
            self._start_reporting(point.step)
            self._load(point)
        except Exception as error:
            self._report(error)
            self._channel.close()
            self._shield.close()
            raise
        callbacks = self._notices, self._quit, self._is_stuck, self._on_resume
        self._launcher = LauncherClient(
            self._channel, contact, snapshotter, *callbacks, self._buffers
        )
        self._channel.send(Restored(snapshotter.can_rescue))

    def _detach(self) -> None:
        """Leaves the generation, once any snapshot under way is with the launcher."""
        self._daemon.close()
        self._launcher.await_seal(MUST_SNAPSHOT_S)
        self._launcher.disconnect()
        os.close(self._stage_file)
        self._stage, self._protection = "save", None

    def _abort(self) -> None:
        """Frees the training thread from its collectives, which takes `--in-place`."""

    def _on_resume(self) -> None:
        self._abort()
        self._daemon.wake()

    def _start_reporting(self, step: int) -> None:
        contact = self._contact
        self._notices.connect(self._channel)
        self._stage_file = self._channel.descriptor()
        self._start = step
        self._schedule = SnapshotSchedule(step, self._snapshot_every, self._persist_every)
        progress = Progress(step, persist_every=self._persist_every, stage=self._stage, taken=())
        sampler = StallSampler(contact.rank, self._snapshotter.device)
        self._daemon = DaemonClient(contact, progress, sampler, self._abort)

    def _load(self, point: RestorePoint) -> None:
        """Loads the snapshot, if there is one."""
        contact, snapshotter, layout = self._contact, self._snapshotter, point.layout
        snapshotter.begin(contact.launch, contact.fresh, contact.started_at)
        self._awaits_comparison = contact.world_size > 1 and not (layout and layout.comparison)
        if layout is None:
            snapshotter.start_afresh()
        else:
            snapshotter.restore(LauncherSource(self._channel, point, layout))

    def _track_gradients(self) -> None:
        self._gradients = GradientTracker(self._snapshotter.inventory, self._notices)

    def _has_unsaved_steps(self, step: int) -> bool:
        return step > self._start

    def reach_boundary(self, step: int) -> None:
        """Makes a rescue point, except at a generation's first boundary, which has nothing new."""
        self._snapshotter.boundary(step, rescuable=self._savable and self._has_unsaved_steps(step))
        self._report_costs(self._snapshotter.copier.costs())
        while self._launcher.dropped:
            self._schedule.dropped(self._launcher.dropped.pop())
            self._daemon.report(taken=self._schedule.taken)
        protection = self._protection
        if protection and protection.no_rescue != self._snapshotter.no_rescue:
            self._tell_protection()

    def _tell_protection(self) -> None:
        """Tells the launcher the state's size, the script's cadence, and whether rescue is on."""
        size, no_rescue = self._launcher.state_bytes, self._snapshotter.no_rescue
        self._protection = Protection(size, self._snapshot_every, self._persist_every, no_rescue)
        self._channel.try_send(Protected(self._protection))

    def begin_step(self, step: int) -> bool:
        """Takes a snapshot if one is due, and waits at any barrier. False ends the loop."""
        if self._contact.stop_at is not None and step >= self._contact.stop_at:
            return False
        self._snapshot_if_due(step)
        if self._wait_at_barrier(step) is not BoundaryAction.GO:
            return False
        self._enter_stage("step" if step > self._start else "first")
        self._step_began = time.perf_counter()
        self._stopwatch.begin(self._first_part)
        return True

    def _wait_at_barrier(self, step: int) -> BoundaryAction | None:
        flushed = False
        while (action := self._daemon.arrive(step, flushed, self._savable)) is BoundaryAction.FLUSH:
            self._snapshot(step, SnapshotNeed.MUST, final=True)
            flushed = True
        return action

    def timed(self, batches: Iterable[tuple[Any, float]]) -> Iterator[tuple[Any, float]]:
        self._first_part = OTHER
        return self._stopwatch.timed(batches)

    def end_step(self, step: int) -> None:
        self._step_times.append(time.perf_counter() - self._step_began)
        self._savable = not self._gradients.are_pending()
        self._longest_step_s = max(self._step_times)
        typical = median_low(self._step_times)
        self._daemon.report(urgent=step == self._start + 1, step=step, step_s=typical)
        if timing := self._stopwatch.end():
            self._daemon.report(timing=timing)

    def loop_left(self) -> None:
        """Times what follows a loop, such as a last evaluation, as a phase and not a step."""
        if self._stage != "left":
            self._enter_stage("phase")

    def _enter_stage(self, stage: Stage) -> None:
        if stage != self._stage:
            self._stage = stage
            self._report_stage()

    def _report_stage(self) -> None:
        in_phase = self._phases and self._stage != "left"
        stage, phase = ("phase", self._phases[-1]) if in_phase else (self._stage, "")
        self._daemon.report(stage=stage, phase=phase)
        # The side thread cannot tell of it if what follows keeps the GIL.
        os.pwrite(self._stage_file, bytes([STAGES.index(stage)]), 0)

    def loop_ended(self, step: int) -> None:
        self._snapshot_if_due(step, ends_loop=True)

    def stop(self) -> None:
        self._daemon.stop()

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

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Leaves work that this rank does for others out of its own time."""
        part = self._stopwatch.switch(EXCUSED)
        try:
            yield
        finally:
            self._stopwatch.resume(part)

    def _snapshot_if_due(self, step: int, ends_loop: bool = False) -> None:
        if need := self._schedule.need(step, self._daemon.orders, ends_loop, self._savable):
            self._snapshot(step, need)
            if self._awaits_comparison:
                # Once in a job's life, or one that is soon over might end with nothing saved.
                self._awaits_comparison = False
                size, longest_s = self._launcher.state_bytes, self._longest_step_s
                patience = SnapshotNeed.SOON.patience(size, longest_s, outgrown=False)
                self._daemon.await_comparison(patience)

    def _snapshot(self, step: int, need: SnapshotNeed, final: bool = False) -> None:
        # Before anything is held, so that a collective that never ends is still a hung step, and
        # can still be rescued from.
        self._snapshotter.await_device()
        self._enter_stage("save")
        snapshot = SnapshotId(step, self._contact.generation, final)
        if known_differences := self._daemon.orders.known_differences:
            self._snapshotter.keep_per_rank(known_differences.differing)
        blocked = self._launcher.snapshot(snapshot, need, self._longest_step_s)
        self._schedule.tried(snapshot, taken=blocked is not None)
        if blocked is not None:
            # What the CPU waits for says little of a device. Its own time comes after a step.
            self._report_costs([blocked] if self._snapshotter.device is None else [])
            self._daemon.report(taken=self._schedule.taken)
            if self._protection is None:
                self._tell_protection()
        elif need is SnapshotNeed.MUST:
            raise RuntimeError(f"no snapshot buffer came free in {MUST_SNAPSHOT_S:g} s")

    def _report_costs(self, seconds: list[float]) -> None:
        if seconds:
            self._snapshot_times.extend(seconds)
            self._daemon.report(snapshot_s=median_low(self._snapshot_times))

    def _is_stuck(self, waited_s: float) -> bool:
        """Whether a rescue should stop waiting for this rank to reach its boundary.

        Called on the listener thread. If no optimizer has begun, only the device can still be
        behind.
        """
        if self._snapshotter.updates.stepped or self._snapshotter.updates.unfinished:
            return self._stopwatch.part == WAITING and waited_s > COLLECTIVE_S
        return waited_s > COLLECTIVE_S + self._longest_step_s

    def leave(self, step: int, error: BaseException | None) -> None:
        """Saves the final state or reports `error`, and then disconnects."""
        if os.getpid() != self._pid:
            return  # a forked child is unwinding, and the sockets are its parent's
        self._collective_timer.close()
        self._gradients.close()
        try:
            if error is None:
                self._save(step)
            else:
                self._fail(error, step)
        finally:
            self._daemon.report(left=True)
            self._enter_stage("left")
            self._daemon.send_now(timeout=1)
            self._launcher.close()
            self._shield.close()

    def _save(self, step: int) -> None:
        try:
            self._daemon.report(
                urgent=True, left=True, step=step, left_at=(step, self._contact.rank)
            )
            if not self._savable:
                self._notices(
                    "inexact",
                    f"gradients are pending after step {step}, the last, and are not saved; a job "
                    "that resumes there goes on without them",
                )
            self.reach_boundary(step)
            self._snapshot(step, SnapshotNeed.MUST, final=True)
            self._launcher.await_seal(MUST_SNAPSHOT_S)
        except Exception as error:
            self._fail(error, step)
            raise

    def _fail(self, error: BaseException, step: int) -> None:
        """Reports an exception, and holds it back until the launcher has had a chance to rescue."""
        self._launcher.in_error = True
        self._daemon.send_now()
        if self._report(error, step):
            self._launcher.released.wait()  # the launcher's timeouts or its death end this

    def _report(self, error: BaseException, step: int | None = None) -> bool:
        """Sends an exception to the launcher. Returns False if the launcher is gone."""
        kind: FailureKind | None = "fatal" if isinstance(error, StateError) else None
        raised = describe(error, error.kind if isinstance(error, Refusal) else kind)
        return self._channel.try_send(replace(raised, step=step))

    def _quit(self, within_s: float) -> None:
        """Obeys the order to quit, on the listener thread.

        After a flush the process exits without returning to user code. An exception that was held
        back is raised.
        """
        self._daemon.send_now()
        in_error = self._launcher.in_error
        flush_outputs(within_s, closing=not in_error, notify=partial(self._notices, "inexact"))
        if self._launcher.in_error:
            self._launcher.released.set()
        else:
            self._channel.close()
            os._exit(0)
