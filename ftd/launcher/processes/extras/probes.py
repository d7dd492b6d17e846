"""The state of the process that an import must leave alone, if forks are to share its modules."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftd.launcher.processes.preload import has_started_cuda

# jemalloc, which pyarrow brings, does without its thread in a fork.
_SPARE_THREAD = "jemalloc_bg_thd"
_NAMING_S = 2.0  # for a new thread to give itself its name
# These have no position to share. NVML keeps the driver's files open, and works in a fork.
_STATELESS_FILES = ("/dev/null", "/dev/urandom", "/dev/random", "/dev/nvidia")


class ProcessState:
    """A record of the state, with which it can be compared later."""

    def __init__(self, torch: Any, numpy_random: Any) -> None:
        self._torch, self._numpy_random = torch, numpy_random
        self._threads, self._children = _threads(), _children()
        self._settings = self._read_settings()
        self.descriptors = open_descriptors()

    def damage(self) -> str:
        """Says what has been done since that a fork would get wrong, or ""."""
        if has_started_cuda() or self._torch.cuda.is_initialized():
            return "starts CUDA"
        if self._torch.distributed.is_initialized():
            return "initialises a process group"
        if self._has_new_threads():
            return "starts threads (as a large torch op does)"
        if _children() - self._children:
            return "leaves a process running"
        for descriptor in sorted(open_descriptors() - self.descriptors):
            with suppress(OSError):
                file = os.readlink(f"/proc/self/fd/{descriptor}")
                if not file.startswith(_STATELESS_FILES):
                    return f"keeps {file} open"
        now = self._read_settings()
        return next((what for what, old in self._settings.items() if now[what] != old), "")

    def _read_settings(self) -> dict[str, object]:
        torch, numpy_state = self._torch, self._numpy_random and self._numpy_random.get_state()
        precision = None
        with suppress(RuntimeError):  # both of torch's two ways to set it have been used
            precision = torch.get_float32_matmul_precision()
        return {
            "sets a signal handler": [*map(signal.getsignal, signal.valid_signals())],
            "seeds or draws from torch's random stream": torch.get_rng_state().tolist(),
            "seeds or draws from NumPy's random stream": numpy_state
            and (numpy_state[1].tobytes(), numpy_state[2:]),
            "replaces sys.stdout or sys.stderr": (sys.stdout, sys.stderr),
            "sets sys.excepthook": sys.excepthook,
            "sets up the root logger": (logging.root.level, [*logging.root.handlers]),
            "changes the working directory": os.getcwd(),
            "sets the CPU affinity": os.sched_getaffinity(0),
            "sets multiprocessing's start method": multiprocessing.get_start_method(True),
            "changes torch's global settings": (
                *(torch.get_default_dtype(), torch.is_grad_enabled(), precision),
                *(torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
            ),
        }

    def _has_new_threads(self) -> bool:
        """Whether any has been started that a fork would miss."""
        if not self._new_threads():
            return False
        pythons = {str(thread.native_id) for thread in threading.enumerate()}
        if pythons & (_threads() - self._threads):
            return True
        # OpenBLAS stops its threads for a fork, and starts them again when it needs them.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if pid == 0:
            os._exit(0)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        deadline = time.monotonic() + _NAMING_S
        while self._new_threads() and time.monotonic() < deadline:
            time.sleep(0.01)
        return bool(self._new_threads())

    def _new_threads(self) -> list[str]:
        names = (_read(f"/proc/self/task/{thread}/comm") for thread in _threads() - self._threads)
        return [name for name in names if name and name != _SPARE_THREAD]


def open_descriptors() -> set[int]:
    listed = os.listdir("/proc/self/fd")  # with the one that it was read through
    return {int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")}


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def _children() -> set[int]:
    """Those in this session. Trainers have sessions of their own, and so have their orphans."""
    found = set()
    for pid in map(int, _read(f"/proc/self/task/{os.getpid()}/children").split()):
        with suppress(OSError):
            if os.getsid(pid) == os.getsid(0):
                found.add(pid)
    return found


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""
