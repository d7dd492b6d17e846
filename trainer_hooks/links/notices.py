"""Hands what a trainer has to say about its state to the launcher, which prints and records it."""

from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.records import Cause, CauseKind
from ftd.protocol.trainer import Notice
from ftd.text import encodable

MAX_NOTICES = 64
MAX_CHARACTERS = 2000


class NoticeSender:
    """A `Notify` that sends each text once. Until it is connected to a launcher it sends none."""

    def __init__(self) -> None:
        self._channel: BlockingChannel | None = None
        self._given: set[str] = set()

    def connect(self, channel: BlockingChannel) -> None:
        self._channel = channel

    def __call__(self, kind: CauseKind, text: str) -> None:
        if self._channel is not None and text not in self._given and len(self._given) < MAX_NOTICES:
            self._given.add(text)
            self._channel.try_send(Notice(Cause(kind, detail=encodable(text[:MAX_CHARACTERS]))))
