"""An ejected host's way back: a wait, and then a quick check of the host."""

from ftd.core import timing
from ftd.core.job.spare import Cooldown
from ftd.core.timing import Pace
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.peers import HealthVerdict
from ftd.protocol.records import Ejection, View

# Kinds of ejection. Those for bad health are left out, as the health policy has its own waits.
_NEEDS_COOLDOWN = ("straggler", "hung_again", "corrupted")


class Readmission:
    """Starts the cooldown of an ejected host, and has its launcher check the hardware.

    The host offers to rejoin only when no check is `pending`, and a failed check keeps it out.
    """

    def __init__(self, host: str, number: int) -> None:
        self.number = number  # of the last check that the launcher was asked for
        self.pending = False
        self.verdict: HealthVerdict | None = None  # from a failed check
        self._host = host
        self._ejection: Ejection | None = None
        self._checked_while_cooling: bool | None = None
        self._answered_at: float | None = None

    def update(
        self,
        view: View,
        facts: HostFacts,
        unfit: HealthVerdict | None,
        cooldown: Cooldown,
        now: float,
    ) -> None:
        ejected = view.generation.detector_state.ejected if view.generation else ()
        ejection = next((entry for entry in ejected if entry.host == self._host), None)
        if ejection != self._ejection:
            self._ejection, self._checked_while_cooling = ejection, None
            if ejection is not None and ejection.kind in _NEEDS_COOLDOWN:
                pace = Pace(restart_s=view.state.restart_s)
                cooldown.strike(pace.cooldown(timing.EJECTION_COOLDOWN_S), now)
        if ejection is None or unfit is not None:
            self.pending, self.verdict, self._checked_while_cooling = False, None, None
            return
        # A job below its minimum may want the host early, so it is checked then too.
        cooling = now < cooldown.until
        retry = (
            self._answered_at is not None and now - self._answered_at > timing.HEALTH_CHECK_RETRY_S
        )
        if cooling != self._checked_while_cooling or (self.verdict and retry):
            self.number += 1
            self._checked_while_cooling, self._answered_at = cooling, None
        health_check = facts.health_check
        self.pending = health_check is None or health_check.number != self.number
        if health_check is not None and not self.pending and self._answered_at is None:
            self._answered_at = now
            problem = health_check.problem and f"it failed its check: {health_check.problem}"
            self.verdict = HealthVerdict("failed", problem) if problem else None
