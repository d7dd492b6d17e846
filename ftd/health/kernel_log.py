"""Follows /dev/kmsg, or a file that syslog writes, from its present end."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

import trio

from ftd.core.health.readings import Xid
from ftd.core.health.xids import LogParser

FILE_POLL_S = 0.25
READ_BYTES = 1 << 16
MAX_LINE_BYTES = 8192


class KernelLog:
    """Reports the Xids in new lines. Old lines are skipped: a lasting fault shows in NVML too."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = self._open()
        with suppress(OSError):  # a pipe has no past
            os.lseek(self._descriptor, 0, os.SEEK_END)

    def close(self) -> None:
        os.close(self._descriptor)

    async def follow(self, tell: Callable[[Xid], None]) -> None:
        parser, unread = LogParser(), b""
        while True:
            *lines, unread = (unread + await self._read()).split(b"\n")
            unread = unread[:MAX_LINE_BYTES]
            for line in lines:
                if b"NVRM" in line or b"SXid" in line:
                    xid = parser.parse(line[:MAX_LINE_BYTES].decode(errors="replace"))
                    if xid is not None:
                        tell(xid)

    def _open(self) -> int:
        return os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)

    async def _read(self) -> bytes:
        while True:
            await trio.lowlevel.checkpoint()
            try:
                if data := os.read(self._descriptor, READ_BYTES):
                    return data
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self._descriptor)
            except BrokenPipeError:
                pass  # the kernel's ring overran, and the next read has its oldest record
            else:
                await trio.sleep(FILE_POLL_S)
                self._follow_rotation()

    def _follow_rotation(self) -> None:
        held = os.fstat(self._descriptor)
        if not stat.S_ISREG(held.st_mode):
            return
        position = os.lseek(self._descriptor, 0, os.SEEK_CUR)
        if held.st_size < position:
            os.lseek(self._descriptor, 0, os.SEEK_SET)
        elif held.st_size == position:
            with suppress(OSError):  # its successor is not there yet
                if not os.path.samestat(held, os.stat(self._path)):
                    old, self._descriptor = self._descriptor, self._open()
                    os.close(old)
