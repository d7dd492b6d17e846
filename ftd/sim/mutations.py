"""Safeguards that can be taken out, to show that the simulator notices."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from msgspec.structs import replace

from ftd.core.checkpoint import completion
from ftd.core.coordinator.coordinator import Coordinator
from ftd.core.coordinator.in_place import recovery, survivors
from ftd.core.detection import failure_blame
from ftd.core.detection.overdue import UnsavedWork
from ftd.core.membership.quorum import Quorum
from ftd.protocol.job.in_place import Parked
from ftd.protocol.records import Record
from ftd.sim.cluster import Cluster


def _overwrite(cluster: Cluster, seq: int, record: Record) -> bool:
    # The race to open the job stays fenced, or every run would end before its first fault.
    if seq < len(cluster.ledger) and getattr(record.body, "opens", None):
        return False
    cluster.put(seq, record)
    return True


def _void_by_the_clock() -> AbstractContextManager[object]:
    """Gives a snapshot up after 2 s, though a rank may yet reach its boundary."""
    return patch.multiple(completion, _is_only_copying=lambda *args: True, MAX_DOUBLINGS=0)


def _age_by_coordinator() -> AbstractContextManager[object]:
    begin = Coordinator.__init__

    def forget(coordinator: Coordinator, *args: Any) -> None:
        begin(coordinator, *args)
        coordinator._unsaved.memo = None

    return patch.object(Coordinator, "__init__", forget)


def _take_the_furthest() -> AbstractContextManager[object]:
    """Goes on from the step of the furthest rank, without letting the others finish it."""

    def furthest(parts: Sequence[Parked]) -> Parked:
        return replace(max(parts, key=lambda parked: parked.step or 0), in_doubt=False)

    return patch.object(survivors, "common_parked", furthest)


def _blame_only(
    is_evidence: Callable[[failure_blame.Fault], bool],
) -> Callable[[], AbstractContextManager[object]]:
    def find(*args: Any) -> failure_blame.Fault | None:
        fault = failure_blame.find_fault(*args)
        return fault if fault is None or is_evidence(fault) else fault._replace(hosts=())

    return lambda: patch("ftd.core.coordinator.next_generation.find_fault", find)


WITHOUT: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "fencing": lambda: patch.object(Cluster, "create", _overwrite),
    "minority-wait": lambda: patch.object(Quorum, "permits", lambda *args, **options: True),
    "waiting-for-late-ranks": _void_by_the_clock,
    "asking-for-snapshots": lambda: patch.object(
        completion.SnapshotRequest, "update", lambda *args: None
    ),
    "job-wide-age": _age_by_coordinator,
    "overdue-warning": lambda: patch.object(UnsavedWork, "update_warning", lambda *args: None),
    "blaming-aborts": _blame_only(lambda fault: fault.failure.kind != "abort"),
    "blaming-several": _blame_only(lambda fault: len(fault.hosts) == 1),
    # These two show only with `--in-place`.
    "settling-doubts": _take_the_furthest,
    "reloading": lambda: patch.object(recovery, "keeps_state", lambda *args: True),
}
