"""What the parts of one simulated host share."""

from msgspec.structs import replace

from ftd.core.job.events import Event
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.launcher import Orders
from ftd.protocol.records import Member
from ftd.sim.clock import Process
from ftd.sim.daemon import SimDaemon
from ftd.sim.environment import Environment


class Machine(Process):
    """A `Host`, as its buffers, trainers and store client see it.

    As in the real launcher, they read the daemon's `orders`, and `tell` it new facts.
    """

    def __init__(self, cluster: Environment, member: Member) -> None:
        super().__init__(cluster, member.name)
        self.cluster, self.me = cluster, member
        self.view = cluster.ledger[-1]  # the newest record that it has seen
        self.facts, self.orders = HostFacts(master_port=29500), Orders()
        self.daemon: SimDaemon | None = None
        self.vanished = False
        self.slowdown = 1.0  # of its steps

    @property
    def reaches_store(self) -> bool:
        return not self.cluster.store_down and self.name not in self.cluster.without_store

    def emit(self, event: Event) -> None:
        """Passes an event to the daemon. It is lost if that is down."""
        if self.daemon:
            self.daemon.handle(event)

    def tell(self, **changes: object) -> None:
        """Changes the launcher's facts, and sends them to the daemon."""
        self.facts = replace(self.facts, **changes)
        self.emit(self.facts)
