"""What the communicators of gloo, NCCL and the commit barrier have in common."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from trainer_hooks.in_place.collectives import Call
from trainer_hooks.in_place.internals.groups import GroupRequest
from trainer_hooks.in_place.layout import Ranks
from trainer_hooks.in_place.stores import Rendezvous
from trainer_hooks.in_place.works import Work


class Link(NamedTuple):
    """Whom a communicator connects, and how."""

    request: GroupRequest
    ranks: Ranks
    rank: int  # within the group
    store: Rendezvous
    fail: Callable[[str], None]  # aborts every communicator of this generation


class Communicator:
    """Serves one group for one generation. Side threads connect it, and free it once closed."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.backend: Any = None
        self.failure = ""  # why it is closed
        self.released = threading.Event()
        self._group: Any = None
        self._problem = ""  # why it could not connect
        self._ready = threading.Event()  # it has connected, or never will
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._live, name="ftd-group", daemon=True)
        self._thread.start()

    def await_peers(self) -> bool:
        """Returns whether it is connected. A failure to connect counts only from this call on."""
        if not self._ready.is_set():
            limit_s = self.link.request.timeout.total_seconds()
            if not self._ready.wait(limit_s):
                self._problem = f"timed out after {limit_s:g} s"
        if self._problem and not self.failure:
            self.fail(f"cannot connect: {self._problem}")
        return not self.failure

    def fail(self, reason: str) -> None:
        self.link.fail(reason)
        self.close(reason)

    def close(self, reason: str) -> None:
        """Makes every later collective fail, and begins to free it. It does not wait."""
        self.failure = self.failure or reason
        self._closed.set()
        self._ready.set()
        self.link.store.cut()

    def launch(self, call: Call, work: Work) -> None:
        """Begins a collective, and sees to it that `work` is ended."""
        raise NotImplementedError

    def fence(self) -> bool:
        """After `close`: frees the waiters. Returns whether no peer can write to a tensor now."""
        return True

    def finish(self) -> None:
        """Waits for the collectives that have begun."""

    def confirm(self) -> None:
        """At the end of a step's work: makes sure that what waiters were given is real."""

    def trim(self) -> None:
        """Once a step: frees the memory that it has not used since the last call."""

    @property
    def is_unconfirmed(self) -> bool:
        """Whether a waiter has gone on with a result that may not be real."""
        return False

    def _note_problem(self, error: Exception) -> None:
        self._problem = str(error).partition("\n")[0] or type(error).__name__

    def _live(self) -> None:
        raise NotImplementedError
