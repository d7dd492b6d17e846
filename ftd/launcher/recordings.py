"""Keeps the trainers' recordings of their set-up, which a spare plays back to set up alone."""

from msgspec import Struct


class FetchRecording(Struct, frozen=True, tag=True):
    """Asks another launcher for a recording. Answered by its bytes, or by None."""

    since: int
    local_rank: int


class Recordings:
    """Holds those of the newest set-up. `since` is the generation that did it."""

    def __init__(self) -> None:
        self._since = -1
        self._by_rank: dict[int, bytes] = {}

    def add(self, since: int, local_rank: int, data: bytes) -> None:
        if since != self._since:
            self._since, self._by_rank = since, {}
        self._by_rank[local_rank] = data

    def answer(self, fetch: FetchRecording) -> bytes | None:
        """Returns that local rank's, or the last one's if this host has fewer ranks."""
        if fetch.since != self._since:
            return None
        return self._by_rank.get(fetch.local_rank, self._by_rank[max(self._by_rank)])
