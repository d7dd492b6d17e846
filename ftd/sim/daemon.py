"""The production job and gossip, driven as `ftd.daemon.session` drives them."""

from collections.abc import Callable

from ftd.core.gossip.events import ProbeHost
from ftd.core.job import events
from ftd.core.job.events import Effect
from ftd.core.job.job import Job
from ftd.core.job.turns import Turns, origin
from ftd.core.membership.pacing import rest_after
from ftd.protocol.gossip import Address
from ftd.protocol.job.launcher import Received
from ftd.sim.clock import Action, Process, Timer
from ftd.sim.environment import Environment
from ftd.sim.gossip import Gossiper

WAKE_S = 0.0005
# A coordinator's turn takes this long for each host. `benchmarks/scale.py` measures it.
TURN_S_PER_HOST = 10e-6


class SimDaemon:
    """Feeds a job its events, and gives it turns.

    `health` stands for the health monitor. `perform` is the launcher: it takes an order, and a
    function to answer through.
    """

    def __init__(
        self,
        cluster: Environment,
        host: Process,
        job: Job,
        address: Address,
        health: Callable[[], events.HealthChecked],
        perform: Action,
    ) -> None:
        self._cluster, self._host, self.job = cluster, host, job
        self._health, self._order_launcher = health, perform
        self._turns, self._timer = Turns(job, cluster.now), Timer(host, self._turn)
        self.gossip = Gossiper(cluster, cluster.gossipers, host, address, self._suspect)
        self._rests_until = 0.0

    def handle(self, event: events.Event) -> None:
        if not self.gossip.running:
            return
        if isinstance(event, Received) and event.message.gossip:
            self.gossip.meet(event.message.gossip)
        if self.job.handle(event, now := self._cluster.now):
            self._turns.heard(*origin(event), now)
            self._schedule_turn()

    def _suspect(self) -> None:
        self.handle(events.HostsSuspected(frozenset(self.gossip.suspected)))

    def _schedule_turn(self) -> None:
        self._timer.ring_by(max(self._turns.due, self._cluster.now + WAKE_S, self._rests_until))

    def _turn(self) -> None:
        if not self.gossip.running:
            return
        job, now = self.job, self._cluster.now
        job.handle(self._health(), now)
        self._turns.begin(now)
        effects = job.take_turn(now)
        if job.coordinator:
            hosts = len(job.peers.reports)
            worked = TURN_S_PER_HOST * hosts
            self._rests_until = now + worked + rest_after(worked, hosts)
            if effects:
                self._host.later(worked, self._perform, effects)
        else:
            self._perform(effects)
        self._turns.end(now)
        self._schedule_turn()

    def _perform(self, effects: list[Effect]) -> None:
        for effect in effects:
            if not self.gossip.running:
                return
            if isinstance(effect, ProbeHost):
                self.gossip.handle(effect)
            else:
                self._order_launcher(effect, self.handle)
