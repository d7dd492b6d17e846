"""The back-off between a trainer's failure and the order to stop the others.

A first failure stops them at once. After a repeated one the coordinator waits, for two reasons: a
script that always fails must not spin, and whether the other hosts fail too is what tells a bad
script from a bad host.
"""

from ftd.core.coordinator.restart_policy import back_off
from ftd.core.membership.roll_call import RollCall

ECHO_AFTER_S = 0.5  # an abort this long after another failure follows from that one
START_UP_SKEW = 0.25  # the share of a start-up by which hosts may differ


class FailureWatch:
    """Notes when each host's trainers failed. It is true while any have."""

    def __init__(self) -> None:
        self._failed_at: dict[str, float] = {}  # by host name

    def __bool__(self) -> bool:
        return bool(self._failed_at)

    @property
    def late(self) -> set[str]:
        """The hosts that failed so long after the first that they may only be echoing it."""
        first = min(self._failed_at.values(), default=0)
        return {host for host, at in self._failed_at.items() if at - first > ECHO_AFTER_S}

    def update(self, roll: RollCall, now: float) -> None:
        self._failed_at = {
            report.member.name: self._failed_at.get(report.member.name, now)
            for report in roll.present
            if report.facts.generation == roll.generation.number
            and (report.facts.failure or report.facts.trainers == "stopped" or report.parking)
        }

    def has_waited(self, roll: RollCall, now: float) -> bool:
        """Whether a trainer has failed and the back-off is over."""
        if not self._failed_at:
            return False
        counts, waited_s = roll.generation.restart_counts, now - min(self._failed_at.values())
        repeats = bool(counts.streak) and not roll.progressed
        wait_s = back_off(counts) if repeats else 0
        is_known = any(suspect.host in self._failed_at for suspect in roll.suspects)
        if (repeats or is_known) and len(self._failed_at) < len(roll.present):
            starting = roll.reached == roll.generation.start_step and (roll.hooked or repeats)
            skew_s = START_UP_SKEW * (roll.idle_s - waited_s) if starting else 0
            wait_s = max(wait_s, roll.step_s, min(skew_s, roll.pace.flush))
        return waited_s >= wait_s
