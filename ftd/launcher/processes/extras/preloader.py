"""In the fork server: imports the steps, learns more from trainers, and drops what is unsafe.

An import cannot be undone. So once one has gone wrong this server is spent, and `successor` says
what the one that replaces it is to import.
"""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from ftd.launcher.processes.bootstrap import first_path
from ftd.launcher.processes.env_scan import ChangesPath, installed_folders, scan
from ftd.launcher.processes.extras.batch import changed_variables, set_variables
from ftd.launcher.processes.extras.handover import Handover
from ftd.launcher.processes.extras.log import Mismatch, TrainerLog, as_text
from ftd.launcher.processes.extras.steps import is_within, plan_steps
from ftd.launcher.processes.extras.watch import NVML_CHECK, ImportWatch
from ftd.launcher.processes.preload import PreloadedModules
from ftd.protocol.forkserver import Import, Importing, Notice, Preloads, Prepare, Setting, Step

MAX_SETBACKS = 6  # each costs a new fork server
MAX_STEPS = 20_000
_STARTS_OVER = "the script starts over, and its first lines run twice"
_SHOWN = 5  # of the modules that are dropped for one reason
_PROJECT = os.path.dirname(os.path.dirname(importlib.import_module("ftd").__file__ or ""))
_OURS = tuple(os.path.join(_PROJECT, name, "") for name in ("ftd", "trainer_hooks"))


class PreloadError(Exception):
    """A module that `--preload` names is missing, or fails."""


class Preloader:
    def __init__(
        self,
        base: PreloadedModules,
        plan: Prepare,
        tell: Callable[[Notice | Importing], None],
        serve: Callable[[], bool],
    ) -> None:
        """`serve` is called between modules, so that a long import keeps no order waiting."""
        self._base, self._plan, self._tell = base, plan.preloads, tell
        self._argv = [*map(os.fsdecode, (plan.target, *plan.preloads.arguments))]
        first = first_path(plan.kind, self._argv[0])
        self._path, self._folder = first + sys.path, "".join(first)
        self._beside = self._list_folder()
        self._installed = (*installed_folders(self._path), *_OURS)
        self._watch = ImportWatch(base, self._is_own, serve)
        self._events = scan(self._argv[0], plan.kind == "module", self._path)
        planned = self._plan.steps
        self._steps = plan_steps(self._events, self._plan.named) if planned is None else [*planned]
        self._done = 0
        self._declined = dict(self._plan.declined)
        self._guessed = set(self._plan.guessed)
        self._varying = set(self._plan.varying)
        self._environment = dict(os.environ)  # as the next step is to find it
        self._logs: list[TrainerLog] = []
        self._spent_at: int | None = None  # the first step that a successor cannot just repeat
        self._is_setback = False

    def _is_own(self, path: str) -> bool:
        return not f"{os.path.abspath(path)}{os.sep}".startswith(self._installed)

    @property
    def is_learning(self) -> bool:
        is_allowed = self._plan.setbacks < MAX_SETBACKS and len(self._steps) < MAX_STEPS
        return bool(self._logs) and is_allowed and self._spent_at is None

    @property
    def has_work(self) -> bool:
        return self._done < len(self._steps) and self._spent_at is None

    @property
    def successor(self) -> Preloads | None:
        """What the next fork server is to import, if this one is spent."""
        if self._spent_at is None:
            return None
        setbacks = self._plan.setbacks + self._is_setback
        steps = self._steps if setbacks < MAX_SETBACKS else self._steps[: self._spent_at]
        return replace(
            self._plan,
            steps=tuple(steps),
            declined=self._declined,
            guessed=tuple(self._guessed),
            setbacks=setbacks,
        )

    def _spend(self, step: int, is_setback: bool = True) -> None:
        if is_setback and not self._is_setback and self._plan.setbacks + 1 == MAX_SETBACKS:
            self._say("no more modules will be preloaded, as too many have had to be dropped")
        self._spent_at = min(step, step if self._spent_at is None else self._spent_at)
        self._is_setback |= is_setback

    def _say(self, text: str) -> None:
        self._tell(Notice(as_text(text)))

    def import_steps(self, should_pause: Callable[[], object] = lambda: False) -> None:
        """Goes on past an unsafe module, so that one successor is rid of all that need it."""
        if not self.has_work:
            return
        dropped: dict[str, list[str]] = {}
        with self._as_a_trainer():
            while self._done < len(self._steps) and not should_pause():
                step = self._steps[self._done]
                if isinstance(step, Setting):
                    self._apply(step)
                elif reason := self._import(step):
                    dropped.setdefault(reason, []).append(step.module)
                self._done += 1
        self._tell(Importing(""))
        for reason, modules in dropped.items():
            self._say_dropped(modules, reason)

    def _say_dropped(self, modules: list[str], reason: str) -> None:
        names = sorted(dict.fromkeys(modules), key=lambda name: name not in self._plan.named)
        shown = max(_SHOWN, len({*names} & {*self._plan.named}))
        listed = ", ".join(names[:shown]) + f" and {len(names) - shown} more" * (len(names) > shown)
        self._say(f"not preloading {listed}, so restarts are slower: {reason}")

    def _apply(self, step: Setting) -> None:
        if step.value is not None:
            os.environ[step.name] = step.value
        elif not any(step.name in batch.written for batch in self._watch.batches):
            self._varying.add(step.name)

    def _import(self, step: Import) -> str:
        """Returns why the module has been dropped, or ""."""
        if is_within(step.target, self._declined) or (step.module in sys.modules and not step.name):
            return ""
        self._tell(Importing(step.target))
        try:
            fault = self._watch.run(step, self._varying, self._declined)
        except BaseException as error:  # a module may call sys.exit
            # Any other import fails in the trainer as well, which may well expect that.
            if not step.name and step.module in self._plan.named and self._spent_at is None:
                return self._on_failure(step, error)
            return ""
        if not fault:
            return ""
        culprit = self._watch.culprit
        reason = self._declined.get(culprit) or f"{fault} as it loads"
        self._declined |= dict.fromkeys([culprit, step.target], as_text(reason))
        sys.modules.pop(culprit, None)  # so that the next module to need it is found out
        self._spend(self._done)
        return reason

    def _on_failure(self, step: Import, error: BaseException) -> str:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        reason = f"importing {step.target} fails with {type(error).__name__}: {error}"
        # What the script does first may be just what the module lacks here.
        has_own_path = missing and any(isinstance(event, ChangesPath) for event in self._events)
        if self._plan.steps is None and not has_own_path:
            if missing and is_within(step.module, [missing]):
                reason = f"no module {missing} is installed, beside the script or on PYTHONPATH"
            raise PreloadError(f"--preload {step.module}: {reason}")
        self._declined[step.target] = as_text(reason)
        self._spend(self._done)
        return reason

    @contextmanager
    def _as_a_trainer(self) -> Iterator[None]:
        """Gives imports the script's path, arguments and variables, and the modules so far."""
        path, argv, environment, folder = sys.path[:], sys.argv[:], dict(os.environ), os.getcwd()
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        sys.path[:], sys.argv[:] = self._path, self._argv
        set_variables(changed_variables(environment, self._environment) | {NVML_CHECK: "1"})
        self._show()
        gc.disable()
        try:
            yield
        finally:
            self._hide()
            gc.freeze()
            gc.enable()
            self._path, self._environment = sys.path[:], dict(os.environ)
            sys.path[:], sys.argv[:] = path, argv
            set_variables(changed_variables(self._environment, environment))
            os.chdir(folder)  # even a spent server starts trainers, cold
            for number, handler in handlers.items():
                if handler is not None and signal.getsignal(number) is not handler:
                    signal.signal(number, handler)

    def _show(self) -> None:
        importlib.invalidate_caches()
        for batch in self._watch.batches:
            for library in batch.libraries:
                self._base.reveal(library)
            sys.modules.update(batch.modules)
            for found, key, value in batch.links:
                found.setdefault(key, value)

    def _hide(self) -> None:
        for batch in self._watch.batches:
            for name in batch.modules:
                sys.modules.pop(name, None)
            for found, key, _ in batch.links:
                found.pop(key, None)
        self._base.hide()

    def begin_generation(self) -> None:
        """Takes in the old trainers' last words, and makes sure that no stale code will run."""
        self.read_logs()
        self._logs.clear()
        if self._spent_at is None and (path := self._changed_file()):
            self._say(f"{path} has changed, so it is loaded anew")
            self._spend(len(self._steps), is_setback=False)

    def _changed_file(self) -> str:
        """One that a preloaded module came from or read, or that it looked for in vain."""
        batches = self._watch.batches
        sought = {f"{name}.py" for batch in batches for name in batch.sought}
        for name in (self._list_folder() - self._beside) & sought if sought else ():
            return os.path.join(self._folder, name)
        return next(filter(None, (batch.changed_file() for batch in batches)), "")

    def _list_folder(self) -> set[str]:
        with suppress(OSError):
            return set(os.listdir(self._folder))
        return set()

    def new_handover(self) -> Handover:
        """For the trainer that is about to be forked."""
        self._logs.append(log := TrainerLog())
        batches = self._watch.batches if self._steps else None
        return Handover(self._base, batches, self._path, self._is_own, log)

    def read_logs(self) -> bool:
        """Returns whether trainers had anything to tell."""
        entries = [entry for log in self._logs for entry in log.take()]
        known: set[Step] = set(self._steps) if entries else set()
        for entry in entries:
            if isinstance(entry, Mismatch):
                if self._spent_at is None:  # the other ranks only repeat it
                    self._on_mismatch(entry)
                continue
            step = entry
            if isinstance(entry, Setting):
                if entry.value is not None and entry.value == self._environment.get(entry.name):
                    continue
                step = Setting(entry.name, None)  # the next trainer may give it another value
            if step not in known and self.is_learning:
                known.add(step)
                self._steps.append(step)
        return bool(entries)

    def _on_mismatch(self, mismatch: Mismatch) -> None:
        """The first time, supposes that the script always gives its variables those values."""
        targets = [step.target if isinstance(step, Import) else "" for step in self._steps]
        place = targets.index(mismatch.target)
        variables = {k: v for k, v in mismatch.variables.items() if k not in self._plan.varying}
        if variables.keys() - self._guessed:
            self._guessed |= variables.keys()
            self._steps[place:place] = [Setting(name, value) for name, value in variables.items()]
            self._say(f"{mismatch.reason}, so {_STARTS_OVER}; it is preloaded anew with that value")
        else:
            self._declined |= dict.fromkeys([mismatch.root, mismatch.target], mismatch.reason)
            self._say_dropped([mismatch.root], f"{mismatch.reason}, so {_STARTS_OVER}")
        self._spend(place)
