"""The file in which a host's health verdicts outlive the daemon and a reboot."""

import os
from pathlib import Path

import msgspec

from ftd.core.health.policy import STATE_FORMAT, HealthState
from ftd.durable import load_versioned, replace_durably

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def health_file_beside(state_file: str) -> str:
    return f"{state_file}.health"


def boot_id() -> str:
    try:
        return Path(BOOT_ID).read_text().strip()
    except OSError:
        return os.urandom(8).hex()  # so no baseline is carried over what may have been a reboot


def load_health_state(path: str) -> HealthState | None:
    return load_versioned(path, HealthState, STATE_FORMAT, "this host's health verdicts")


def save_health_state(path: str, state: HealthState) -> None:
    replace_durably(path, lambda: msgspec.json.encode(state))
