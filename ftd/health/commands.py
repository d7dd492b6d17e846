"""Runs an operator's check."""

import subprocess
from typing import NamedTuple

import trio

from ftd.health.children import child
from ftd.health.settings import CheckCommand

KEPT_BYTES = 300
LAST_WORDS_S = 0.1


class Outcome(NamedTuple):
    failure: str  # empty if it passed
    output: str = ""  # the end of it, on one line


async def run_check(check: CheckCommand) -> Outcome:
    tail = bytearray()

    async def read(output: trio.abc.ReceiveStream) -> None:
        async for data in output:
            tail[:] = (tail + data)[-KEPT_BYTES:]

    try:
        async with child(check.command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT) as run:
            with trio.move_on_after(check.timeout):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(read, run.output)
                    await run.process.wait()
                    # What it left in the background may hold the pipe open.
                    nursery.cancel_scope.deadline = trio.current_time() + LAST_WORDS_S
            code = run.process.poll()
            failure = f"took over {check.timeout:g} s" if code is None else await run.ending()
    except OSError as error:
        return Outcome("cannot start", f"{check.command[0]}: {error.strerror}")
    return Outcome("" if code == 0 else failure, " ".join(tail.decode(errors="replace").split()))
