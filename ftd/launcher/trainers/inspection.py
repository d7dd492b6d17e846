"""Watches trainers from outside, which works even while one holds the GIL or is stopped."""

import os
import re
import shutil
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import dropwhile

import msgspec
import psutil
import trio

from ftd.core.detection.hang_blame import merge_stacks
from ftd.launcher.context import LauncherContext
from ftd.launcher.processes.internals import OUTERMOST_FUNCTIONS
from ftd.protocol.job.facts import StackDump
from ftd.protocol.job.progress import Stage
from ftd.protocol.records import StackGroup
from ftd.protocol.stacks import MAX_FRAMES, frame_text
from ftd.tasks import for_each

LOOK_EVERY_S = 1.0
# Less than this in a look is a logger or a heartbeat, and no work.
WORK_BYTES = 64 << 10
WORK_CPU_S = 0.1
DUMP_TIMEOUT_S = 3.0
DUMP_TRIES = 5  # a running process is read without being paused, which can fail
_Usage = dict[int, tuple[int, float]]  # bytes moved and CPU seconds, by pid
_OURS = re.compile(r"^<(frozen runpy|string)>|/ftd/launcher/")


class _SpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _SpyThread(msgspec.Struct):
    frames: list[_SpyFrame]
    thread_name: str | None = None
    owns_gil: bool = False


async def watch_for_work(context: LauncherContext, stage: Callable[[], Stage | None]) -> None:
    """While the job is stalled, reports the trainers' stage and any sign that they are working."""
    trainers = context.fork_server.trainers
    while True:
        await context.orders.until(lambda orders: orders.watch)
        before = None
        while context.orders.value.watch:
            context.update_facts(stage=stage())
            measure = partial(_usage, [*trainers.values()], context.facts.value.attached)
            usage = await trio.to_thread.run_sync(measure, abandon_on_cancel=True)
            if before is not None and _shows_work(before, usage):
                context.update_facts(work=context.facts.value.work + 1)
            before = usage
            with trio.move_on_after(LOOK_EVERY_S):
                await context.orders.until(lambda orders: not orders.watch)
        context.update_facts(stage=None)


def _usage(trainers: list[psutil.Process], attached: bool) -> _Usage:
    """Measures the trainers and their descendants.

    In the `supervise` block a trainer's own CPU time does not count, as it may be spinning.
    """
    usage = {}
    for trainer in trainers:
        with suppress(psutil.Error):
            for process in (trainer, *trainer.children(recursive=True)):
                with suppress(psutil.Error):
                    moved, times = process.io_counters(), process.cpu_times()
                    own_s = 0 if attached and process is trainer else times.user + times.system
                    usage[process.pid] = (
                        moved.read_chars + moved.write_chars + moved.read_bytes,
                        own_s + times.children_user + times.children_system,
                    )
    return usage


def _shows_work(before: _Usage, after: _Usage) -> bool:
    for pid, (moved, cpu_s) in after.items():
        moved_before, cpu_s_before = before.get(pid, (0, 0))
        if moved - moved_before > WORK_BYTES or cpu_s - cpu_s_before > WORK_CPU_S:
            return True
    return False


async def answer_inspections(context: LauncherContext) -> None:
    """Answers each new `Orders.inspect` with the trainers' stacks."""
    last = ""
    while True:
        last = (await context.orders.until(lambda new: new.inspect != last)).inspect  # noqa: B023
        context.update_facts(stacks=StackDump(last, await _stacks(context)) if last else None)


async def _stacks(context: LauncherContext) -> tuple[StackGroup, ...]:
    generation = context.view.value.generation
    ranks = generation.ranks().get(context.me.nonce, ()) if generation else ()

    async def read(local_rank: int) -> StackGroup:
        trainer = context.fork_server.trainers.get(local_rank)
        frames, note = await _stack(trainer) if trainer else ((), "has exited")
        return StackGroup((ranks[local_rank],), frames, note)

    return tuple(merge_stacks(await for_each(range(len(ranks)), read, at_once=len(ranks))))


async def _stack(trainer: psutil.Process) -> tuple[tuple[str, ...], str]:
    """Reads the main thread's stack with py-spy. Returns its frames, and a note on its state."""
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    spy, problem = shutil.which("py-spy", path=search), "no answer in time"
    if spy is None:
        return (), "no stack: py-spy is not installed"
    command, stack = [spy, "dump", "--json", "--nonblocking", "--pid", str(trainer.pid)], None
    with trio.move_on_after(DUMP_TIMEOUT_S):
        for _ in range(DUMP_TRIES):
            done = await trio.run_process(
                command, capture_stdout=True, capture_stderr=True, check=False
            )
            try:
                threads = msgspec.json.decode(done.stdout, type=list[_SpyThread])
            except msgspec.DecodeError:
                problem = done.stderr.decode(errors="replace").strip().partition("\n")[0][:200]
                continue
            if threads:
                main = next((t for t in threads if t.thread_name == "MainThread"), threads[-1])
                frames = [frame_text(f.filename, f.line, f.name) for f in main.frames[:MAX_FRAMES]]
                stack = tuple(dropwhile(_OURS.search, frames[::-1])), _state(trainer, main)
                # A frame that returns while it is being read takes its callers with it.
                if main.frames and main.frames[-1].name in OUTERMOST_FUNCTIONS:
                    break
    return stack or ((), f"no stack: {problem}")


def _state(trainer: psutil.Process, main: _SpyThread) -> str:
    with suppress(psutil.Error):
        if (status := trainer.status()) == psutil.STATUS_STOPPED:
            return "stopped by a signal"
        if status == psutil.STATUS_DISK_SLEEP:
            return "blocked in the kernel"
    return "holds the GIL" if main.owns_gil else ""
