"""Runs an operator's check."""

from subprocess import DEVNULL, STDOUT
from typing import NamedTuple

from ftd.health.children import open_child
from ftd.health.settings import CheckCommand

KEPT_BYTES = 300


class Outcome(NamedTuple):
    failure: str  # empty if it passed
    output: str = ""  # the end of it, on one line


async def run_check(check: CheckCommand) -> Outcome:
    """Runs the command within its timeout. Whatever it leaves running is killed."""
    try:
        async with open_child(check.command, stdin=DEVNULL, stderr=STDOUT) as run:
            tail = await run.output_tail(check.timeout, KEPT_BYTES)
            code = run.process.poll()
            failure = (
                f"took over {check.timeout:g} s" if code is None else await run.describe_exit()
            )
    except OSError as error:
        return Outcome("cannot start", f"{check.command[0]}: {error.strerror}")
    return Outcome("" if code == 0 else failure, " ".join(tail.split()))
