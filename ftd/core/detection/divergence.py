"""Replicas that disagree: a host that has corrupted its copy, or a script that lets them drift."""

from typing import Literal, NamedTuple

from ftd.core.detection.hang_blame import hosts_of
from ftd.core.membership.roll_call import RollCall
from ftd.protocol.records import DetectorState

# Hardware seldom fails again before the next agreement, and a script does so every time.
MAX_RETURNS = 2

_BY_THE_SCRIPT = "the script is the cause, as when it unfreezes a layer after DDP has wrapped it"


class Divergence(NamedTuple):
    """The verdict on replicas that differ."""

    action: Literal["go back", "accept", "fail"]
    why: str  # it is accepted, or the job fails
    hosts: tuple[str, ...]  # the minority, or without a majority all that take part
    ranks: tuple[int, ...]  # that differ from the largest set of equal ranks
    outvoted: bool
    witnesses: tuple[int, int]  # two ranks that differ


def judge_divergence(
    roll: RollCall, carried: DetectorState, equal: list[set[int]], excuse: str
) -> Divergence:
    """Decides whether to go back, to accept the difference as the script's doing, or to fail.

    `equal` are the sets of ranks that agree with each other. An `excuse` is a known reason to
    accept.
    """
    most, *others = sorted(equal, key=lambda ranks: (-len(ranks), min(ranks)))
    odd = set[int]().union(*others)
    everybody, minority = hosts_of(roll, most | odd), hosts_of(roll, odd)
    outvoted = 2 * len(minority) < len(everybody)
    hosts, returns = minority if outvoted else everybody, carried.divergences
    again = outvoted and not set(hosts).isdisjoint(carried.diverged_hosts)

    action: Literal["go back", "accept", "fail"] = "accept"
    if excuse:
        why = excuse
    elif len(equal) > 2 and len(equal) >= len(everybody) and not outvoted:
        why = "they all differ, as under local SGD"
    elif returns and outvoted and not again and carried.diverged_hosts:
        why = f"it has happened again on another host, so {_BY_THE_SCRIPT}"
    elif returns >= MAX_RETURNS and not again:
        why = f"going back {returns} times has not helped, so {_BY_THE_SCRIPT}"
    elif returns >= MAX_RETURNS:
        action = "fail"
        why = (
            f"going back {returns} times has not helped; replace host {hosts[0]}, or if the "
            "script lets this replica differ, give --corruption-action warn"
        )
    else:
        action, why = "go back", ""
    return Divergence(action, why, hosts, tuple(sorted(odd)), outvoted, (min(most), min(odd)))
