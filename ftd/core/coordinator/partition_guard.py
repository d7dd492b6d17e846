"""Keeps a coordinator that is cut off with a minority from ejecting the majority."""

from ftd.core import timing
from ftd.core.detection.progress import LocalTrainers
from ftd.core.membership.liveness import Liveness
from ftd.core.membership.peers import LastReports
from ftd.core.membership.quorum import Quorum
from ftd.core.membership.roll_call import RollCall
from ftd.core.timing import ConditionTimer
from ftd.protocol.job.launcher import PostClaim


class PartitionGuard:
    """Runs a `Quorum` for as long as the members of one generation may be split."""

    def __init__(self, me: str, liveness: Liveness, local: LocalTrainers) -> None:
        self.quorum: Quorum | None = None
        self._me, self._liveness, self._local = me, liveness, local
        self._split = ConditionTimer()

    @property
    def has_rival(self) -> bool:
        return self.quorum is not None and self.quorum.has_rival

    def paused(self) -> None:
        self._split.reset()
        if self.quorum:
            self.quorum.restart_wait()

    def claims(
        self, roll: RollCall, heard: LastReports, deciding: bool, now: float
    ) -> list[PostClaim]:
        """Returns the claim to post, if one is due. `deciding` is whether it would eject hosts.

        It also claims when it has nothing to decide. Members that stop reporting in a stall may
        be following another coordinator, which must learn that this side is larger.
        """
        size, members = len(roll.present), len(roll.generation.members)
        stalled = self._local.is_stalled(now)
        self._split.update(stalled and size < members, now)
        if stalled and not deciding:
            # A member that answers pings stays present for a while, though it cannot call us.
            size = sum(now - heard[r.member.nonce][1] < timing.REPORT_STALE_S for r in roll.present)
        is_brief = self._split.elapsed(now) < timing.REPORT_STALE_S
        if is_brief and not deciding and size == len(roll.present):
            self.quorum = None
            return []
        self.quorum = self.quorum or Quorum(roll.generation.number, self._me, members, now)
        # Those who report, but cannot be reached, have yet to choose another coordinator.
        reporting = sum(
            now - heard[member.nonce][1]
            < min(self._liveness.silence(member, now) - timing.REFRESH_S, timing.REPORT_STALE_S)
            for member in roll.lost
            if member.nonce in heard
        )
        if reporting > size or not deciding:
            self.quorum.put_off()
        return self.quorum.post_claim(size, now)

    def permits(self, roll: RollCall) -> bool:
        """Whether the members that are present may go on without the lost ones."""
        all_refused = all(map(self._liveness.refused, roll.lost))
        return self.quorum is None or self.quorum.permits(len(roll.present), all_refused)

    def has_say(self, roll: RollCall) -> bool:
        """Like `permits`, but also right before this turn's `claims`."""
        if not roll.lost or 2 * len(roll.present) > len(roll.generation.members):
            return True
        return self.quorum is not None and self.permits(roll)
