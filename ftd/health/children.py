"""Child processes that have a deadline. One that is blocked in the driver survives SIGKILL."""

import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio

REAP_TIMEOUT_S = 1
MAX_LINE_BYTES = 1 << 20
AFTER_EXIT_S = 0.1
_SLICE_S = 1


def python_module(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, *arguments]


class PipedChild:
    """A child whose output is read, line by line or only for its end."""

    def __init__(self, process: trio.Process) -> None:
        assert process.stdout is not None
        self.process, self._output = process, process.stdout
        self._unread = b""

    async def read_line(self, patience: float) -> bytes | None:
        """Returns a line, or None once the child has ended. Raises `TimeoutError` on silence."""
        while b"\n" not in self._unread:
            if patience <= 0:
                raise TimeoutError
            # In slices, so that a pause of the whole host does not count against the child.
            with trio.move_on_after(min(patience, _SLICE_S)) as waiting:
                data = await self._output.receive_some()
                if not data or len(self._unread) > MAX_LINE_BYTES:
                    return None
                self._unread += data
            patience -= _SLICE_S * waiting.cancelled_caught
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    async def output_tail(self, seconds: float, max_bytes: int) -> str:
        """Returns the last `max_bytes` of output once the child exits, or after `seconds`."""
        tail = bytearray()

        async def read() -> None:
            async for chunk in self._output:
                tail.extend(chunk)
                del tail[:-max_bytes]

        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = seconds
            nursery.start_soon(read)
            await self.process.wait()
            # What it left running in the background may hold the pipe open.
            nursery.cancel_scope.relative_deadline = AFTER_EXIT_S
        return tail.decode(errors="replace")

    async def describe_exit(self) -> str:
        """Waits briefly for the child to end, and returns a phrase that says how it did."""
        with trio.move_on_after(REAP_TIMEOUT_S):
            await self.process.wait()
        code = self.process.returncode
        if code is None:
            return "closed its output"
        return f"exited with {code}" if code >= 0 else f"was killed by signal {-code}"


@asynccontextmanager
async def open_child(
    command: Sequence[str], spare_leftovers: bool = False, **options: Any
) -> AsyncIterator[PipedChild]:
    """Starts a child, or raises `OSError`. Its whole process group ends with the block.

    With `spare_leftovers`, a child that has exited by then may leave processes running.
    """
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, **options}
    process = await trio.lowlevel.open_process(command, start_new_session=True, **options)
    try:
        yield PipedChild(process)
    finally:
        if not spare_leftovers or process.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        # Only now: a child that died of the broken pipe would look failed, and keep its children.
        with trio.move_on_after(REAP_TIMEOUT_S, shield=True):
            for pipe in filter(None, (process.stdin, process.stdout)):
                await pipe.aclose()
            await process.wait()
