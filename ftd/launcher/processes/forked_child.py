"""Turns a fork of the fork server into a trainer that looks freshly started, or really is."""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from ftd.launcher.processes import internals
from ftd.launcher.processes.bootstrap import cold_command, first_path, run_script
from ftd.launcher.processes.extras.handover import Handover
from ftd.launcher.processes.preload import PreloadedModules
from ftd.protocol.console import say
from ftd.protocol.forkserver import ScriptKind, TrainerSpec
from ftd.protocol.open_files import flush_files

CANNOT_RUN = 127  # as in a shell


class ForkedChild:
    """In the new process: applies a trainer's environment, CPUs and logs, and runs its script."""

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

    def run_cold(self) -> NoReturn:
        """Replaces this process with a new interpreter, or with the user's program."""
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
            with suppress(ValueError):  # in another thread, and so on the way to Python again
                signal.signal(number, signal.SIG_DFL)
        command = cold_command(self._kind, self._command, self._logs_errors)
        try:
            os.execvpe(command[0], command, self._environment)
        except OSError as error:
            os.write(2, os.fsencode(f"ftd: cannot run {command[0]}: {error.strerror}\n"))
        os._exit(CANNOT_RUN)

    def run_warm(
        self, preloaded: PreloadedModules, extras: Handover, report_cold: Callable[[str], None]
    ) -> None:
        """Runs the script on the preloaded modules, unless a fresh import would differ."""
        path = first_path(self._kind, self._command[0]) + sys.path
        if difference := preloaded.difference("numpy", path) or preloaded.difference("torch", ()):
            report_cold(difference)
            self.run_cold()
        self._start_again_on_difference(preloaded, extras, report_cold)
        _reset_inherited_state(preloaded)
        _prepare_hooks_with_torch(preloaded)
        # The parent froze `__main__`, and what is frozen is never finalized.
        atexit.register(gc.unfreeze)
        # These run first, in place of a collection by Python that would walk all of torch too.
        atexit.register(gc.disable)
        atexit.register(gc.collect)
        atexit.register(flush_files)  # the collector may close a file before its buffer
        run_script(self._kind, self._command, self._logs_errors)

    def _start_again_on_difference(
        self, preloaded: PreloadedModules, extras: Handover, report_cold: Callable[[str], None]
    ) -> None:
        """Arranges to start over cold if things have changed when the script imports a module.

        This catches what the scan of the source cannot, such as a variable that comes from a file.
        """
        pid, folder, cpus = os.getpid(), os.getcwd(), os.sched_getaffinity(0)
        streams, is_exiting = {}, False
        for descriptor in (1, 2):
            with suppress(OSError):
                streams[descriptor] = os.dup(descriptor)

        def start_again(report: Callable[[str], None], difference: str) -> None:
            if os.getpid() != pid or is_exiting:
                return
            if preloaded.module("torch.distributed").is_initialized():
                # The other ranks would not meet this one a second time.
                say(f"{difference}, which was preloaded; this trainer ends, to start without it")
                flush_files()
                os._exit(1)
            report(f"{difference}; the script starts over now, so its first lines run twice")
            with suppress(OSError):
                for descriptor, original in streams.items():
                    os.dup2(original, descriptor)
                os.sched_setaffinity(0, cpus)
                os.chdir(folder)
            self.run_cold()

        def close_streams() -> None:
            while streams and extras.is_done and not preloaded.hidden_libraries():
                with suppress(OSError):
                    os.close(streams.popitem()[1])

        def stop_watching() -> None:
            nonlocal is_exiting
            is_exiting = True

        preloaded.on_difference = partial(start_again, report_cold)
        preloaded.on_revealed = extras.on_revealed = close_streams
        extras.start(partial(start_again, lambda _: None))  # the fork server reports these
        atexit.register(stop_watching)  # torch's own exit handlers import it


def _prepare_hooks_with_torch(preloaded: PreloadedModules) -> None:
    """Lets the hooks act before any process group is made, as their import no longer runs them."""
    earlier = preloaded.on_revealed

    def on_revealed() -> None:
        earlier()
        if hooks := preloaded.module("trainer_hooks.run"):
            hooks.prepare_process()

    preloaded.on_revealed = on_revealed


def _reset_inherited_state(preloaded: PreloadedModules) -> None:
    """Renews what a new interpreter would not share with the fork server or with other ranks."""
    internals.refresh_native_thread_id()
    # Python reseeds `random` after a fork; torch and NumPy would repeat the parent's streams.
    preloaded.module("torch").default_generator.seed()
    if numpy_random := preloaded.module("numpy.random"):
        numpy_random.seed()
    multiprocessing.current_process().authkey = os.urandom(32)
    tempfile.tempdir = None
    internals.restart_logging_clock()
