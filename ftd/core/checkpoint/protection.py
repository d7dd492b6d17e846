"""Describes in one line what protects a job's state, for its console and for `ftd status`."""

from ftd import text
from ftd.core.incidents import plural
from ftd.protocol.job.facts import Protection
from ftd.protocol.job.peers import Retention
from ftd.protocol.records import Settings


def describe_protection(
    protection: Protection | None, retention: Retention, settings: Settings
) -> str:
    """Returns the whole line, or "" until a trainer has reported on its state."""
    if protection is None:
        return ""
    safeguards = describe_safeguards(protection, retention, settings)
    return f"{text.size(protection.size)} of state per rank; {safeguards}"


def describe_safeguards(protection: Protection, retention: Retention, settings: Settings) -> str:
    """Says how often snapshots and checkpoints are taken, and whether rescue is on."""
    snapshots = f"snapshots within {100 * settings.snapshot_budget:g}% of the time"
    if protection.snapshot_every:
        snapshots = f"a snapshot every {plural(protection.snapshot_every, 'step')}"
    interval = settings.persist_interval
    every = text.duration(interval) if interval >= 10 else f"{interval:g} s"
    if protection.persist_every:
        every = plural(protection.persist_every, "step")
    return f"{snapshots}, a checkpoint every {every}; rescue is {_rescue(protection, retention)}"


def _rescue(protection: Protection, retention: Retention) -> str:
    if protection.no_rescue:
        return f"off, as {protection.no_rescue}"
    differing = retention.known_differences.differing
    if own := [s.entry for s in differing if s.kind in ("synced", "weights")]:
        return f"off for a lost rank, as each has its own {own[0]}"
    if own := [s.entry for s in differing if s.kind in ("values", "scripted")]:
        return f"on, unless a lost rank takes its own {own[0]} with it"
    if own := [s.entry for s in differing if s.kind == "buffers"]:
        return f"on, unless rank 0 is lost with the buffers of {own[0]}"
    return "on"
