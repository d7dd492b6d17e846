"""How a drain or a join is to be made, while the job still trains.

Training goes on while a host that the change needs does the script's set-up.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ftd.core.coordinator.in_place.resumption import keeps_state
from ftd.core.coordinator.in_place.seating import Seating, Wait, choose_seating
from ftd.core.coordinator.in_place.survivors import NO_FITNESS, Survivors
from ftd.core.timing import ConditionTimer
from ftd.protocol.job.peers import Report
from ftd.protocol.records import Member


class Outlook(NamedTuple):
    """By default, any change is a restart."""

    parks: bool = False  # a change is due, and is made in place
    flushes: bool = True
    waits: bool = False  # it is put off, and the job trains on
    needed: tuple[Member, ...] = ()  # the hosts that have yet to finish their set-up
    note: str = ""
    why_restart: str = ""


def look_ahead(
    survivors: Survivors, leaving: Sequence[Report], waiting: ConditionTimer, now: float
) -> Outlook:
    """`waiting` times how long the change has been put off."""
    outlook = _outlook(survivors, leaving)
    waiting.update(outlook.waits, now)
    if waiting.elapsed(now) > (limit_s := survivors.roll.pace.flush):
        why = Wait(outlook.needed).too_long(limit_s) if outlook.needed else NO_FITNESS
        return Outlook(why_restart=why)
    return outlook


def _outlook(survivors: Survivors, leaving: Sequence[Report]) -> Outlook:
    roll = survivors.roll
    members = len(roll.generation.members)
    is_whole = len(roll.present) == members
    if not leaving and not (roll.spares and is_whole and len(roll.next_members()) > members):
        return Outlook()
    why, fitness = survivors.objection, survivors.fitness
    if fitness is None and why in ("", NO_FITNESS):
        return Outlook(waits=not leaving, why_restart=NO_FITNESS)
    if why or fitness is None or not is_whole:
        return Outlook(why_restart=why)
    seating = choose_seating(survivors, fitness, roll.suspects, admits=True, grows=not leaving)
    if isinstance(seating, Seating):
        keeps = keeps_state(survivors, fitness, seating, alike=True)
        return Outlook(parks=True, flushes=bool(seating.joiners) or not keeps)
    if isinstance(seating, str):
        return Outlook(why_restart=seating)
    # A host that got a signal may be killed soon, so its state is saved now.
    if any(report.facts.exiting for report in leaving):
        return Outlook(parks=True, needed=seating.hosts)
    note = f"training goes on while {seating.whom} does the script's set-up, to join in place"
    return Outlook(waits=True, needed=seating.hosts, note=note)
