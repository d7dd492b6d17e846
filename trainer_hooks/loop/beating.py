"""What a call of `heartbeat()` does under `ftd run`."""

import atexit
import gc
import os
import select
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from statistics import median_low
from types import FrameType

import torch
from torch.nn.parallel import DistributedDataParallel

from ftd.core.checkpoint.boundary import BoundaryAction
from ftd.protocol.blocking import SEND_TIMEOUT_S, BlockingChannel
from ftd.protocol.control import PROTOCOL
from ftd.protocol.framing import Disconnected
from ftd.protocol.job.progress import STAGES, Progress, Stage
from ftd.protocol.open_files import flush_outputs, with_subclasses
from ftd.protocol.trainer import (
    Attach,
    Contact,
    Quit,
    Restored,
    RestorePoint,
    ToldToSave,
    WentOn,
)
from trainer_hooks.links.daemon_client import DaemonClient
from trainer_hooks.links.notices import NoticeSender
from trainer_hooks.links.restore_source import expect
from trainer_hooks.loop.signal_shield import SignalShield
from trainer_hooks.monitoring.collective_timer import CollectiveTimer
from trainer_hooks.monitoring.loop_watch import LoopWatch
from trainer_hooks.monitoring.stall_sampler import StallSampler
from trainer_hooks.monitoring.stopwatch import EXCUSED, FORWARD, Stopwatch

LOOK_EVERY_S = 0.25  # for the end of the script's loop


class Beating:
    """Connects a script that saves by itself to its launcher and daemon, until the process ends.

    A listener thread takes the order to quit, and notices when the script has left its loop.
    """

    def __init__(self, contact: Contact, step: int, phases: Sequence[str]) -> None:
        """`phases` holds the names of the phases that are open, and is the caller's to change."""
        self._phases, self._pid = phases, os.getpid()
        self._step: int | None = None  # as last reported
        self._offset = 0  # from the script's numbers to those, which never go back
        self._told_at: int | None = None
        self._acknowledged = threading.Event()
        self._intervals: deque[tuple[float, int]] = deque(maxlen=9)  # seconds a step, and steps
        self._began = 0.0
        self._stage: Stage = "first"
        self._reported: tuple[Stage, str] | None = None
        self._staging = threading.RLock()
        self._loop = LoopWatch(contact.rank)
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._stopwatch = Stopwatch(contact.rank, self._device)
        self._timer: CollectiveTimer | None = None
        self._notices = NoticeSender()
        self._shield = SignalShield()

        self._channel = BlockingChannel.connect(f"\0{contact.launcher_socket}")
        self._shield.open(self._channel)
        self._channel.send(Attach(PROTOCOL, contact.generation, contact.local_rank, heartbeat=True))
        expect(self._channel, RestorePoint)
        self._stage_file = self._channel.descriptor()
        self._notices.connect(self._channel)
        progress = Progress(step, stage=self._stage, resumed_at=step)
        self._daemon = DaemonClient(contact, progress, StallSampler(contact.rank, self._device))
        self.report_stage()
        threading.Thread(target=self._listen, name="ftd-launcher", daemon=True).start()
        self._channel.send(Restored(can_rescue=False))
        atexit.register(self._report_last_step)
        self._daemon.await_orders()
        if self._daemon.is_daemon_too_old_for_heartbeats:
            self._notices(
                "inexact",
                "this host's daemon is too old for heartbeat(), so steps are miscounted and a "
                "change of hosts may stall the job for minutes; upgrade it",
            )

    def beat(self, number: int, caller: FrameType) -> bool:
        """Reports the step, waits at any barrier, and returns whether to save and exit."""
        step = self._count(number)
        if step == self._step:
            # Only a new number is a boundary: a repeated one may be in the middle of a step.
            return step == self._told_at
        before, self._step = self._step, step
        with self._staging:
            self._loop.note(caller)
            self._stage = "first" if before is None else "step"
            self.report_stage()
        if before is not None:
            self._end_step(step, step - before)
        if self._told_at is not None:
            self._go_on()
        elif self._daemon.beat(step) is BoundaryAction.FLUSH:
            self._tell(step)
            return True
        self._began = time.perf_counter()
        self._stopwatch.begin(EXCUSED if self._phases else FORWARD)
        return False

    def _count(self, number: int) -> int:
        if self._step is not None and number + self._offset < self._step:
            self._offset = self._step + 1 - number
            self._notices(
                "inexact",
                "the step given to heartbeat() has gone back, so ftd counts on from the last one "
                "and may misjudge the steps lost; pass the count of steps since the job's start",
            )
        return number + self._offset

    def _end_step(self, step: int, steps: int) -> None:
        self._intervals.append(((time.perf_counter() - self._began) / steps, steps))
        step_s, stride = map(median_low, zip(*self._intervals, strict=True))
        self._daemon.report(urgent=self._timer is None, step=step, step_s=step_s, stride=stride)
        if timing := self._stopwatch.end():
            self._daemon.report(timing=timing)
        if self._timer is None:  # only now, as the first step may wrap the model
            wrappers = self._stopwatch.breaker.guard(_ddp_wrappers, [])()
            self._timer = CollectiveTimer(self._stopwatch, wrappers, self._device is not None)

    def _tell(self, step: int) -> None:
        """Lets the launcher know, before the script can exit, that it will not have finished."""
        self._told_at, self._stage = step, "save"
        self.report_stage()
        self._daemon.send_now()
        if self._channel.try_send(ToldToSave(step)):
            self._acknowledged.wait(SEND_TIMEOUT_S)

    def _go_on(self) -> None:
        """Gives a script that has not exited its signal handlers back, as a signal will stop it."""
        if self._acknowledged.is_set():
            self._acknowledged.clear()
            if threading.current_thread() is threading.main_thread():
                self._shield.close()
            self._channel.try_send(WentOn())

    @contextmanager
    def untimed(self) -> Iterator[None]:
        self.report_stage()
        part = self._stopwatch.switch(EXCUSED)
        try:
            yield
        finally:
            self._stopwatch.resume(part)

    def report_stage(self) -> None:
        """Tells the daemon and the launcher what the script is doing, if that has changed."""
        with self._staging:
            phase = "".join(self._phases[-1:])
            stage = "phase" if self._phases and self._stage != "left" else self._stage
            if (stage, phase) != self._reported:
                self._reported = stage, phase
                self._daemon.report(stage=stage, phase=phase)
                # The side thread cannot tell of it if what follows keeps the GIL.
                os.pwrite(self._stage_file, bytes([STAGES.index(stage)]), 0)

    def _listen(self) -> None:
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        with suppress(Disconnected):
            while True:
                while (message := self._channel.take(ToldToSave | Quit)) is not None:
                    if isinstance(message, Quit):
                        self._quit(message.within_s)
                    self._acknowledged.set()
                if poller.poll(LOOK_EVERY_S * 1000):
                    self._channel.fill()
                else:
                    self._look_for_loops_end()
        self._acknowledged.set()

    def _look_for_loops_end(self) -> None:
        """Lifts the hang limit from what follows the loop, until any further heartbeat."""
        with self._staging:
            is_late = time.perf_counter() - self._began > LOOK_EVERY_S
            if is_late and self._stage in ("first", "step") and self._loop.has_ended():
                self._stage = "left"
                self.report_stage()

    def _quit(self, within_s: float) -> None:
        self._daemon.send_now()
        flush_outputs(within_s, closing=True, notify=partial(self._notices, "inexact"))
        self._channel.close()
        os._exit(0)

    def _report_last_step(self) -> None:
        if os.getpid() == self._pid:
            self._daemon.send_now()


def _ddp_wrappers() -> list[torch.nn.Module]:
    """Finds the script's DDP models, whose wait inside `backward` would pass for their own work."""
    classes = with_subclasses(DistributedDataParallel)
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]
