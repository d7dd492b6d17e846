"""Runs an import in the fork server, and observes what it does.

What each trainer can repeat or check is noted in a `Batch`. Anything else ends the import.
"""

import builtins
import gc
import importlib
import io
import logging
import os
import random
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any

from ftd.launcher.processes import internals
from ftd.launcher.processes.env_scan import native_prefixes
from ftd.launcher.processes.extras import ranks
from ftd.launcher.processes.extras.batch import Batch, Namespace, Unsafe, context, namespace
from ftd.launcher.processes.extras.batch import signature as file_signature
from ftd.launcher.processes.extras.probes import ProcessState, open_descriptors
from ftd.launcher.processes.extras.replays import SharedSettings, count_draws, reseed
from ftd.launcher.processes.preload import PreloadedModules
from ftd.protocol.forkserver import Import

# With it, `torch.cuda.is_available()` asks NVML and leaves CUDA alone.
NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_SEEDS = "seeds or draws from Python's random stream"


class _Spy:
    """Calls `before` and then the function. Like a built-in, it never becomes a method."""

    def __init__(self, function: Callable[..., Any], before: Callable[..., None]) -> None:
        self._function, self.before = function, before

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.before(*arguments, **keywords)
        return self._function(*arguments, **keywords)


@contextmanager
def _replacing(owner: object, name: str, new: object) -> Iterator[None]:
    old = getattr(owner, name)
    setattr(owner, name, new)
    try:
        yield
    finally:
        if getattr(owner, name) is new:  # or else the module has patched it in its turn
            setattr(owner, name, old)


class ImportWatch:
    """Imports modules, and appends what they did to `batches`."""

    def __init__(
        self, base: PreloadedModules, is_own: Callable[[str], bool], serve: Callable[[], bool]
    ) -> None:
        """`serve` is called between modules, and says whether it had anything to do."""
        self.batches: list[Batch] = []
        self._base, self._is_own, self._serve = base, is_own, serve
        self._torch = base.module("torch")
        self._varying: Collection[str] = ()
        self._declined: Mapping[str, str] = {}
        self._loading: list[tuple[str, bool]] = []  # each module's name, and whether it is own
        self._is_watching = False
        self._own_spies = ExitStack()
        self._own_modules: list[Namespace] = []
        self._lazy: dict[int, tuple[Namespace, set[str]]] = {}  # with the names that each had
        self._streams: list[random.Random] = []  # seeded by the system
        self._entropy: set[int] = set()  # the same for NumPy
        self._folders: list[str] = []
        self._target = self.culprit = self._fault = ""

    def run(self, step: Import, varying: Collection[str], declined: Mapping[str, str]) -> str:
        """Returns why forks cannot share the module, or "". Otherwise raises what the import does.

        `varying` has the variables that are not known in advance.
        """
        self._varying, self._declined, self._target = varying, declined, step.target
        self.culprit = self._fault = ""
        try:
            with self._watching():
                importlib.import_module(step.module)
                if step.name:
                    __import__(step.module, fromlist=[step.name])  # sets off a lazy module
        except BaseException:
            if not self._fault:
                raise
        finally:
            self._link_lazy_attributes()
        return self._fault

    def _refuse(self, what: str, culprit: str = "") -> None:
        if not self._fault:
            self.culprit = culprit or self._loading[-1][0]
            self._fault = what if what.startswith(f"{self.culprit} ") else f"{self.culprit} {what}"
        raise Unsafe(self._fault)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            enter = stack.enter_context
            enter(internals.around_module_loads(self._around_load))
            enter(internals.watching_environ(self._on_read, self._on_sweep, self._on_write))
            enter(_replacing(random.Random, "seed", self._seeder()))
            enter(_replacing(tempfile, "mkdtemp", partial(self._make_folder, tempfile.mkdtemp)))
            # Stopped beforehand, as a context would take memory from the trainer on that GPU.
            cuda, name = self._base.module(internals.CUDA_START[0]), internals.CUDA_START[1]
            enter(_replacing(cuda, name, _Spy(getattr(cuda, name), self._on_cuda)))
            if seeds := self._base.module("numpy.random.bit_generator"):
                enter(_replacing(seeds, "randbits", partial(self._draw_entropy, seeds.randbits)))
            if contact := self._base.module("trainer_hooks.links.contact"):
                announce = partial(self._leave_to_trainers, contact.announce_hooks)
                enter(_replacing(contact, "announce_hooks", announce))
            sys.meta_path.insert(0, self)
            stack.callback(lambda: sys.meta_path.remove(self))
            yield

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if self._is_watching and path is None:
            self.batches[-1].sought.add(name)

    @contextmanager
    def _around_load(self, spec: ModuleSpec) -> Iterator[None]:
        with self._paused():
            if self._serve() and self._loading:
                self._state.descriptors = open_descriptors()  # an order may come with one
            if spec.name in self._declined:
                self._refuse(self._declined[spec.name], spec.name)
        is_own = spec.has_location and self._is_own(spec.origin or "")
        with ExitStack() as stack:
            if not self._loading:
                stack.enter_context(self._batch(spec.name))
            batch = self.batches[-1]
            if is_own:
                batch.files[spec.origin or ""] = file_signature(spec.origin or "")
            if isinstance(spec.loader, ExtensionFileLoader):
                batch.prefixes.update(native_prefixes(spec.name))
            self._loading.append((spec.name, is_own))
            self._watch(True)
            try:
                yield
                self._after_load(spec.name, is_own)
            finally:
                self._loading.pop()
                self._watch(bool(self._loading))

    def _watch(self, is_on: bool) -> None:
        """The user's own code is watched more closely than libraries, which expect forks."""
        self._is_watching = is_on
        self._own_spies.close()
        if not (is_on and self._loading[-1][1]):
            return
        self._own_spies.callback(self._check_stream, self._loading[-1][0], random.getstate())
        group = partial(self._forbid, "uses the process group")
        spies: list[tuple[object, str, Callable[..., None]]] = [
            *((owner, "open", self._on_open) for owner in (builtins, io)),
            (os, "getpid", self._on_getpid),
            *((*place, partial(self._forbid, "draws random bytes")) for place in internals.ENTROPY),
            *(
                (self._torch.distributed, name, group)
                for name in ("init_process_group", "is_initialized", "get_rank", "get_world_size")
            ),
        ]
        for owner, name, before in spies:
            owner = sys.modules[owner] if isinstance(owner, str) else owner
            spy = _Spy(getattr(owner, name), before)
            self._own_spies.enter_context(_replacing(owner, name, spy))
            # The module may keep the spy, by `from os import getpid`.
            self._own_spies.callback(setattr, spy, "before", partial(self._if_own, before))

    def _check_stream(self, module: str, before: tuple[Any, ...]) -> None:
        if random.getstate() != before and not self._fault:
            with suppress(Unsafe):  # `run` reports it all the same
                self._refuse(_SEEDS, module)

    def _if_own(self, before: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        if self._is_watching and self._loading[-1][1]:
            before(*arguments, **keywords)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        was_on = self._is_watching
        self._watch(False)
        try:
            yield
        finally:
            self._watch(was_on)

    def _forbid(self, what: str, *_: object, **__: object) -> None:
        self._refuse(what)

    def _on_cuda(self) -> None:
        if self._is_watching:
            self._refuse("starts CUDA")

    def _on_getpid(self) -> None:
        if self._is_own(internals.calling_file(__file__)):  # and not, say, `logging`
            self._refuse("reads its process id")

    def _on_open(self, file: Any, mode: str = "r", *_: object, **__: object) -> None:
        if isinstance(file, int) or (path := os.path.abspath(os.fsdecode(file))) == os.devnull:
            return
        if set(mode) & set("wax+"):
            self._refuse(f"writes to {path}")
        if not path.startswith(("/proc/", "/sys/", "/dev/")):
            self.batches[-1].files.setdefault(path, file_signature(path))

    def _on_read(self, variable: str) -> None:
        if not self._is_watching or variable == NVML_CHECK:
            return
        batch = self.batches[-1]
        if variable in (*ranks.RANK_VARIABLES.get(self._loading[-1][0], ()), *batch.written):
            return
        batch.read.add(variable)
        if variable in self._varying and batch.reads(variable):
            self._refuse(f"reads {variable}")

    def _on_sweep(self) -> None:
        if self._is_watching:
            name, is_own = self._loading[-1]
            if is_own:
                self._refuse("reads the whole environment")
            self.batches[-1].prefixes.add(f"{name.partition('.')[0].upper()}_")  # as fsspec does

    def _on_write(self, variable: str, value: str | None) -> None:
        if self._is_watching:
            self.batches[-1].written[variable] = value

    def _leave_to_trainers(self, function: Callable[[], None]) -> None:
        if self._is_watching:
            self.batches[-1].replays.append(function)
        else:
            function()

    def _seeder(self) -> Callable[..., None]:
        original = random.Random.seed

        def seed(stream: random.Random, a: Any = None, version: int = 2) -> None:
            with suppress(ValueError):
                self._streams.remove(stream)
            if a is None:
                self._if_own(partial(self._forbid, "makes a random stream"))
                self._streams.append(stream)
            original(stream, a, version)

        return seed

    def _draw_entropy(self, draw: Callable[[int], int], bits: int) -> int:
        self._if_own(partial(self._forbid, "makes a random stream"))
        self._entropy.add(entropy := draw(bits))
        return entropy

    def _make_folder(self, make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._folders.append(folder := make(*arguments, **keywords))
        return folder

    def _after_load(self, name: str, is_own: bool) -> None:
        found, replays = namespace(sys.modules.get(name)), self.batches[-1].replays
        if name in ranks.RANK_VARIABLES and (holder := found.get("rank_zero_only")):
            holder.rank = rank = ranks.UnknownRank()
            rank.on_use = partial(self._if_own, partial(self._forbid, "reads the rank"))
            replays.append(partial(ranks.set_rank, holder, ranks.RANK_VARIABLES[name]))
        if name in ranks.DEFERRING_LOGGERS:
            replays.append(partial(ranks.defer_to_root_logger, logging.getLogger(name)))
        if not is_own:
            return
        self._own_modules.append(found)
        default = self._torch.Generator().initial_seed()
        for value in found.values():
            if type(value) is ranks.UnknownRank:
                self._refuse("reads the rank")
            # A seed that a person chose is a small number.
            seed = value.initial_seed() if type(value) is self._torch.Generator else 0
            if seed >= 2**32 and seed != default:
                self._refuse("makes a random stream")

    @contextmanager
    def _batch(self, root: str) -> Iterator[None]:
        self._link_lazy_attributes()
        batch = Batch(root, dict(os.environ), self._target, sought={root.partition(".")[0]})
        self.batches.append(batch)
        self._state = ProcessState(self._torch, self._base.module("numpy.random"))
        known, libraries = set(sys.modules), self._base.hidden_libraries()
        if not self._lazy:
            self._note_lazy(sys.modules.copy())
        settings, stream = SharedSettings(), random.getstate()
        try:
            yield
        finally:
            batch.libraries = libraries - self._base.hidden_libraries()
            new = sys.modules.keys() - known
            self._note_lazy({name: sys.modules[name] for name in new})
            self._take_modules(batch, new - self._base.names)
            batch.replays += settings.replays()
            if not self._fault:
                self._check(batch, stream)

    def _take_modules(self, batch: Batch, names: set[str]) -> None:
        for name, module in sys.modules.copy().items():
            if name in names and name.partition(".")[0] not in sys.stdlib_module_names:
                batch.modules[name] = module
                package, _, child = name.rpartition(".")
                parent = namespace(sys.modules.get(package))
                if package not in names and parent.get(child) is module:
                    batch.links.append((parent, child, module))

    def _note_lazy(self, modules: Mapping[str, object]) -> None:
        for module in modules.values():
            found = namespace(module)
            is_lazy = "__getattr__" in found or hasattr(type(module), "__getattr__")
            if is_lazy and "__path__" in found:
                self._lazy[id(found)] = found, set(found)

    def _link_lazy_attributes(self) -> None:
        """A lazy package keeps what it has looked up, and would then import nothing."""
        for found, known in self._lazy.values() if self.batches else ():
            if len(found) != len(known):
                self.batches[-1].links += [(found, key, found[key]) for key in found.keys() - known]
                known.update(found)

    def _check(self, batch: Batch, stream: tuple[Any, ...]) -> None:
        if damage := self._state.damage():
            self._refuse(damage, batch.root)
        if any(map(os.path.exists, self._folders)):
            self._folders.clear()
            self._refuse("makes a temporary folder", batch.root)
        for variable in filter(batch.reads, sorted(self._varying)):
            self._refuse(f"may read {variable} in native code", batch.root)
        if (draws := count_draws(stream)) is None:
            self._refuse(_SEEDS, batch.root)
        if draws:
            batch.replays.append(partial(random.getrandbits, 32 * draws))
        batch.replays += [stream.seed for stream in self._streams]
        self._streams.clear()
        if self._entropy:
            kind = self._base.module("numpy.random").BitGenerator
            for bits in (each for each in gc.get_objects() if issubclass(type(each), kind)):
                if getattr(bits.seed_seq, "entropy", None) in [*self._entropy]:
                    batch.replays.append(partial(reseed, bits))
            self._entropy.clear()
        if batch.files:
            self._split_off_root(batch)

    def _split_off_root(self, batch: Batch) -> None:
        """The script may import one of the user's modules, change it, and then import the next."""
        batch.context = context(self._torch)
        own_globals = [(each, each.copy()) for each in self._own_modules]
        last = batch
        if batch.root in batch.modules and len(batch.modules) > 1:
            last = Batch(batch.root, dict(os.environ), batch.target, context=batch.context)
            last.read, last.prefixes = batch.read, batch.prefixes
            last.modules[batch.root] = batch.modules.pop(batch.root)
            self.batches.append(last)
        last.own_globals = own_globals
