"""What the warm parent has imported, and whether a trainer would have imported it differently.

torch and NumPy are kept out of sys.modules until the trainer asks for them. That is the moment at
which a fresh interpreter would have loaded them, and so the moment to compare.
"""

import copy
import ctypes
import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ftd.launcher.processes.env_scan import ReadAtImport

# What torch would otherwise import during a trainer's first step, at a cost of seconds.
LAZY_IMPORTS = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.distributed.tensor.parallel",
    "torch.profiler._cupti_monitor",
    "trainer_hooks",
)
_LIBRARY_OF = {"numpy": "numpy", "torch": "torch", "functorch": "torch", "trainer_hooks": "torch"}
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


class PreloadedModules:
    def __init__(self) -> None:
        self.read = ReadAtImport()
        self.on_difference: Callable[[str], None] | None = None
        self.on_revealed: Callable[[], None] = lambda: None
        self._environment, self._path = dict(os.environ), list(sys.path)
        self._cpus = os.sched_getaffinity(0)
        self._hidden: dict[str, dict[str, ModuleType]] = {}
        self._origins: dict[str, str] = {}  # the files of top-level modules
        self._loggers: list[logging.Logger] = []

    def load(self, lazy_imports: bool) -> None:
        with _recording(self.read.numpy), suppress(ImportError):
            importlib.import_module("numpy.random")
        with _recording(self.read.torch):
            importlib.import_module("torch.distributed")
        for name in LAZY_IMPORTS if lazy_imports else ():
            with _recording(self.read.lazily), suppress(ImportError):  # versions differ
                importlib.import_module(name)
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]  # such as TORCHINDUCTOR_CACHE_DIR, which is set again on use
        os.environ.update(self._environment)

    def hide(self) -> None:
        for name, module in list(sys.modules.items()):
            spec = None if "." in name else getattr(module, "__spec__", None)
            if spec is not None and spec.has_location and spec.name == name:
                self._origins[name] = spec.origin
            if library := _LIBRARY_OF.get(name.partition(".")[0]):
                self._hidden.setdefault(library, {})[name] = sys.modules.pop(name)
        loggers = logging.root.manager.loggerDict.values()
        self._loggers = [each for each in loggers if isinstance(each, logging.Logger)]
        sys.meta_path.insert(0, self)

    def module(self, name: str) -> Any:
        """Without revealing it."""
        return self._hidden.get(name.partition(".")[0], sys.modules).get(name)

    def difference(self, library: str, path: Sequence[str]) -> str:
        """Why importing the library now, from this path, would not give what is loaded."""
        for name in sorted(os.environ.keys() | self._environment.keys()):
            is_changed = os.environ.get(name) != self._environment.get(name)
            if is_changed and self.read.by(library, name):
                return f"{name} is set before {library} is imported"
        # Thread pools take their size and their places from the CPUs that they first see.
        minds_cpus = "OMP_NUM_THREADS" not in os.environ or any(map(os.environ.get, _PINNING))
        if minds_cpus and os.sched_getaffinity(0) != self._cpus:
            return f"the CPU affinity is set before {library} is imported"
        for entry in path:
            for name in () if entry in self._path else self._namesakes(entry):
                spec = PathFinder.find_spec(name, path)
                found, loaded = spec and spec.origin, self._origins[name]
                if found and os.path.realpath(found) != os.path.realpath(loaded):
                    return f"{found} takes the place of the module {name}"
        return ""

    def _namesakes(self, folder: str) -> list[str]:
        with suppress(OSError, TypeError):
            names = {file.partition(".")[0] for file in os.listdir(folder or ".")}
            return sorted(names & self._origins.keys())
        return []

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        module = self._hidden.get(_LIBRARY_OF.get(name, ""), {}).get(name)
        if module is None or module.__spec__ is None:
            return None
        spec = copy.copy(module.__spec__)
        spec.loader = _RevealingLoader(spec.loader, lambda: self._reveal(_LIBRARY_OF[name]))  # type: ignore[assignment]
        return spec

    def _reveal(self, wanted: str) -> None:
        for library in dict.fromkeys(["numpy", wanted]):
            if library not in self._hidden:
                continue
            if self.on_difference and (difference := self.difference(library, sys.path)):
                self.on_difference(difference)
            sys.modules.update(self._hidden.get(library, ()))
            self._hidden.pop(library, None)
        if wanted == "torch":
            # Another thread may be walking the old list.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            # logging.config disables the loggers that exist, as these would not have yet.
            for logger in self._loggers:
                logger.disabled = False
            self.on_revealed()


class _RevealingLoader:
    """A loader. `import` returns whatever is in sys.modules once the module has been run."""

    def __init__(self, loader: object, reveal: Callable[[], None]) -> None:
        self._loader, self._reveal = loader, reveal

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._reveal()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


@contextmanager
def _recording(names: set[str]) -> Iterator[None]:
    """Collects the variables that Python code asks for by name."""
    kind: Any = type(os.environ)
    lookup = kind.__getitem__

    def recorded(self: object, name: str) -> object:
        if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):
            names.add(name)
        return lookup(self, name)

    kind.__getitem__ = recorded
    try:
        yield
    finally:
        kind.__getitem__ = lookup


def has_started_cuda() -> bool:
    """The driver answers this only after cuInit, and then no forked child can use it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False
