"""Scans a script's source for what it imports, and for the variables that it sets before that.

In a forked trainer torch and NumPy are loaded already, and would miss a setting. Such a script
starts cold.
"""

import ast
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from ftd.protocol.forkserver import Import

MAX_FILES = 300
_PRELOADED = ("numpy", "torch")
_UNSCANNED = (*_PRELOADED, "ftd", "trainer_hooks")

# Variables that recording misses: native code reads them, or Python code finds them by a search.
_BY_NUMPY = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO", "BLIS_", "NPY_")
_BY_TORCH = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "ATEN_", "ONEDNN_", "DNNL_", "KINETO_", "TQDM_"),
    *("TORCH_CPP_", "TORCH_DISTRIBUTED_DEBUG", "PYTORCH_CUDA_", "PYTORCH_HIP_", "PYTORCH_ALLOC_"),
)
# scikit-learn sets the first two for every importer. The rest are looked up again on each use.
_HARMLESS = ("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "TMPDIR", "TEMP", "TMP")
_READ_ON_USE = ("TOKENIZERS_PARALLELISM", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def native_prefixes(module: str) -> tuple[str, ...]:
    """Of the variables that an extension may read unseen: thread pools', and its package's own."""
    return (*_BY_NUMPY, module.partition(".")[0].removeprefix("py").upper() + "_")


def is_harmless(variable: str) -> bool:
    """Whether a module that is preloaded after torch may have read another value."""
    return variable in _HARMLESS or variable in _READ_ON_USE


@dataclass(frozen=True)
class ReadAtImport:
    """The variables that libraries were seen to read as they loaded."""

    numpy: set[str] = field(default_factory=set)
    torch: set[str] = field(default_factory=set)
    lazily: set[str] = field(default_factory=set)  # by the parts of torch that load on first use

    def by(self, library: str, name: str) -> bool:
        """Whether `library` reads the variable as it loads."""
        if name in _HARMLESS:
            return False
        if library == "numpy":
            return name in self.numpy or name.startswith(_BY_NUMPY)
        is_early = name in self.torch or name.startswith(_BY_TORCH)
        return name in self.lazily or (library == "torch" and is_early)


class When(IntEnum):
    """How sure a line is to run, at its place in the source."""

    CERTAIN = 0
    IN_A_BRANCH = 1
    IN_A_FUNCTION = 2


class Sets(NamedTuple):
    name: str
    value: str | None  # if it is a constant
    where: str
    when: When


class Imports(NamedTuple):
    step: Import
    is_installed: bool
    when: When
    is_outermost: bool  # in its own file, whether or not that file is sure to be imported


class ChangesPath(NamedTuple):
    where: str


Event = Sets | Imports | ChangesPath


def scan(target: str, is_module: bool, path: Sequence[str]) -> list[Event]:
    """What the script and the user's modules that it imports do, in the order of running."""
    scanner, events = _SourceScanner(path), list[Event]()
    with suppress(RecursionError):  # trainers check for themselves too
        if is_module:
            events += scanner.imported(f"{target}.__main__", When.CERTAIN, is_script=True)
        else:
            events += scanner.file(target, "", When.CERTAIN)
    return events


def why_cold(target: str, is_module: bool, path: Sequence[str], read: ReadAtImport) -> str:
    """Names the first setting that would come too late, in the script or its modules, or ""."""
    to_load = ["numpy", "torch", "torch's compiler"]
    for event in scan(target, is_module, path):
        if isinstance(event, Sets):
            for library in to_load:
                if read.by(library, event.name):
                    return f"{event.where} sets {event.name} before {library} is imported"
        elif isinstance(event, Imports) and event.is_outermost:
            library = event.step.module.partition(".")[0]
            loaded = ("numpy", library) if library in _PRELOADED else ()
            to_load = [each for each in to_load if each not in loaded]
    return ""


def installed_folders(path: Sequence[str]) -> tuple[str, ...]:
    """Where libraries are, as opposed to the user's own code. Each ends in a slash."""
    installed = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
    # A .pth file, PYTHONPATH or a container's image may add more folders that pip has filled.
    installed |= {os.path.abspath(folder) for folder in path if _holds_libraries(folder)}
    return tuple(folder + os.sep for folder in installed)


class _SourceScanner:
    """Reads the user's source in the order of running, and runs none."""

    def __init__(self, path: Sequence[str]) -> None:
        self._path, self._installed = list(path), installed_folders(path)
        self._seen: set[str] = set()

    def _is_installed(self, name: str) -> bool:
        spec = PathFinder.find_spec(name.partition(".")[0], self._path)
        place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
        return (place or "").startswith(self._installed)

    def imported(self, name: str, when: When, is_script: bool = False) -> Iterator[Event]:
        parts, path = name.split("."), self._path
        if parts[0] in sys.stdlib_module_names or (parts[0] in _UNSCANNED and not is_script):
            return
        for depth, part in enumerate(parts, 1):
            # By its last part alone, or a namespace package would look for its parent.
            if (spec := PathFinder.find_spec(part, path)) is None:
                return
            origin = spec.origin or ""
            if origin.startswith(self._installed) and not is_script:
                return
            is_package = spec.submodule_search_locations is not None
            if origin.endswith(".py"):
                package = ".".join(parts[: depth if is_package else depth - 1])
                yield from self.file(origin, package, when)
            if not is_package:
                return
            path = [os.path.dirname(origin)] if origin else [os.path.join(p, part) for p in path]

    def file(self, path: str, package: str, when: When) -> Iterator[Event]:
        if path in self._seen or len(self._seen) >= MAX_FILES:
            return
        self._seen.add(path)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(Path(path).read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            return  # the trainer will report it
        for statement in tree.body:
            for node in ast.walk(statement):
                here = max(when, _when(node, statement))
                where = f"{path} line {getattr(node, 'lineno', 0)}"
                for name, value in _variables_changed(node):
                    yield Sets(name, value, where, here)
                if _is_sys_path(node):
                    yield ChangesPath(where)
                for step in _modules_imported(node, package):
                    if step.module.partition(".")[0] not in sys.stdlib_module_names:
                        yield Imports(
                            step, self._is_installed(step.module), here, node is statement
                        )
                    yield from self.imported(step.target, here)


def _when(node: ast.AST, statement: ast.stmt) -> When:
    if node is statement or (isinstance(statement, ast.Expr) and node is statement.value):
        return When.CERTAIN
    is_typing = isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test)
    is_definition = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    return When.IN_A_FUNCTION if is_typing or is_definition else When.IN_A_BRANCH


def _holds_libraries(folder: str) -> bool:
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder or "."))
    except OSError:
        return False


def _modules_imported(node: ast.AST, package: str) -> list[Import]:
    if isinstance(node, ast.Import):
        return [Import(alias.name) for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
    base = ".".join(filter(None, [*parents, node.module]))
    return [Import(base, alias.name) if base else Import(alias.name) for alias in node.names]


def _variables_changed(node: ast.AST) -> Iterator[tuple[str, str | None]]:
    """Yields each variable that the node sets, and the value, unless it has that one already."""
    pairs: list[tuple[object, object]] = []
    match node:
        case ast.Assign(targets, value):
            items = [t for t in targets if isinstance(t, ast.Subscript) and _is_environ(t.value)]
            pairs = [(_constant(item.slice), _constant(value)) for item in items]
        case ast.Call(ast.Attribute(owner, "setdefault"), [key, value]) if _is_environ(owner):
            name = _constant(key)
            is_set = isinstance(name, str) and name in os.environ
            pairs = [] if is_set else [(name, _constant(value))]
        case ast.Call(ast.Attribute(_, "putenv") | ast.Name("putenv"), [key, value]):
            pairs = [(_constant(key), _constant(value))]
        case ast.Call(ast.Attribute(owner, "update"), given, keywords) if _is_environ(owner):
            pairs = [(keyword.arg, _constant(keyword.value)) for keyword in keywords]
            for table in (each for each in given if isinstance(each, ast.Dict)):
                pairs += zip(map(_constant, table.keys), map(_constant, table.values), strict=True)
    for name, setting in pairs:
        if isinstance(name, str) and (setting is None or os.environ.get(name) != setting):
            yield name, setting if isinstance(setting, str) else None


def _is_sys_path(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(ast.Name("sys"), "path"):
            return True
    return False


def _is_environ(node: ast.AST) -> bool:
    return getattr(node, "attr", getattr(node, "id", "")) == "environ"


def _constant(node: ast.AST | None) -> object:
    return node.value if isinstance(node, ast.Constant) else None
