"""Safeguards that can be taken out, to show that the simulator notices."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from ftd.core import culprits, snapshots
from ftd.core.claims import Quorum
from ftd.core.coordinator import Coordinator
from ftd.core.overdue import Unsaved
from ftd.protocol.records import Record
from ftd.sim.cluster import Cluster


def _overwrite(cluster: Cluster, seq: int, record: Record) -> bool:
    # The race to open the job stays fenced, or every run would end before its first fault.
    if seq < len(cluster.ledger) and getattr(record.body, "opens", None):
        return False
    cluster.put(seq, record)
    return True


@contextmanager
def _void_by_the_clock() -> Iterator[None]:
    """A snapshot is given up after 2 s, though a rank may yet reach its boundary."""
    with (
        patch.object(snapshots, "_is_only_copying", lambda *args: True),
        patch.object(snapshots, "MAX_DOUBLINGS", 0),
    ):
        yield


def _age_by_coordinator() -> AbstractContextManager[object]:
    begin = Coordinator.__init__

    def forget(coordinator: Coordinator, *args: Any) -> None:
        begin(coordinator, *args)
        coordinator._unsaved.memo = None

    return patch.object(Coordinator, "__init__", forget)


def _blame_only(
    is_evidence: Callable[[culprits.Fault], bool],
) -> Callable[[], AbstractContextManager[object]]:
    def find(*args: Any) -> culprits.Fault | None:
        fault = culprits.find_fault(*args)
        return fault if fault is None or is_evidence(fault) else fault._replace(hosts=())

    return lambda: patch("ftd.core.succession.find_fault", find)


WITHOUT: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "fencing": lambda: patch.object(Cluster, "create", _overwrite),
    "minority-wait": lambda: patch.object(Quorum, "permits", lambda *args, **options: True),
    "waiting-for-late-ranks": _void_by_the_clock,
    "asking-for-snapshots": lambda: patch.object(
        snapshots.SnapshotRequest, "update", lambda *args: None
    ),
    "job-wide-age": _age_by_coordinator,
    "overdue-warning": lambda: patch.object(Unsaved, "judge", lambda *args: None),
    "blaming-aborts": _blame_only(lambda fault: fault.failure.kind != "abort"),
    "blaming-several": _blame_only(lambda fault: len(fault.hosts) == 1),
}
