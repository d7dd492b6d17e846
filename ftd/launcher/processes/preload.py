"""What the fork server has imported, and whether a trainer would have imported it differently.

torch and NumPy are kept out of sys.modules until the trainer asks for them. That is the moment at
which a fresh interpreter would have loaded them, and so the moment to compare.
"""

import copy
import ctypes
import importlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ftd.launcher.processes import internals
from ftd.launcher.processes.env_scan import ReadAtImport

LAZY_IMPORTS = (*internals.TORCH_LAZY_IMPORTS, "trainer_hooks")
_LIBRARY_OF = {"numpy": "numpy", "torch": "torch", "functorch": "torch", "trainer_hooks": "torch"}
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


class PreloadedModules:
    """Imports torch and NumPy, hides them, and hands them over as a `sys.meta_path` finder."""

    def __init__(self) -> None:
        self.read = ReadAtImport()
        self.on_difference: Callable[[str], None] | None = None
        self.on_revealed: Callable[[], None] = lambda: None
        self._environment, self._path = dict(os.environ), list(sys.path)
        self._cpus = os.sched_getaffinity(0)
        self._hidden: dict[str, dict[str, ModuleType]] = {}
        self.names: set[str] = set()  # of all the modules that are ever hidden
        self._origins: dict[str, str] = {}  # the files of top-level modules
        self._loggers: list[logging.Logger] = []

    def load(self, lazy_imports: bool) -> None:
        """Imports the libraries, and records which variables they read."""
        recording = internals.recording_environ_reads
        with recording(self.read.numpy), suppress(ImportError):
            importlib.import_module("numpy.random")
        with recording(self.read.torch):
            importlib.import_module("torch.distributed")
        for name in LAZY_IMPORTS if lazy_imports else ():
            with recording(self.read.lazily), suppress(ImportError):  # versions differ
                importlib.import_module(name)
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]  # such as TORCHINDUCTOR_CACHE_DIR, which is set again on use
        os.environ.update(self._environment)

    def hide(self) -> None:
        """Takes the libraries out of sys.modules, until they are next imported."""
        for name, module in list(sys.modules.items()):
            spec = None if "." in name else getattr(module, "__spec__", None)
            if spec is not None and spec.has_location and spec.name == name:
                self._origins[name] = spec.origin
            if library := _LIBRARY_OF.get(name.partition(".")[0]):
                self._hidden.setdefault(library, {})[name] = sys.modules.pop(name)
                self.names.add(name)
        self._loggers = self._loggers or internals.existing_loggers()
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def hidden_libraries(self) -> set[str]:
        return set(self._hidden)

    def module(self, name: str) -> Any:
        """Returns a loaded module, or None, without putting it back in sys.modules."""
        library = _LIBRARY_OF.get(name.partition(".")[0], "")
        return self._hidden.get(library, sys.modules).get(name)

    def difference(self, library: str, path: Sequence[str]) -> str:
        """Says why importing the library now, from this path, would give another result, or ""."""
        for name in sorted(os.environ.keys() | self._environment.keys()):
            is_changed = os.environ.get(name) != self._environment.get(name)
            if is_changed and self.read.by(library, name):
                return f"{name} is set before {library} is imported"
        # Thread pools take their size and their places from the CPUs that they first see.
        minds_cpus = "OMP_NUM_THREADS" not in os.environ or any(map(os.environ.get, _PINNING))
        if minds_cpus and os.sched_getaffinity(0) != self._cpus:
            return f"the CPU affinity is set before {library} is imported"
        for entry in path:
            for name in () if entry in self._path else self._shadowing_names(entry):
                spec = PathFinder.find_spec(name, path)
                found, loaded = spec and spec.origin, self._origins[name]
                if found and os.path.realpath(found) != os.path.realpath(loaded):
                    return f"{found} shadows the preloaded module {name}"
        return ""

    def _shadowing_names(self, folder: str) -> list[str]:
        return sorted(names_in(folder) & self._origins.keys())

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        module = self._hidden.get(_LIBRARY_OF.get(name, ""), {}).get(name)
        if module is None or module.__spec__ is None:
            return None
        spec = copy.copy(module.__spec__)
        spec.loader = RevealingLoader(spec.loader, lambda: self.reveal(_LIBRARY_OF[name]))  # type: ignore[assignment]
        return spec

    def reveal(self, wanted: str) -> None:
        """Checks for differences, then puts the library back in sys.modules. torch brings NumPy."""
        if wanted not in self._hidden:
            return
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


class RevealingLoader:
    """A loader that runs no code: `import` returns whatever `reveal` puts in sys.modules."""

    def __init__(self, loader: object, reveal: Callable[[], None]) -> None:
        self._loader, self._reveal = loader, reveal

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._reveal()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def names_in(folder: str) -> set[str]:
    """The modules that an entry of sys.path may hold."""
    with suppress(OSError, TypeError):
        return {file.partition(".")[0] for file in os.listdir(folder or ".")}
    return set()


def has_started_cuda() -> bool:
    """Whether cuInit has run here, after which no forked child can use CUDA.

    The driver counts its devices only after that call.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False
