"""Keeps the ranks' digests key by key, for when the coordinator has to name what differs."""

import msgspec

from ftd.protocol.consistency import KeyDigests
from ftd.protocol.job.facts import Audit
from ftd.protocol.snapshots import SnapshotId

SNAPSHOTS_KEPT = 8  # more than have slots, as the question may come after a slot was recycled


class KeyDigestCache:
    """The digests of the last few snapshots, left encoded as they are seldom read."""

    def __init__(self) -> None:
        self._encoded: dict[SnapshotId, list[bytes]] = {}

    def add(self, snapshot: SnapshotId, key_digests: bytes) -> None:
        if key_digests:
            self._encoded.setdefault(snapshot, []).append(key_digests)
        if len(self._encoded) > SNAPSHOTS_KEPT:
            del self._encoded[next(iter(self._encoded))]

    def answer(self, audit: Audit | None, ranks: range) -> tuple[KeyDigests, ...]:
        """Returns the digests that the audit asks for, of this host's `ranks`."""
        if audit is None:
            return ()
        wanted = {(d.section, rank) for d in audit.differences for rank in d.ranks if rank in ranks}
        return tuple(
            table
            for encoded in (self._encoded.get(audit.snapshot, ()) if wanted else ())
            for table in msgspec.msgpack.decode(encoded, type=list[KeyDigests])
            if (table.section, table.rank) in wanted
        )
