"""Copies teed logs to the console. Trainers write to files, so a stuck console stalls none."""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

POLL_S = 0.05
CHUNK_BYTES = 1 << 16
MAX_LINE_BYTES = 1 << 20
MAX_STARTS_BEHIND = 64
STUCK_S = 10


class Tail:
    """Copies one growing log to the console, with a prefix on each line.

    Lines that contain one of `phrases` also go to the file `filtered`.
    """

    def __init__(
        self, path: str, prefix: str, console: int, filtered: str, phrases: Sequence[str]
    ) -> None:
        self._path, self._prefix, self._console = path, os.fsencode(prefix), console
        self._filtered, self._phrases = filtered, [*map(os.fsencode, phrases)]
        self._offset = 0
        self._unfinished = b""

    def relabel(self, prefix: str) -> None:
        self._prefix = os.fsencode(prefix)

    def copy(self, is_complete: bool) -> bool:
        """Copies some whole lines, or all that is left of a complete file. False at its end."""
        chunk = b""
        with suppress(OSError), open(self._path, "rb", buffering=0) as file:
            chunk = os.pread(file.fileno(), CHUNK_BYTES, self._offset)
        self._offset += len(chunk)
        lines = (self._unfinished + chunk).splitlines(keepends=True)
        self._unfinished = b""
        may_grow = chunk or not is_complete
        if lines and may_grow and not lines[-1].endswith(b"\n") and len(lines[-1]) < MAX_LINE_BYTES:
            self._unfinished = lines.pop()
        lines = [line.rstrip(b"\r\n") for line in lines]
        if matches := [line for line in lines if any(each in line for each in self._phrases)]:
            with suppress(OSError), open(self._filtered, "ab") as filtered:
                filtered.writelines(self._labelled(matches))
        with suppress(OSError):  # a closed terminal must not end the job
            for batch in self._labelled(lines):
                _write(self._console, batch)
        return bool(chunk)

    def _labelled(self, lines: list[bytes]) -> Iterator[bytes]:
        """Yields the prefixed lines in batches that a pipe keeps whole, as hosts may share it."""
        batch = b""
        for line in lines:
            if batch and len(batch) + len(self._prefix) + len(line) >= select.PIPE_BUF:
                yield batch
                batch = b""
            batch += self._prefix + line + b"\n"
        yield batch


def _write(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [], STUCK_S)


class Tailer:
    """A thread that copies the logs of each start to their end, one start after another."""

    def __init__(self) -> None:
        self._starts: deque[list[Tail]] = deque(maxlen=MAX_STARTS_BEHIND)
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tailer", daemon=True)
        self._copied_at = 0.0

    def follow(self, tails: list[Tail]) -> None:
        """Adds the logs of a new start, which means that all earlier ones are complete."""
        if tails:
            self._starts.append(tails)
            if self._thread.ident is None:
                self._thread.start()

    def finish(self) -> None:
        """Waits for the rest to be copied, for as long as the console takes any of it."""
        self._finishing.set()
        self._copied_at = time.monotonic()
        while self._thread.is_alive() and time.monotonic() - self._copied_at < STUCK_S:
            self._thread.join(POLL_S)

    def _run(self) -> None:
        while self._starts:
            tails = self._starts.popleft()
            while True:
                is_complete = self._finishing.is_set() or bool(self._starts)
                if sum(self._copy(tail, is_complete) for tail in tails):
                    continue
                if is_complete:
                    break
                self._finishing.wait(POLL_S)

    def _copy(self, tail: Tail, is_complete: bool) -> bool:
        copied = tail.copy(is_complete)
        self._copied_at = time.monotonic()
        return copied
