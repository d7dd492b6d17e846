"""The cluster's key file: one key per line, in hex. The first signs, and all are accepted."""

import grp
import os
import pwd
import secrets
import stat
from contextlib import suppress
from pathlib import Path

from ftd.daemon.toml_file import read_text
from ftd.durable import write_atomically
from ftd.errors import FtdError
from ftd.protocol.sealing import KEY_BYTES

SERVICE_GROUP = "ftd"
# These comments tell the steps of a rotation apart, so that none is skipped or undone.
_NEXT, _PREVIOUS = "next", "previous"


def load_keys(path: str) -> list[bytes]:
    return [key for key, _ in _read(path)]


def permission_problem(path: str) -> str:
    """Says what is wrong with the file's mode, if anything."""
    with suppress(OSError):
        if os.stat(path).st_mode & (stat.S_IROTH | stat.S_IWOTH):
            return f"every user can read or change the cluster key; run `chmod o= {path}`"
    return ""


def service_access_problem(path: str) -> str:
    """Says so if the service cannot read the key. Unlike the caller, it is not root."""
    with suppress(OSError, KeyError):
        user, file = pwd.getpwnam(SERVICE_GROUP), os.stat(path)
        by_group = file.st_mode & stat.S_IRGRP and file.st_gid == user.pw_gid
        if not (by_group or file.st_uid == user.pw_uid or file.st_mode & stat.S_IROTH):
            fix = f"chgrp {SERVICE_GROUP} {path} && chmod 640 {path}"
            return f"the service cannot read the cluster key; run `{fix}`"
    return ""


def create_key(path: str) -> None:
    owner, mode = (-1, -1), 0o600
    if os.geteuid() == 0:
        with suppress(KeyError):
            owner, mode = (0, grp.getgrnam(SERVICE_GROUP).gr_gid), 0o640
    _write(path, [(secrets.token_bytes(KEY_BYTES), "")], owner, mode, overwrite=False)


def rotate(path: str, step: str) -> None:
    """`add`, `promote` and `retire` take [old] to [old, new], [new, old] and [new]."""
    (first, _), *rest = _read(path)
    due = "add" if not rest else "promote" if rest[0][1] == _NEXT else "retire"
    # Of keys that were added by hand, only their owner knows which is the newer.
    if step != due and not (rest and not rest[0][1] and step == "promote"):
        raise FtdError(f"the next step for {path} is `ftd config rotate {due}`, not {step}")
    keys = [(first, "")]
    if step == "add":
        keys.append((secrets.token_bytes(KEY_BYTES), _NEXT))
    elif step == "promote":
        keys = [(rest[0][0], ""), (first, _PREVIOUS), *rest[1:]]
    old = os.stat(path)
    mode = stat.S_IMODE(old.st_mode) & ~stat.S_IRWXO
    _write(os.path.realpath(path), keys, (old.st_uid, old.st_gid), mode, overwrite=True)


def _read(path: str) -> list[tuple[bytes, str]]:
    """Returns each key with the comment on its line."""
    try:
        lines = [line.partition("#") for line in read_text(path).splitlines()]
        keys = [(bytes.fromhex(k), note.strip()) for text, _, note in lines for k in text.split()]
    except OSError as error:
        absent = isinstance(error, FileNotFoundError)
        hint = "; copy it from another host, set key_file, or run `ftd config keygen`" * absent
        raise FtdError(f"cannot read the cluster key {path}: {error.strerror}{hint}") from None
    except ValueError:
        keys = []
    if not keys or any(len(key) != KEY_BYTES for key, _ in keys):
        raise FtdError(f"{path} must hold 64 hex digits per line; `ftd config keygen` makes them")
    return keys


def _write(
    path: str, keys: list[tuple[bytes, str]], owner: tuple[int, int], mode: int, overwrite: bool
) -> None:
    """Writes the file atomically, and at no moment open to other users."""
    text = "".join(f"{key.hex()}{note and f'  # {note}'}\n" for key, note in keys)
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(Path(path), permissions=0o600, overwrite=overwrite) as draft:
            draft.write(text.encode())
            os.fchown(draft.fileno(), *owner)
            os.fchmod(draft.fileno(), mode)
    except OSError as error:
        if isinstance(error, FileExistsError) and os.path.lexists(path):
            raise FtdError(f"{path} exists; `ftd config rotate` replaces a key in use") from None
        raise FtdError(f"cannot write {path}: {error.strerror}") from None
