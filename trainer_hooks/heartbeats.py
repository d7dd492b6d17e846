"""`heartbeat`, for a script that keeps its own checkpoints."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, SupportsInt

from ftd.protocol.signals import shield_loader_workers_early
from trainer_hooks.internals import get_frame
from trainer_hooks.links.contact import announce_hooks, find_contact
from trainer_hooks.loop.beating import Beating
from trainer_hooks.loop.claims import claim, refuse_beside

MAX_STEP = 1 << 62  # what a message can hold


class Heartbeat:
    """Tells ftd of the script's steps, and tells the script when to save and exit."""

    def __init__(self) -> None:
        self._beating: Beating | None = None
        self._pid: int | None = None  # of the first caller
        self._phases: list[str] = []

    def __call__(self, step: SupportsInt) -> bool:
        """Reports that `step` is about to begin. True means: save now, and then exit.

        Every rank must call it, with the same steps. It is True on all ranks at the same step,
        before a planned change of hosts, and never outside `ftd run`.
        """
        refuse_beside("heartbeat")
        number = _whole(step)
        if self._pid is None:
            self._pid = os.getpid()
            if contact := find_contact():
                claim("heartbeat")
                self._beating = Beating(contact, number, self._phases)
            elif os.environ.get("RANK", "0") == "0":
                warnings.warn(
                    "training unsupervised: heartbeat() is always False; start it with `ftd run`",
                    stacklevel=2,
                )
        # A forked child shares its parent's sockets.
        if self._beating is None or os.getpid() != self._pid:
            return False
        return self._beating.beat(number, get_frame(1))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Marks long work that is not a hang, such as an evaluation or a checkpoint's upload."""
        refuse_beside("heartbeat")
        beating = self._beating if os.getpid() == self._pid else None
        self._phases.append(str(name)[:80].encode(errors="replace").decode())
        try:
            with beating.untimed() if beating else nullcontext():
                yield
        finally:
            self._phases.pop()
            if self._beating and os.getpid() == self._pid:
                self._beating.report_stage()


heartbeat = Heartbeat()
_announced: set[int] = set()  # by these processes


def announce() -> None:
    """Prepares for the first heartbeat, as the script imports the function."""
    if os.getpid() not in _announced and find_contact():
        _announced.add(os.getpid())
        announce_hooks()
        shield_loader_workers_early()


def _whole(step: Any) -> int:
    """Returns a number, a NumPy scalar or a tensor of one element as an int."""
    if not isinstance(step, bool | str | bytes):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            value = step.item() if hasattr(step, "item") else step
            if (number := int(value)) == value and abs(number) < MAX_STEP:
                return number
    raise ValueError(f"heartbeat() needs the step as a whole number, not {step!r:.80}")
