"""Runs an operator's check."""

import subprocess
from typing import NamedTuple

from ftd.health.children import child
from ftd.health.settings import CheckCommand
from ftd.output_tail import wait_for_output_tail

KEPT_BYTES = 300


class Outcome(NamedTuple):
    failure: str  # empty if it passed
    output: str = ""  # the end of it, on one line


async def run_check(check: CheckCommand) -> Outcome:
    """Runs the command within its timeout. Whatever it leaves running is killed."""
    try:
        async with child(check.command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT) as run:
            tail = await wait_for_output_tail(run.process, check.timeout, KEPT_BYTES)
            code = run.process.poll()
            failure = f"took over {check.timeout:g} s" if code is None else await run.ending()
    except OSError as error:
        return Outcome("cannot start", f"{check.command[0]}: {error.strerror}")
    return Outcome("" if code == 0 else failure, " ".join(tail.split()))
