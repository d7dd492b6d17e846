"""In a trainer: hands the preloaded modules over as the script asks for them.

They are kept out of sys.modules until then. That is the moment at which a fresh interpreter would
have loaded them, and so the moment to compare, and to repeat what their import did.
"""

import copy
import os
import pkgutil
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ftd.launcher.processes import internals
from ftd.launcher.processes.env_scan import is_harmless
from ftd.launcher.processes.extras.batch import (
    Batch,
    changed_variables,
    context,
    namespace,
    set_variables,
)
from ftd.launcher.processes.extras.log import Mismatch, TrainerLog, as_text, is_text
from ftd.launcher.processes.extras.steps import INTEGRATIONS
from ftd.launcher.processes.preload import PreloadedModules, RevealingLoader, names_in
from ftd.protocol.forkserver import Import, Setting


class Handover:
    """A `sys.meta_path` finder for the hidden batches. It also logs what was not preloaded."""

    def __init__(
        self,
        base: PreloadedModules,
        batches: Sequence[Batch] | None,
        path: Sequence[str],
        is_own: Callable[[str], bool],
        log: TrainerLog,
    ) -> None:
        """`batches` is None if nothing is to be preloaded. They were imported from `path`."""
        self._base, self._path, self._is_own, self._log = base, path, is_own, log
        self._hidden = deque(batches or ())
        self._is_wanted = batches is not None
        self._batch_of = {name: batch for batch in self._hidden for name in batch.modules}
        self._early: list[Batch] = []  # handed over before the script asked for them
        self._written: set[str] = set()  # variables, since the last import
        self._logged: dict[str, str | None] = {}
        self._lock, self._is_replaying = threading.RLock(), False
        self._start_again: Callable[[str], None] = lambda reason: None
        self.on_revealed: Callable[[], None] = lambda: None

    @property
    def is_done(self) -> bool:
        """Whether nothing is left that could turn out to differ."""
        return not (self._hidden or self._early)

    def start(self, start_again: Callable[[str], None]) -> None:
        self._start_again = start_again
        self._log.claim()
        if self._is_wanted:
            self._install()
        elif hooks := self._base.module("trainer_hooks"):
            # The source shows no integration, but an installed package may yet import one.
            for folder in hooks.__path__:
                if finder := pkgutil.get_importer(folder):
                    sys.path_importer_cache[folder] = _Lookout(finder, self._begin_to_learn)

    def _begin_to_learn(self, integration: str) -> None:
        if not self._is_wanted:
            self._is_wanted = True
            self._install()
            for name, module in sorted(sys.modules.copy().items(), key=lambda x: "." in x[0]):
                spec = namespace(module).get("__spec__")
                if isinstance(spec, ModuleSpec) and spec.has_location and spec.name == name:
                    is_new = name not in self._base.names and not self._is_own(spec.origin or "")
                    if is_new and is_text(name):
                        self._log.append(Import(name))
            self._log.append(Import(integration))

    def _install(self) -> None:
        self._logged.update(os.environ)
        sys.meta_path.insert(0, self)
        os.register_at_fork(after_in_child=self._renew_lock)
        for name in ("putenv", "unsetenv"):  # which os.environ calls
            setattr(os, name, partial(self._on_write, getattr(os, name)))

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if (batch := self._batch_of.get(name)) is None:
            if internals.is_finder_called_to_import() and self._is_installed(name, path):
                self._log_settings()
                self._log.append(Import(name))
            return None
        found = namespace(batch.modules[name]).get("__spec__")
        spec = copy.copy(found) if isinstance(found, ModuleSpec) else ModuleSpec(name, None)
        spec.name = name
        spec.loader = RevealingLoader(spec.loader, partial(self._reveal, name, batch))  # type: ignore[assignment]
        return spec

    def _is_installed(self, name: str, path: Any) -> bool:
        if path is None:
            spec = PathFinder.find_spec(name)
            place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
        else:
            place = next(iter(path), "")
        return bool(place and is_text(name) and not self._is_own(place))

    def _reveal(self, name: str, wanted: Batch) -> None:
        """Hands over the module's batch, and all before it, as it may depend on any of them."""
        with self._lock:
            while any(batch is wanted for batch in self._hidden):
                batch = self._hidden[0]
                for library in sorted(batch.libraries):
                    self._base.reveal(library)
                self._check(batch)
                self._hand_over(self._hidden.popleft())
                self._early += [batch] * bool(batch.modules)
            sys.modules[name] = wanted.modules[name]
            self._early = [batch for batch in self._early if batch.root != name]
        self.on_revealed()

    def _hand_over(self, batch: Batch) -> None:
        sys.modules.update(batch.modules)
        for name in batch.modules:  # a script that removes it from sys.modules wants a new one
            self._batch_of.pop(name, None)
        for found, key, value in batch.links:
            found.setdefault(key, value)
        kept = [name for name in batch.written if is_harmless(name) and name in os.environ]
        self._is_replaying = True  # in the order in which the fork server saw the variables
        set_variables({name: value for name, value in batch.written.items() if name not in kept})
        self._is_replaying = False
        for replay in batch.replays:
            replay()

    def _check(self, batch: Batch) -> None:
        changed = changed_variables(batch.environment, dict(os.environ))
        if variable := next(filter(batch.reads, changed), None):
            known = {k: v for k, v in changed.items() if v is not None and is_text(k + v)}
            self._mismatch(batch, f"{variable} is set before {batch.root} is imported", known)
        elif reason := self._other_difference(batch):
            self._mismatch(batch, f"{reason} before {batch.root} is imported", {})

    def _other_difference(self, batch: Batch) -> str:
        if path := batch.changed_file():
            return f"{path} is changed"
        for entry in sys.path:
            for name in () if entry in self._path else sorted(names_in(entry) & batch.sought):
                now, then = (PathFinder.find_spec(name, [*each]) for each in (sys.path, self._path))
                if now and now.origin and not _is_same(now.origin, then.origin if then else None):
                    return f"{now.origin} is put on sys.path"
        for name in (batch.sought | batch.modules.keys()) & sys.modules.keys():
            if _is_replaced(batch.modules.get(name), sys.modules.get(name)):
                return f"sys.modules[{name!r}] is set"
        now_in = context(self._base.module("torch")) if batch.context else {}
        for what, value in batch.context.items():
            if now_in[what] != value:
                return f"{what} is changed"
        for found, old in batch.own_globals:
            for key, value in found.items():
                is_plain = not isinstance(value, ModuleType) and not key.startswith("__")
                if is_plain and old.get(key, old) is not value:
                    return f"{found.get('__name__')}.{key} is set"
        return ""

    def _log_settings(self) -> None:
        """Logs the variables that the imports from here on find changed."""
        while self._written:
            with suppress(KeyError):  # another thread was faster
                name = self._written.pop()
                value = os.environ.get(name)
                if value != self._logged.get(name) and is_text(name):
                    self._logged[name] = value
                    self._log.append(Setting(name, value if value and is_text(value) else None))

    def _on_write(self, write: Callable[..., None], *words: Any) -> None:
        write(*words)
        name, value = os.fsdecode(words[0]), os.fsdecode(words[1]) if words[1:] else None
        self._written.add(name)
        if value is None:  # as when a library clears the environment for a moment
            return
        for batch in self._early:
            seen = batch.written.get(name, batch.environment.get(name))
            if batch.reads(name) and value != seen and not self._is_replaying:
                self._mismatch(batch, f"{name} is set, maybe before {batch.root} is imported", {})

    def _mismatch(self, batch: Batch, reason: str, variables: dict[str, str]) -> None:
        self._log.append(Mismatch(batch.root, batch.target, as_text(reason), variables))
        self._start_again(reason)


class _Lookout:
    """Wraps the finder of a folder, and calls `on_found` when it is asked for an integration."""

    def __init__(self, finder: Any, on_found: Callable[[str], None]) -> None:
        self._finder, self._on_found = finder, on_found

    def find_spec(self, name: str, target: object = None) -> Any:
        if name in INTEGRATIONS:
            self._on_found(name)
        return self._finder.find_spec(name, target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)


def _is_replaced(preloaded: ModuleType | None, present: ModuleType | None) -> bool:
    """Whether the script has blocked a module, or put another in its place."""
    if present is None:
        return True
    # One without a spec was never imported. Each of Cython's extensions makes the same few.
    if present is preloaded or namespace(preloaded).get("__spec__") is None:
        return False
    loader = getattr(namespace(present).get("__spec__"), "loader", None)
    return not isinstance(loader, RevealingLoader)  # which is the import under way


def _is_same(path: str, other: str | None) -> bool:
    with suppress(OSError):
        return other is not None and os.path.samefile(path, other)
    return False
