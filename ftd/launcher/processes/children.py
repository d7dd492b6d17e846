"""The launcher's helper processes, as trio sees them."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import trio

EXIT_TIMEOUT_S = 2

running: set[int] = set()


class HelperProcess:
    """In a session of its own, so that Ctrl-C reaches the launcher alone."""

    def __init__(self, what: str | list[str], arguments: Sequence[str], **options: Any) -> None:
        """`what` is a module to run, or the beginning of a command."""
        start = [sys.executable, "-u", "-P", "-m", what] if isinstance(what, str) else what
        command = [*start, *arguments]
        self.process = subprocess.Popen(command, start_new_session=True, **options)
        running.add(self.process.pid)

    async def wait(self) -> int:
        if self.process.poll() is None:
            descriptor = os.pidfd_open(self.process.pid)
            try:
                await trio.lowlevel.wait_readable(descriptor)
            finally:
                os.close(descriptor)
        running.discard(self.process.pid)
        return self.process.wait()

    async def end(self, patience: float = EXIT_TIMEOUT_S) -> None:
        """Gives it time to exit by itself, then kills it."""
        for timeout in (patience, EXIT_TIMEOUT_S):
            with trio.move_on_after(timeout, shield=True):
                await self.wait()
                return
            self.process.kill()
