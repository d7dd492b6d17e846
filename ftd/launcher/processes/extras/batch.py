"""What one import did in the fork server, so that a trainer can check it and take it over."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from ftd.launcher.processes.env_scan import is_harmless

Namespace = dict[str, Any]
Signature = tuple[int, ...]


class Unsafe(BaseException):
    """Ends an import that a fork would get wrong. No `except Exception` in the module stops it."""


@dataclass
class Batch:
    """The modules that one outermost import loaded. It may depend on any batch before it."""

    root: str
    environment: dict[str, str]  # as the import began
    target: str = ""  # of the step that led to it
    modules: dict[str, ModuleType] = field(default_factory=dict)
    # The attributes by which earlier modules lead to these without an import.
    links: list[tuple[Namespace, str, object]] = field(default_factory=list)
    libraries: set[str] = field(default_factory=set)  # of torch and NumPy, those first needed here
    read: set[str] = field(default_factory=set)
    prefixes: set[str] = field(default_factory=set)  # of variables that it may have read unseen
    written: dict[str, str | None] = field(default_factory=dict)
    sought: set[str] = field(default_factory=set)  # top-level modules, whether found or not
    replays: list[Callable[[], object]] = field(default_factory=list)  # for each trainer to do
    # The rest is only kept for the user's own code.
    files: dict[str, Signature] = field(default_factory=dict)
    context: dict[str, object] = field(default_factory=dict)
    own_globals: list[tuple[Namespace, Namespace]] = field(default_factory=list)  # and a copy

    def reads(self, variable: str) -> bool:
        is_read = variable in self.read or variable.startswith(tuple(self.prefixes))
        return is_read and not is_harmless(variable)

    def changed_file(self) -> str:
        return next((path for path, old in self.files.items() if signature(path) != old), "")


def signature(path: str) -> Signature:
    """Changes whenever the file does. Opening it makes an NFS client ask its server."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


def namespace(module: object) -> Namespace:
    """A module's globals. Unlike `vars`, it does not set off a lazy module."""
    with suppress(AttributeError):
        found = object.__getattribute__(module, "__dict__")
        if isinstance(found, dict):
            return found
    return {}


def context(torch: Any) -> dict[str, object]:
    """What a script may change, and a module of the user's own may well depend on as it loads."""
    return {
        "the working directory": os.getcwd(),
        "sys.argv": sys.argv[1:],
        "sys.stdout": sys.stdout,
        "sys.stderr": sys.stderr,
        "torch's default dtype": torch.get_default_dtype(),
    }


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def changed_variables(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str | None]:
    return {name: new.get(name) for name, _ in sorted(old.items() ^ new.items())}
