"""Safeguards that can be taken out, to show that the simulator notices."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest.mock import patch

from ftd.core.claims import Quorum
from ftd.protocol.records import Record
from ftd.sim.cluster import Cluster


def _overwrite(cluster: Cluster, seq: int, record: Record) -> bool:
    # The race to open the job stays fenced, or every run would end before its first fault.
    if seq < len(cluster.ledger) and getattr(record.body, "opens", None):
        return False
    cluster.put(seq, record)
    return True


WITHOUT: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "fencing": lambda: patch.object(Cluster, "create", _overwrite),
    "minority-wait": lambda: patch.object(Quorum, "permits", lambda *args, **options: True),
}
