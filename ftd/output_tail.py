"""Waits for an operator's command, such as a health check, and keeps the end of its output."""

import trio

AFTER_EXIT_S = 0.1


async def wait_for_output_tail(process: trio.Process, seconds: float, max_bytes: int) -> str:
    """Returns the last `max_bytes` of stdout once the process exits, or after `seconds`.

    It is up to the caller to kill a process that is still running.
    """
    assert process.stdout is not None
    tail = bytearray()

    async def read(stream: trio.abc.ReceiveStream) -> None:
        async for chunk in stream:
            tail.extend(chunk)
            del tail[:-max_bytes]

    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.relative_deadline = seconds
        nursery.start_soon(read, process.stdout)
        await process.wait()
        # What it left running in the background may hold the pipe open.
        nursery.cancel_scope.relative_deadline = AFTER_EXIT_S
    return tail.decode(errors="replace")
