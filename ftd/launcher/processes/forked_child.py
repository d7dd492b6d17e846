"""Turns a fork of the warm parent into a trainer that looks freshly started, or really is."""

import atexit
import gc
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ftd.launcher.processes.bootstrap import cold_command, first_path, run_script
from ftd.launcher.processes.preload import PreloadedModules
from ftd.protocol.forkserver import ScriptKind, TrainerSpec
from ftd.protocol.open_files import flush_files

CANNOT_RUN = 127  # as in a shell


class ForkedChild:
    def __init__(self, kind: ScriptKind, trainer: TrainerSpec) -> None:
        os.environ.update(trainer.environment)
        if trainer.cpus:
            os.sched_setaffinity(0, trainer.cpus)
        for descriptor, path in ((1, trainer.stdout), (2, trainer.stderr)):
            if path:
                log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                os.dup2(log, descriptor)
                os.close(log)
        self._kind, self._command = kind, [*map(os.fsdecode, trainer.command)]
        self._logs_errors = trainer.stderr not in ("", os.devnull)
        self._environment = dict(os.environ)

    def cold(self) -> NoReturn:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            with suppress(ValueError):  # in another thread, and so on the way to Python again
                signal.signal(number, signal.SIG_DFL)
        command = cold_command(self._kind, self._command, self._logs_errors)
        try:
            os.execvpe(command[0], command, self._environment)
        except OSError as error:
            os.write(2, os.fsencode(f"ftd: cannot run {command[0]}: {error.strerror}\n"))
        os._exit(CANNOT_RUN)

    def warm(self, preloaded: PreloadedModules, tell_cold: Callable[[str], None]) -> None:
        path = first_path(self._kind, self._command[0]) + sys.path
        if difference := preloaded.difference("numpy", path) or preloaded.difference("torch", ()):
            tell_cold(difference)
            self.cold()
        self._start_again_on_difference(preloaded, tell_cold)
        _forget_parent(preloaded)
        # The parent froze `__main__`, and what is frozen is never finalized.
        atexit.register(gc.unfreeze)
        atexit.register(flush_files)  # the collector may close a file before its buffer
        run_script(self._kind, self._command, self._logs_errors)

    def _start_again_on_difference(
        self, preloaded: PreloadedModules, tell_cold: Callable[[str], None]
    ) -> None:
        """For what the source did not show, such as a variable that comes from a file."""
        pid, folder, cpus = os.getpid(), os.getcwd(), os.sched_getaffinity(0)
        streams = {}
        for descriptor in (1, 2):
            with suppress(OSError):
                streams[descriptor] = os.dup(descriptor)

        def start_again(difference: str) -> None:
            if os.getpid() == pid:
                tell_cold(f"{difference}; this once, what the script does before that runs twice")
                with suppress(OSError):
                    for descriptor, original in streams.items():
                        os.dup2(original, descriptor)
                    os.sched_setaffinity(0, cpus)
                    os.chdir(folder)
                self.cold()

        def settle() -> None:
            preloaded.on_difference = None
            while streams:
                with suppress(OSError):
                    os.close(streams.popitem()[1])

        preloaded.on_difference, preloaded.on_revealed = start_again, settle
        atexit.register(settle)  # torch's own exit handlers import it


def _forget_parent(preloaded: PreloadedModules) -> None:
    # Before 3.12 a fork leaves the parent's id on the main thread.
    threading.main_thread()._native_id = threading.get_native_id()  # type: ignore[attr-defined]
    # Python reseeds `random` after a fork; torch and NumPy would repeat the parent's streams.
    preloaded.module("torch").default_generator.seed()
    if numpy_random := preloaded.module("numpy.random"):
        numpy_random.seed()
    multiprocessing.current_process().authkey = os.urandom(32)
    tempfile.tempdir = None
    now = time.time_ns() if sys.version_info >= (3, 13) else time.time()
    logging._startTime = now  # type: ignore[attr-defined]
