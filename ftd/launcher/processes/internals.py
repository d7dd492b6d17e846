"""Every private name of torch or CPython that the launcher and its child processes rely on.

These may break with any release, so each says why no public API does, and has a test in
tests/launcher/processes/test_internals.py. Trainers import this module before the user's script,
so it imports only modules that they have loaded anyway. The rest are imported on use.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from types import TracebackType
from typing import Any, Literal

# What torch imports during a trainer's first step, at a cost of seconds. It has no call that loads
# them up front, and any of them may be missing from a given version.
TORCH_LAZY_IMPORTS = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.distributed.tensor.parallel",
    "torch.profiler._cupti_monitor",
)
# The function at the bottom of a whole stack, under `python FILE` and under `python -m`. py-spy
# does not say whether it read a stack to its end.
OUTERMOST_FUNCTIONS = ("<module>", "_run_module_as_main")

# Where Python gets the system's random bytes. `random` binds its own name to the function.
ENTROPY = (("os", "urandom"), ("random", "_urandom"))

# What torch calls before it uses a GPU, from Python and from C++. `torch.cuda.init` only calls it.
CUDA_START = ("torch.cuda", "_lazy_init")

# The tracker is Python's or joblib's, for names that the script may have chosen. The manager is
# torch's, for random names, and lingers for 2 s.
ShmCleaner = Literal["resource_tracker", "shm_manager"]


def shm_cleaner_kind(command_line: Sequence[str]) -> ShmCleaner | None:
    """Recognises a process that removes a trainer's shared memory and semaphores when it has gone.

    Neither library publishes these processes' ids, so only the command line tells.
    """
    program, *arguments = command_line or [""]
    if program.endswith("torch_shm_manager"):
        return "shm_manager"
    if "-c" in arguments and ".resource_tracker import main;" in arguments[-1]:
        return "resource_tracker"
    return None


def module_runner() -> Callable[[str], object]:
    """Returns what `python -m` calls. It is not called here, which would add a traceback frame.

    The public `runpy.run_module` runs the code in a temporary module, and not in `__main__`.
    """
    runner: Callable[[str], object] = import_module("runpy")._run_module_as_main
    return runner


def without_frames_of(file: str, trace: TracebackType | None) -> TracebackType | None:
    """Drops a traceback's outermost frames that are in `file`. `traceback` can only format one."""
    while trace is not None and trace.tb_frame.f_code.co_filename == file:
        trace = trace.tb_next
    return trace


def is_default_excepthook(hook: object) -> bool:
    """Whether it is Python's, or the one from `init_process_group`, which only prefixes the rank.

    torch's is a local function, so only its module identifies it.
    """
    is_torchs = getattr(hook, "__module__", "") == "torch.distributed.distributed_c10d"
    return is_torchs or hook is sys.__excepthook__


def refresh_native_thread_id() -> None:
    """Call after a fork: before Python 3.12, the read-only `native_id` stays the parent's."""
    threading.main_thread()._native_id = threading.get_native_id()  # type: ignore[attr-defined]


def restart_logging_clock() -> None:
    """Makes `relativeCreated` count from now. `logging` sets its origin only as it is imported."""
    now = time.time_ns() if sys.version_info >= (3, 13) else time.time()
    import_module("logging")._startTime = now  # type: ignore[attr-defined]


def existing_loggers() -> list[Any]:
    """Every logger made so far. `logging` documents no call that lists them all."""
    logging = import_module("logging")
    return [x for x in logging.root.manager.loggerDict.values() if isinstance(x, logging.Logger)]


def recording_environ_reads(names: set[str]) -> AbstractContextManager[None]:
    """Adds to `names` each environment variable that Python code asks for by name."""
    return watching_environ(names.add, lambda: None, lambda name, value: None)


@contextmanager
def watching_environ(
    on_read: Callable[[str], None],
    on_sweep: Callable[[], None],
    on_write: Callable[[str, str | None], None],
) -> Iterator[None]:
    """Reports each read of a variable by name, each pass over all of them, and each change.

    Reads raise no audit event, so this patches the class of `os.environ`. A copy looks up the very
    strings that its pass gave it, which tells it from a read by name.
    """
    kind: Any = type(os.environ)
    old = {
        name: vars(kind)[name] for name in ("__getitem__", "__iter__", "__setitem__", "__delitem__")
    }
    swept: dict[int, object] = {}

    def read(self: object, name: str) -> object:
        if id(name) not in swept:
            on_read(os.fsdecode(name))
        return old["__getitem__"](self, name)

    def sweep(self: object) -> Iterator[object]:
        on_sweep()
        names = [*old["__iter__"](self)]
        swept.update((id(name), name) for name in names)
        return iter(names)

    def write(self: object, name: str, value: str) -> None:
        old["__setitem__"](self, name, value)
        on_write(os.fsdecode(name), os.fsdecode(value))

    def delete(self: object, name: str) -> None:
        old["__delitem__"](self, name)
        on_write(os.fsdecode(name), None)

    for name, method in zip(old, (read, sweep, write, delete), strict=True):
        setattr(kind, name, method)
    try:
        yield
    finally:
        for name, method in old.items():
            setattr(kind, name, method)


@contextmanager
def around_module_loads(around: Callable[[Any], AbstractContextManager[None]]) -> Iterator[None]:
    """Loads each module that this thread imports inside `around(spec)`.

    The public way is to wrap each module's loader, which the module would then keep.
    """
    machinery: Any = import_module("importlib._bootstrap")
    load, thread = machinery._load_unlocked, threading.get_ident()

    def load_inside(spec: object) -> object:
        if threading.get_ident() != thread:
            return load(spec)
        with around(spec):
            return load(spec)

    machinery._load_unlocked = load_inside
    try:
        yield
    finally:
        machinery._load_unlocked = load


def is_finder_called_to_import() -> bool:
    """In a finder's `find_spec`: False if the caller only asks whether the module exists."""
    frame = sys._getframe(2).f_back
    return frame is not None and frame.f_code.co_name == "_find_and_load_unlocked"


def calling_file(skipped: str) -> str:
    """The file of the nearest caller that is not in the file `skipped`."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename == skipped and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename


def numa_cpus(mode: str, gpu: int) -> list[int]:
    """The CPUs that torchrun's `--numa-binding` picks for a GPU. Only its options are public."""
    binding = import_module("torch.numa.binding")
    options = binding.NumaOptions(affinity_mode=binding.AffinityMode(mode))
    pick = binding._get_logical_cpus_to_bind_to
    is_renamed = "device_index" in import_module("inspect").signature(pick).parameters  # in 2.14
    return sorted(
        pick(**{"device_index" if is_renamed else "gpu_index": gpu}, numa_options=options)
    )


def logs_specs_class(name: str) -> Any:
    """The plugin that `--logs-specs` names. In public, torchrun looks one up only as it starts."""
    return import_module("torch.distributed.run")._get_logs_specs_class(name)
