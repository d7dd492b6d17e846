"""The production job and gossip, driven as `ftd.daemon.session` drives them."""

from typing import TYPE_CHECKING

from ftd.core.gossip.events import ProbeHost
from ftd.core.job import events
from ftd.core.job.events import Effect
from ftd.core.job.job import Job
from ftd.core.job.turns import Turns, origin
from ftd.core.membership.pacing import rest_after
from ftd.protocol.job.launcher import Received
from ftd.sim.clock import NEVER
from ftd.sim.gossip import Gossiper

if TYPE_CHECKING:
    from ftd.sim.host import Host

WAKE_S = 0.0005
# A coordinator's turn takes this long for each host. `benchmarks/scale.py` measures it.
TURN_S_PER_HOST = 10e-6


class Daemon:
    def __init__(self, host: "Host") -> None:
        self._host, self._cluster = host, host.cluster
        cluster = host.cluster
        now, uptime_s = cluster.now, cluster.now - host.started_at
        address = (host.name, 1024 + next(cluster.ports) % 60000)
        self.job = Job(host.invocation, host.view, host.facts, host.orders, address, now, uptime_s)
        self.started_at = now
        self._turns = Turns(self.job, now)
        self.gossip = Gossiper(cluster, cluster.gossipers, host, address, self._suspect)
        self._wake_at = NEVER
        self._rests_until = 0.0
        self.handle(events.DrainOrdered(host.drained, host.drained_now))

    def handle(self, event: events.Event) -> None:
        if not self.gossip.running:
            return
        if isinstance(event, Received) and event.message.gossip:
            self.gossip.meet(event.message.gossip)
        if self.job.handle(event, now := self._cluster.now):
            self._turns.heard(*origin(event), now)
            self._follow()

    def _suspect(self) -> None:
        self.handle(events.HostsSuspected(frozenset(self.gossip.doubted)))

    def _follow(self) -> None:
        at = max(self._turns.due, self._cluster.now + WAKE_S, self._rests_until)
        if at < self._wake_at:
            self._wake_at = at
            self._cluster.at(at, self._host, self._turn, (at,))

    def _turn(self, at: float) -> None:
        if at != self._wake_at or not self.gossip.running:
            return
        self._wake_at = NEVER
        job, now = self.job, self._cluster.now
        job.handle(events.HealthChecked(self._host.unfit, self._host.symptoms), now)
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
        self._follow()

    def _perform(self, effects: list[Effect]) -> None:
        for effect in effects:
            if not self.gossip.running:
                return
            if isinstance(effect, ProbeHost):
                self.gossip.handle(effect)
            else:
                self._host.perform(effect, self.handle)
