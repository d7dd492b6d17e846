"""The file in which quarantine outlives the daemon and a reboot."""

import os
from pathlib import Path

import msgspec

from ftd.core.health.policy import MEMORY_FORMAT, Memory
from ftd.durable import replace_durably
from ftd.errors import FtdError

BOOT_ID = "/proc/sys/kernel/random/boot_id"


class _Versioned(msgspec.Struct):
    format: int


def health_file_beside(state_file: str) -> str:
    return f"{state_file}.health"


def boot_id() -> str:
    try:
        return Path(BOOT_ID).read_text().strip()
    except OSError:
        return os.urandom(8).hex()  # so no baseline is carried over what may have been a reboot


def load_memory(path: str) -> Memory | None:
    try:
        data = Path(path).read_bytes()
        if msgspec.json.decode(data, type=_Versioned).format > MEMORY_FORMAT:
            raise FtdError(f"{path} was written by a newer ftd; upgrade, or remove it")
        return msgspec.json.decode(data, type=Memory)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FtdError(
            f"cannot read {path} ({error}); remove it to forget this host's health verdicts"
        ) from None


def save_memory(path: str, memory: Memory) -> None:
    replace_durably(path, lambda: msgspec.json.encode(memory))
