"""How the report writes times and counts, and the phrases that it shares with the commands."""

import time

from ftd.protocol.records import Ended

MINUTE, HOUR, DAY = 60, 3600, 86400
RESTORED_FROM = {
    "memory": "restored from memory",
    "store": "restored from the store",
    "trainers": "with the state that the trainers hold",
    "script": "where the script began by itself",
}


def outcome(ended: Ended) -> str:
    """Says how a run ended, as in "failed: too many restarts" or "stopped by SIGTERM"."""
    separator = ": " if ended.outcome == "failed" else " "
    return f"{ended.outcome}{separator}{ended.reason}" if ended.reason else ended.outcome


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def elapsed(seconds: float) -> str:
    """Formats a length of time, more precisely than `ftd.text.duration`."""
    if seconds < 99.95:
        return f"{seconds:.2f} s" if 0 < seconds < 0.995 else f"{seconds:.1f} s"
    whole = round(seconds)
    if whole < HOUR:
        return f"{whole // MINUTE} min {whole % MINUTE} s"
    if whole < 2 * DAY:
        return f"{whole // HOUR} h {whole % HOUR // MINUTE} min"
    return f"{whole // DAY} d {whole % DAY // HOUR} h"


def count_of(count: int, noun: str) -> str:
    """Formats a count with thousands separators, as in "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
