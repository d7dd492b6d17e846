"""What a trainer tells the fork server about its imports.

It is in shared memory, as the trainer must have no descriptor that a new interpreter would lack.
"""

import mmap
import os
import threading

import msgspec

from ftd.protocol.forkserver import Import, Setting

LOG_BYTES = 4 << 20  # of address space: only the pages that are written take memory
_RESERVE_BYTES = 1 << 20  # for a mismatch, which must not be dropped


class Mismatch(msgspec.Struct, frozen=True, tag=True):
    """The trainer would have imported a module differently."""

    root: str
    target: str
    reason: str
    variables: dict[str, str] = {}  # under which the import would have been right


Entry = Import | Setting | Mismatch


class TrainerLog:
    """Lines of JSON, which one trainer appends and the fork server reads."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, LOG_BYTES)
        self._end = 0  # of what this process has written or read
        self._writer, self._lock = 0, threading.RLock()

    def claim(self) -> None:
        """Makes this process the writer. What its own forks append is dropped."""
        self._writer = os.getpid()

    def append(self, entry: Entry) -> None:
        if os.getpid() != self._writer:
            return
        line = msgspec.json.encode(entry) + b"\n"
        room = LOG_BYTES - (1 if isinstance(entry, Mismatch) else _RESERVE_BYTES)
        with self._lock:
            start, end = self._end, self._end + len(line)
            if end <= room:
                self._end = end
                self._memory[start + 1 : end] = line[1:]
                self._memory[start] = line[0]  # last, as it says that the rest is there

    def take(self) -> list[Entry]:
        entries = []
        while self._memory[self._end] and (end := self._memory.find(b"\n", self._end)) > 0:
            entries.append(msgspec.json.decode(self._memory[self._end : end], type=Entry))
            self._end = end + 1
        return entries


def is_text(value: str) -> bool:
    """Whether a message can carry it. A path or a variable may hold any bytes."""
    return value == as_text(value)


def as_text(value: str) -> str:
    return value.encode(errors="backslashreplace").decode()
