"""Flushes a trainer's loggers and open files before it is killed, so that it loses no metrics.

The objects are found by their class, among those that the collector tracks. No library is imported
for that, and nothing is called on an unknown class: `flush` commits a database session, and empties
some caches. The fork server's heap is frozen, so the search skips all that it has preloaded.
"""

import gc
import io
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import compress
from operator import methodcaller
from typing import Any, NamedTuple

from ftd.protocol.console import say

PLANNED_FLUSH_S = 5.0  # for a trainer to flush and end, when no fault hurries it
FLUSH_SIGNAL = signal.SIGRTMAX - 2  # asks a script without hooks to flush, and then to stop
OWN_SHARE = 0.8  # of the launcher's wait; the rest is for saying what is late, and for the exit
STAGE_SHARE = 0.5  # of the time left, so that one blocked stage leaves some for the next
BLOCKED_S = 0.02  # after this long on one object, another thread takes the rest


def _drain(listener: Any) -> None:
    listener.stop()  # which handles all that is queued
    listener.start()


def _close_file(file: Any) -> None:
    if file.writable():
        file.close()


class _Kind(NamedTuple):
    """A class whose instances hold output back, and how to make them write it."""

    stage: int
    module: str
    name: str
    flush: Callable[[Any], object] = methodcaller("flush")
    closes: bool = False


# Each stage writes into objects of the later ones.
_LOGGERS, _WRITERS, _TEXT, _WRAPPERS, _BYTES = range(5)
# Of two kinds that match a class, the later one counts.
_KINDS = (
    _Kind(_LOGGERS, "logging.handlers", "QueueListener", _drain),
    _Kind(_LOGGERS, "lightning.fabric.loggers.logger", "Logger", methodcaller("save")),
    _Kind(_LOGGERS, "lightning_fabric.loggers.logger", "Logger", methodcaller("save")),
    _Kind(_WRITERS, "logging", "Handler"),
    _Kind(_WRITERS, "tensorboard.summary.writer.event_file_writer", "EventFileWriter"),
    # Its flush() leaves the queue out. A closed one opens a new file when it is next used.
    _Kind(_WRITERS, "tensorboardX.writer", "SummaryWriter", methodcaller("close")),
    _Kind(_WRAPPERS, "io", "IOBase"),
    _Kind(_TEXT, "io", "TextIOBase"),
    _Kind(_TEXT, "io", "TextIOWrapper"),
    # These cannot be read to the end, or appended to, without what close() writes.
    _Kind(_WRAPPERS, "gzip", "GzipFile", _close_file, closes=True),
    _Kind(_WRAPPERS, "bz2", "BZ2File", _close_file, closes=True),
    _Kind(_WRAPPERS, "lzma", "LZMAFile", _close_file, closes=True),
    _Kind(_BYTES, "io", "BufferedWriter"),
    _Kind(_BYTES, "io", "BufferedRandom"),
)
_Task = tuple[Callable[[Any], object], Any]


def flush_files() -> None:
    """Flushes plain files, on this thread. At a normal exit, loggers look after themselves."""
    writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in (sys.stdout, sys.stderr, *(o for o in gc.get_objects() if type(o) in writers)):
        with suppress(Exception):
            file.flush()


def flush_outputs(within_s: float, closing: bool, notify: Callable[[str], None] = say) -> None:
    """Flushes loggers and files, and tells `notify` of those that fail or take too long.

    With `closing`, which is for a process about to end, compressed files are closed too.
    """
    deadline = time.monotonic() + OWN_SHARE * within_s
    problems: dict[int, str] = {}  # by the id of the object
    stages = [tasks for tasks in _find_tasks(closing) if tasks]
    for tasks in stages:
        share = 1 if tasks is stages[-1] else STAGE_SHARE
        _run(tasks, share * (deadline - time.monotonic()), problems)
    if left := sorted(set(problems.copy().values())):
        more = f", and {len(left) - 4} more" * (len(left) > 4)
        notify(f"the last output may be lost; not flushed: {', '.join(left[:4])}{more}")


def flush_on_request() -> None:
    """From now on, `FLUSH_SIGNAL` makes this process flush and then stop, ready to be killed."""

    def flush_and_stop() -> None:
        flush_outputs(PLANNED_FLUSH_S, closing=True)
        os.kill(os.getpid(), signal.SIGSTOP)

    # On another thread, as the signal may have found this one holding a logger's lock.
    signal.signal(FLUSH_SIGNAL, lambda *_: threading.Thread(target=flush_and_stop).start())


def with_subclasses(base: type) -> set[type]:
    return {base}.union(*map(with_subclasses, type.__subclasses__(base)))


def _find_tasks(closing: bool) -> list[list[_Task]]:
    """Returns what to call on which object, stage by stage."""
    known: dict[int, tuple[int, Callable[[Any], object]]] = {}  # by the id of the class
    for kind in _KINDS:
        base = getattr(sys.modules.get(kind.module), kind.name, None)
        if isinstance(base, type) and (closing or not kind.closes):
            known.update((id(each), (kind.stage, kind.flush)) for each in with_subclasses(base))
    objects = gc.get_objects()
    objects += (sys.stdout, sys.stderr, *_attached_handlers())
    # Iterators in C, as there may be millions.
    wanted = compress(objects, map(known.__contains__, map(id, map(type, objects))))
    stages: list[list[_Task]] = [[] for _ in range(_BYTES + 1)]
    for found in {id(each): each for each in wanted}.values():
        stage, flush = known[id(type(found))]
        stages[stage].append((flush, found))
    return stages


def _attached_handlers() -> Iterable[object]:
    """Returns the handlers of all loggers, since those of a preloaded module are frozen."""
    if (logging := sys.modules.get("logging")) is None or not hasattr(logging, "root"):
        return ()
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return [handler for logger in loggers for handler in getattr(logger, "handlers", ())]


def _run(tasks: list[_Task], seconds: float, problems: dict[int, str]) -> None:
    """Carries out the tasks on other threads, so that one that blocks holds up no other.

    An object is in `problems` until it has been flushed.
    """
    deadline, waiting = time.monotonic() + seconds, deque(tasks)
    problems.update((id(found), f"{_name(found)} (too slow)") for _, found in tasks)

    def work() -> None:
        with suppress(IndexError):
            while True:
                flush, found = waiting.popleft()
                if error := _error_of(flush, found):
                    problems[id(found)] = f"{_name(found)} ({error})"
                else:
                    del problems[id(found)]

    workers: list[threading.Thread] = []
    while waiting and (not workers or time.monotonic() < deadline):
        workers.append(threading.Thread(target=work, name="ftd-flush", daemon=True))
        try:
            workers[-1].start()
        except RuntimeError:  # the interpreter is exiting, or has no room for a thread
            return work()
        workers[-1].join(BLOCKED_S)
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))


def _error_of(flush: Callable[[Any], object], found: object) -> str:
    """Flushes an object. Returns why that failed, unless it is closed or was never started."""
    try:
        flush(found)
    except (ValueError, AttributeError):
        return ""
    except OSError as error:  # a closed TensorBoard writer raises one without a code
        return error.strerror or ""
    except Exception as error:
        return type(error).__name__
    return ""


def _name(found: object) -> str:
    """Names an object by its class, and a plain file by its path."""
    if type(found) in (io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper):
        with suppress(Exception):
            if isinstance(path := getattr(found, "name", None), str):
                return path
    return f"a {type(found).__name__}"
