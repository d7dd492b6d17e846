"""Keeps a script to one of `supervise` and `heartbeat`, which disagree on who saves its state."""

from typing import Literal

Hook = Literal["supervise", "heartbeat"]
_claimed: list[Hook] = []


def claim(hook: Hook) -> None:
    """Notes that the script uses `hook`. Raises if it uses the other."""
    refuse_beside(hook)
    _claimed[:] = [hook]


def refuse_beside(hook: Hook) -> None:
    if _claimed and _claimed != [hook]:
        raise RuntimeError(
            "a script uses supervise() or heartbeat(), not both: supervise() already reports each "
            "step and saves the state, so remove heartbeat(), and mark long work with run.phase()"
        )


def release() -> None:
    _claimed.clear()
