"""Tells from outside when a script without hooks is in the middle of saving."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil
import trio

TRACK_EVERY_S = 5.0
POLL_S = 0.02
BETWEEN_FILES_S = 1.0  # a shorter pause may be the middle of a save of several files
LATE_SHARE = 0.75
# A file that stays open for longer is kept for the run, such as a database, unless it grows.
OPEN_S = 30.0
SLOWEST_SAVE = 1e6  # bytes a second
# For logs that are binary, or still empty as their lines are in a buffer.
_LOG_NAME = re.compile(
    r"\.(out|err|[ct]sv|jsonl|wandb|lock)$|(^|[._-])(logs?|metrics)(\.txt|\.json)?$|tfevents"
)
_HEAD_BYTES = 4096


class _Opened(NamedTuple):
    at: float
    size: int


class SaveWatcher:
    """Watches which files the trainers have open for writing."""

    def __init__(
        self, trainers: Callable[[], Iterable[psutil.Process]], say: Callable[[str], None]
    ) -> None:
        self._trainers, self._say = trainers, say
        self._open: dict[tuple[int, int, str], _Opened] = {}

    async def track_open_files(self, is_wanted: Callable[[], bool]) -> None:
        """Learns which files the trainers keep open, so that those are not taken for saves."""
        while is_wanted():
            await trio.sleep(TRACK_EVERY_S)
            await self._files_being_saved()

    async def wait_for_pause(
        self, patience: float, any_host_saving: Callable[[bool], bool] = bool
    ) -> None:
        """Returns between two saves, or after `patience` seconds.

        `any_host_saving` is told whether a save is under way here, and answers for the whole job.
        """
        began = quiet_since = trio.current_time()
        needed, longest_pause, awaited = min(BETWEEN_FILES_S, patience / 4), 0.0, ""
        with trio.move_on_after(patience) as waiting:
            while any(self._trainers()):
                unfinished, now = await self._files_being_saved(), trio.current_time()
                if unfinished:
                    if not awaited:
                        self._say(f"stopping the trainers once they have written {unfinished[0]}")
                    awaited = unfinished[0]
                    longest_pause, quiet_since = max(longest_pause, now - quiet_since), now
                # For a script that never pauses that long, its longest pauses are the best bet.
                if now - began > LATE_SHARE * patience:
                    needed = min(needed, longest_pause / 2)
                is_quiet = now - quiet_since > needed
                if not any_host_saving(bool(awaited) and not is_quiet) and is_quiet:
                    break
                await trio.sleep(POLL_S)
        any_host_saving(False)
        if waiting.cancelled_caught and awaited:
            self._say(f"gave up on {awaited}, which may be half-written; see --shutdown-timeout")

    async def _files_being_saved(self) -> list[str]:
        """Returns the paths of the files that are being saved."""
        # In a thread, as the files may be on a mount that does not answer.
        sizes = await trio.to_thread.run_sync(
            dict, _open_for_writing(list(self._trainers())), abandon_on_cancel=True
        )
        now = trio.current_time()
        self._open = {key: self._open.get(key, _Opened(now, size)) for key, size in sizes.items()}
        return [
            key[2]
            for key, opened in self._open.items()
            if now - opened.at < OPEN_S + abs(sizes[key] - opened.size) / SLOWEST_SAVE
        ]


def _open_for_writing(trainers: list[psutil.Process]) -> Iterator[tuple[tuple[int, int, str], int]]:
    """The sizes of the files that are open for writing and are no logs, by pid, fd and path."""
    for trainer in trainers:
        with suppress(psutil.Error, OSError):
            for process in (trainer, *trainer.children(recursive=True)):
                with suppress(psutil.Error, OSError):
                    for file in process.open_files():
                        with suppress(OSError):
                            if file.flags & os.O_ACCMODE and not _is_log(file.path, file.flags):
                                yield (process.pid, file.fd, file.path), os.path.getsize(file.path)


def _is_log(path: str, flags: int) -> bool:
    """Whether the file is a log, or anything else that a kill cannot leave half-written."""
    if flags & os.O_APPEND or _LOG_NAME.search(os.path.basename(path)):
        return True
    if path.startswith(("/dev/", "/proc/", "/sys/")) or _is_console(path):
        return True
    with open(path, "rb", buffering=0) as file:
        return _is_lines(file.read(_HEAD_BYTES))


def _is_console(path: str) -> bool:
    return any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2))


def _is_lines(head: bytes) -> bool:
    return b"\n" in head and b"\0" not in head and not head.startswith(b"\x80")  # as pickles do
