"""One host's side of a recovery in place: the orders that outlive a coordinator."""

from ftd.core.detection.progress import LocalTrainers
from ftd.protocol.job.facts import Failure, HostFacts
from ftd.protocol.job.in_place import Park, StandBy
from ftd.protocol.job.launcher import Orders
from ftd.protocol.job.peers import Directive
from ftd.protocol.records import Member, View


class InPlaceOrders:
    """Keeps the orders to park and to stand by, and notes whether trainers parked unasked."""

    def __init__(self, me: Member, local: LocalTrainers, stand_by: StandBy | None) -> None:
        self._me, self._local, self._stand_by = me, local, stand_by
        self.begin()

    def begin(self) -> None:
        """Starts a generation."""
        self.park: Park | None = None
        self.parked_on: Failure | None = None

    @property
    def is_parking(self) -> bool:
        """Whether this host's trainers will finish no more steps in this generation."""
        return self.park is not None or self._local.first_parked is not None

    def notice_parked(self) -> None:
        """Takes a rank that parks before any order for one whose collective has failed."""
        if self.park is None and self.parked_on is None and (first := self._local.first_parked):
            rank, parked = first
            self.parked_on = Failure("follow_on", rank, parked.error or "a rank left its step")

    def obey(self, directive: Directive) -> None:
        self.park = directive.park or self.park

    def stand_by(
        self,
        view: View,
        facts: HostFacts,
        directive: Directive | None,
        orders: Orders,
        wants_out: bool,
    ) -> StandBy | None:
        """Returns the order that goes with `orders`. A set-up takes minutes, so it is kept."""
        order = self._stand_by = (directive and directive.stand_by) or self._stand_by
        generation = view.generation
        if order is None or generation is None:
            return None
        is_void = view.state.status != "open" or order.since != generation.set_up_in or wants_out
        if orders.trainers == "run":
            joins = generation.in_place and self._me.nonce in generation.in_place.joiners
            is_handed_over = facts.generation == generation.number and (
                facts.attached or facts.trainers != "running"
            )
            is_void |= not joins or is_handed_over
        if is_void:
            self._stand_by = None
        return self._stand_by
