"""Hosts on their way out: those that were asked to leave, and those that have finished."""

from collections.abc import Sequence

from ftd.core.membership.roll_call import RollCall
from ftd.protocol.job.peers import Directive, Report
from ftd.protocol.records import Generation, Member

# These mean "end" to every script. Any other signal is a warning that the user chose.
_ENDING_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
SHUTDOWN_S = 15.0  # half of what Slurm and Kubernetes allow by default


def stop_signal(present: Sequence[Report]) -> str:
    """Returns the signal for trainers without hooks. All get the same, so they save together."""
    warnings = (report.facts.signal for report in present if report.facts.signal)
    return next((name for name in warnings if name not in _ENDING_SIGNALS), "SIGTERM")


def boundary_patience(leaving: Sequence[Report], flush_s: float) -> float:
    """How long hosts that must leave wait for a step boundary."""
    given = (r.facts.shutdown_timeout for r in leaving if r.facts.exiting)
    return min((seconds for seconds in given if seconds is not None), default=flush_s)


def start_up_patience(roll: RollCall, leaving: Sequence[Report]) -> float:
    """How long a planned change waits for start-up, which a kill may leave half done."""
    if all(report.facts.exiting for report in roll.present):
        return 0
    is_signalled = any(report.facts.exiting for report in leaving)
    return boundary_patience(leaving, SHUTDOWN_S if is_signalled else roll.pace.flush)


class Finishers:
    """The members whose trainers have done all their work. Losing one costs the job nothing.

    Directives carry them as one bit a member, so that the next coordinator knows them too.
    """

    def __init__(self, generation: Generation, directive: Directive | None = None) -> None:
        self._number = generation.number
        self._places = {member.nonce: place for place, member in enumerate(generation.members)}
        self._bits = 0
        self.adopt(directive)

    def __contains__(self, member: Member) -> bool:
        place = self._places.get(member.nonce)
        return place is not None and bool(self._bits >> place & 1)

    @property
    def everybody(self) -> bool:
        return self._bits.bit_count() == len(self._places)

    def encode(self) -> bytes:
        return self._bits.to_bytes((self._bits.bit_length() + 7) // 8)

    def adopt(self, directive: Directive | None) -> None:
        if directive is not None and directive.generation == self._number:
            self._bits |= int.from_bytes(directive.finished)

    def update(self, roll: RollCall) -> None:
        """Adds the members that are done.

        Until the last state is committed, a host that holds part of it is still needed, so none is
        added.
        """
        newest = [checkpoint.snapshot for checkpoint in roll.view.state.checkpoints[-1:]]
        has_snapshots = roll.hooked and not roll.own_checkpoints
        if has_snapshots and not any(s.final and s.generation == self._number for s in newest):
            return
        for report in roll.present:
            if report.facts.is_done(self._number):
                self._bits |= 1 << self._places[report.member.nonce]
