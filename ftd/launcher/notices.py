"""The trainers' notices about their state, each shown once on the console and in the history."""

from collections import deque
from collections.abc import Callable

from ftd.core.incidents import as_notice
from ftd.core.ledger import is_noticed
from ftd.protocol.records import Cause, View

REMEMBERED = 64
AWAITING_RECORD = 8


class NoticeQueue:
    """Prints each new notice, and keeps reporting it to the daemon until the ledger has it."""

    def __init__(
        self, say: Callable[[str], None], report: Callable[[tuple[Cause, ...]], None]
    ) -> None:
        self._say, self._report = say, report
        self._said: deque[Cause] = deque(maxlen=REMEMBERED)
        self._unrecorded: tuple[Cause, ...] = ()

    def add(self, notice: Cause) -> None:
        if notice not in self._said:
            self._said.append(notice)
            self._say(as_notice(notice))
            self._unrecorded = (*self._unrecorded, notice)[-AWAITING_RECORD:]
            self._report(self._unrecorded)

    def on_view(self, view: View) -> None:
        left = tuple(notice for notice in self._unrecorded if not is_noticed(view.state, notice))
        if left != self._unrecorded:
            self._unrecorded = left
            self._report(left)
