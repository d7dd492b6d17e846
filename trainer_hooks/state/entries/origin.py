"""What made a snapshot: the script's arguments and code, and the state as the script built it."""

import os
import re
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from torch.optim import Optimizer
from xxhash import xxh3_64_hexdigest

from ftd.protocol.consistency import Section
from ftd.text import encodable
from trainer_hooks.state.entries.dicts import DictEntry
from trainer_hooks.state.entries.entry import Entry
from trainer_hooks.state.entries.modules import ModuleEntry
from trainer_hooks.state.entries.optimizers import OptimizerEntry, group_options, group_sizes
from trainer_hooks.state.entries.schedulers import Schedule, SchedulerEntry

MAX_FILES = 2000
MAX_SETTINGS = 256  # of an entry
FORM = "<form>"  # among an entry's settings: a digest of its parameter groups, or of what is frozen
_MAX_ITEMS = 16
_SECRET = re.compile(r"(^|[-_.])(token|secret|password|passwd|(api|access|secret)[-_]?key)$", re.I)

Settings = dict[str, str]


class Origin(Struct):
    """How a rank's script started. Each rank saves its own, and a restore hands it on."""

    launch: str = ""  # equal for runs that began with the same arguments
    started_at: float = 0
    arguments: list[str] = []
    code: dict[str, str] = {}  # digests of the script and its own modules, by path
    built: dict[str, Settings] = {}  # by entry, as of the script whose values are in force
    overridden: str = ""  # what the last restore said of them
    fresh: list[str] = []  # the --fresh keys that have acted
    differing: list[Section] = []
    # By generator:
    seeded: dict[str, int] = {}  # digests as the script had set them up
    started: dict[str, int] = {}  # and after the restore
    drawn: list[str] = []  # from, before that
    alike: dict[str, bool] = {}  # on all ranks, when there last were several
    schedules: dict[str, Schedule] = {}  # by entry

    def in_use(self, digests: dict[str, int]) -> list[str]:
        """The generators that training has drawn from, given their digests now."""
        return [
            g for g, digest in digests.items() if g in self.drawn or digest != self.started.get(g)
        ]


def script_arguments() -> list[str]:
    """Returns the script's arguments, without the value of an option like --hf-token.

    Checkpoints get passed around, so they must hold no secrets.
    """
    words, is_secret = [], False
    for word in sys.argv[1:]:
        name, equals, _ = word.partition("=")
        names_secret = bool(_SECRET.search(name))
        shown = f"{name}=..." if equals and names_secret else word
        words.append("..." if is_secret else encodable(shown))
        is_secret = names_secret and not equals and word.startswith("-")
    return words


def own_code(started_at: float) -> dict[str, str]:
    """Returns a digest of each loaded source file that is not installed, by path.

    A file that is newer than the process gets an empty one.
    """
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    ours = Path(__file__).parents[3]
    foreign = tuple(f"{p}/" for p in (*libraries, ours / "ftd", ours / "trainer_hooks"))
    # What torch generates, as when it compiles, is in modules of its own name.
    modules = [
        module for name, module in sys.modules.copy().items() if not name.startswith("torch.")
    ]
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    paths = {
        os.path.abspath(file)
        for file in files
        if isinstance(file, str) and file.endswith(".py") and "-packages/" not in file
    }
    code, folder = {}, _script_folder()
    for path in sorted(p for p in paths if not p.startswith(foreign))[:MAX_FILES]:
        with suppress(OSError):
            digest = "" if _is_newer(path, started_at) else _digest(path)
            code[encodable(path.removeprefix(f"{folder}/"))] = digest
    return code


def changed_files(code: dict[str, str], started_at: float) -> Iterator[str]:
    """Yields the files in a saved `own_code` that have changed since."""
    folder = _script_folder()
    for name, digest in code.items():
        path = os.path.join(folder, name)
        try:
            # One that is written anew at each start is the script's product, and not its code.
            if _digest(path) != digest and (digest or not _is_newer(path, started_at)):
                yield name
        except OSError:
            yield from [name] * bool(digest)


def _is_newer(path: str, started_at: float) -> bool:
    return 0 < started_at < os.path.getmtime(path) <= time.time()


def _script_folder() -> str:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.dirname(os.path.abspath(script)) if script else os.getcwd()


def _digest(path: str) -> str:
    return xxh3_64_hexdigest(Path(path).read_bytes())


def settings(entry: Entry) -> Settings:
    """The entry's hyper-parameters as text, read without calling any code of the script's."""
    if isinstance(entry, ModuleEntry):
        frozen = bytes(parameter.requires_grad for parameter in entry.obj.parameters())
        return {FORM: xxh3_64_hexdigest(frozen)}
    if isinstance(entry, OptimizerEntry):
        sizes = repr(group_sizes(entry.obj.param_groups))
        return {FORM: xxh3_64_hexdigest(sizes.encode()), **_options(entry.obj, "")}
    if isinstance(entry, DictEntry):
        named = list(entry.obj)[:MAX_SETTINGS]
        return {str(key): "" for key in named if str(key).isascii()} | _as_text(entry.obj.items())
    is_scheduler = isinstance(entry, SchedulerEntry)
    obj = entry.schedulers[0] if isinstance(entry, SchedulerEntry) else entry.obj
    attributes = getattr(obj, "__dict__", {}).items()
    found = _as_text((key, value) for key, value in attributes if not key.startswith("_"))
    for key, value in attributes if not is_scheduler else ():
        if isinstance(value, Optimizer):  # which the entry wraps
            found |= _options(value, f"{key}.")
    return found


def _options(optimizer: Optimizer, prefix: str) -> Settings:
    return _as_text(
        (f"{prefix}param_groups.{index}.{key}", _number(value))
        for index, group in enumerate(optimizer.param_groups)
        for key, value in group_options(group).items()
    )


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _as_text(items: Iterable[tuple[Any, Any]]) -> Settings:
    found: Settings = {}
    for _, (key, value) in zip(range(MAX_SETTINGS), items, strict=False):
        parts = value if isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS else [value]
        if all(part is None or isinstance(part, int | float | str) for part in parts):
            with suppress(ValueError):  # an integer too long to print
                found[encodable(str(key))] = ascii(value)[:80]
    return found
