"""Watching trainers from outside, which works even while one holds the GIL or is stopped."""

import os
import re
import shutil
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from itertools import dropwhile

import msgspec
import psutil
import trio

from ftd.core.detection.hang_blame import merge_stacks
from ftd.launcher.context import LauncherContext
from ftd.protocol.job.facts import StackDump
from ftd.protocol.job.progress import Stage
from ftd.protocol.records import StackGroup
from ftd.protocol.stacks import MAX_FRAMES, frame_text

LOOK_EVERY_S = 1.0
# Less than this in a look is a logger or a heartbeat, and no work.
WORK_BYTES = 64 << 10
WORK_CPU_S = 0.1
DUMP_TIMEOUT_S = 3.0
DUMP_TRIES = 5  # a running process is read without being paused, which can fail
_OUTERMOST = ("<module>", "_run_module_as_main")
_OURS = re.compile(r"^<(frozen runpy|string)>|/ftd/launcher/")


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Thread(msgspec.Struct):
    frames: list[_Frame]
    thread_name: str | None = None
    owns_gil: bool = False


async def watch_for_work(host: LauncherContext, stage: Callable[[], Stage | None]) -> None:
    while True:
        await host.orders.until(lambda orders: orders.watch)
        before = None
        while host.orders.value.watch:
            host.update_facts(stage=stage())
            trainers, attached = list(host.processes.trainers.values()), host.facts.value.attached
            usage = await trio.to_thread.run_sync(
                _usage, trainers, attached, abandon_on_cancel=True
            )
            if before is not None and _shows_work(before, usage):
                host.update_facts(work=host.facts.value.work + 1)
            before = usage
            with trio.move_on_after(LOOK_EVERY_S):
                await host.orders.until(lambda orders: not orders.watch)
        host.update_facts(stage=None)


def _usage(trainers: list[psutil.Process], attached: bool) -> dict[int, tuple[int, float]]:
    """Bytes moved and CPU time, by process. In the block, a trainer's own CPU may be a spin."""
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


def _shows_work(before: dict[int, tuple[int, float]], after: dict[int, tuple[int, float]]) -> bool:
    changes = [
        (a - before.get(p, (0, 0))[0], b - before.get(p, (0, 0))[1]) for p, (a, b) in after.items()
    ]
    return any(moved > WORK_BYTES or cpu_s > WORK_CPU_S for moved, cpu_s in changes)


async def answer_inspections(host: LauncherContext) -> None:
    answered = ""
    while True:
        answered = (await host.orders.until(lambda o: o.inspect != answered)).inspect  # noqa: B023
        host.update_facts(stacks=StackDump(answered, await _stacks(host)) if answered else None)


async def _stacks(host: LauncherContext) -> tuple[StackGroup, ...]:
    generation, groups = host.view.value.generation, []
    ranks = generation.ranks().get(host.me.nonce, ()) if generation else ()

    async def read(rank: int, trainer: psutil.Process | None) -> None:
        frames, note = await _stack(trainer) if trainer else ((), "has exited")
        groups.append(StackGroup((rank,), frames, note))

    async with trio.open_nursery() as nursery:
        for local_rank, rank in enumerate(ranks):
            nursery.start_soon(read, rank, host.processes.trainers.get(local_rank))
    return tuple(merge_stacks(groups))


async def _stack(trainer: psutil.Process) -> tuple[tuple[str, ...], str]:
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    spy, problem = shutil.which("py-spy", path=search), "no answer in time"
    if spy is None:
        return (), "no stack: py-spy is not installed"
    stack = None
    with trio.move_on_after(DUMP_TIMEOUT_S):
        for _ in range(DUMP_TRIES):
            done = await trio.run_process(
                [spy, "dump", "--json", "--nonblocking", "--pid", str(trainer.pid)],
                capture_stdout=True,
                capture_stderr=True,
                check=False,
            )
            try:
                threads = msgspec.json.decode(done.stdout, type=list[_Thread])
            except msgspec.DecodeError:
                problem = done.stderr.decode(errors="replace").strip().partition("\n")[0][:200]
                continue
            if threads:
                main = next((t for t in threads if t.thread_name == "MainThread"), threads[-1])
                frames = [frame_text(f.filename, f.line, f.name) for f in main.frames[:MAX_FRAMES]]
                stack = tuple(dropwhile(_OURS.search, frames[::-1])), _state(trainer, main)
                # A frame that returns while it is being read takes its callers with it.
                if main.frames and main.frames[-1].name in _OUTERMOST:
                    break
    return stack or ((), f"no stack: {problem}")


def _state(trainer: psutil.Process, main: _Thread) -> str:
    with suppress(psutil.Error):
        if (status := trainer.status()) == psutil.STATUS_STOPPED:
            return "stopped by a signal"
        if status == psutil.STATUS_DISK_SLEEP:
            return "blocked in the kernel"
    return "holds the GIL" if main.owns_gil else ""
