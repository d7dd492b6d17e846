"""Which snapshots a launcher keeps in its bounded slots, and how large a slot is made.

The launcher, the hooks and the simulator all call these.
"""

from collections.abc import Mapping

from ftd.protocol.job.peers import Retention
from ftd.protocol.snapshots import SnapshotId

SLOTS = 3  # complete, filling, uploading
GROWTH_AHEAD = 16  # snapshots that a new slot has room for, at the rate last seen
MOST_HEADROOM = 1 / 16
SMALL_HEADROOM = 1 << 20


def newest(*snapshots: SnapshotId | None) -> SnapshotId | None:
    return max((snapshot for snapshot in snapshots if snapshot is not None), default=None)


def must_keep(snapshot: SnapshotId, retention: Retention, generation: int) -> bool:
    """Whether the snapshot is complete, is being uploaded, or may yet complete.

    A replica may be of a generation that its launcher has yet to see.
    """
    if snapshot in (retention.complete, retention.uploading):
        return True
    settled = newest(retention.complete, retention.void_through)
    return snapshot.generation >= generation and (settled is None or snapshot > settled)


def is_void(snapshot: SnapshotId, retention: Retention, generation: int) -> bool:
    """Whether it was given up, rather than outdated by a complete one."""
    is_newer = retention.complete is None or snapshot > retention.complete
    return (
        is_newer
        and snapshot.generation == generation
        and not must_keep(snapshot, retention, generation)
    )


def to_recycle(
    held: Mapping[SnapshotId, bool],
    retention: Retention,
    generation: int,
    training: bool,
    rescuing: bool,
) -> SnapshotId | None:
    """The snapshot that gives up its slot. `held` says of each whether it is a full copy.

    Once a host's trainers have stopped, any that it holds may be chosen as the restore point.
    """
    if not training:
        return None
    spent = [snapshot for snapshot in held if not must_keep(snapshot, retention, generation)]
    if rescuing and not spent:
        # Only replicated state is rescued, so the newest full copy here can stand alone.
        spared = (
            retention.uploading,
            newest(*(snapshot for snapshot, full in held.items() if full)),
        )
        spent = [snapshot for snapshot in held if snapshot not in spared]
    return min(spent, default=None)


def capacity(current: int, size: int, last_size: int) -> int:
    """Returns the size of the next slot. New slots are slow, so growing state gets headroom."""
    growth = max(size - last_size, 0) if last_size else 0
    if size + growth <= current:
        return current
    return size + min(GROWTH_AHEAD * growth, max(int(size * MOST_HEADROOM), SMALL_HEADROOM))
