"""Small files that have to outlive a power cut."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from ftd.errors import FtdError

Contents = TypeVar("Contents")

WRITE_TIMEOUT_S = 2
_writing = threading.Lock()  # a daemon that ends may find its last write still under way


class _Versioned(msgspec.Struct):
    format: int


def load_versioned(path: str, kind: type[Contents], newest: int, what: str) -> Contents | None:
    """None if there is no such file. `what` names what its removal would forget."""
    try:
        data = Path(path).read_bytes()
        if msgspec.json.decode(data, type=_Versioned).format > newest:
            raise FtdError(f"{path} was written by a newer ftd; upgrade, or remove it")
        return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FtdError(f"cannot read {path} ({error}); remove it to forget {what}") from None


def replace_durably(path: str, contents: Callable[[], bytes]) -> None:
    """Blocks. Calls `contents` when its turn has come, so that it can write the newest."""
    draft = Path(f"{path}.new")
    with _writing:
        with draft.open("wb") as file:
            file.write(contents())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    # A drain or a failed GPU is often followed by a power cycle.
    folder = os.open(draft.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def remove_for_good(*paths: str) -> None:
    """For a process that is ending: it keeps the lock, so that no late write brings one back."""
    _writing.acquire(timeout=WRITE_TIMEOUT_S)
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
