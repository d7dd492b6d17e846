"""The production job and gossip, driven as `ftd.daemon.session` drives them."""

from typing import TYPE_CHECKING

from ftd.core.gossip.events import ProbeHost
from ftd.core.job.job import Effect, Job, Suspect
from ftd.core.job.turns import Turns, origin
from ftd.core.membership.pacing import rest_after
from ftd.protocol.job.launcher import LauncherEvent, Received
from ftd.protocol.job.progress import Progress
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
        self.job = Job(host.invocation, host.view, host.facts, host.orders, now, uptime_s)
        self.started_at = now
        self._turns = Turns(self.job, now)
        address = (host.name, 1024 + next(cluster.ports) % 60000)
        self.gossip = Gossiper(cluster, cluster.gossipers, host, address, self.wake)
        self.job.gossip = address
        self.job.gossip_doubts(self.gossip.doubted)
        self.job.drain, self.job.drain_now = host.drained, host.drained_now
        self._wake_at = NEVER
        self._rests_until = 0.0
        self.wake()

    def handle(self, event: LauncherEvent) -> None:
        if not self.gossip.running:
            return
        if isinstance(event, Received) and event.message.gossip:
            self.gossip.meet(event.message.gossip)
        if self.job.handle(event, now := self._cluster.now):
            self._turns.heard(*origin(event), now)
            self._follow()

    def trainer_reported(self, generation: int, local_rank: int, progress: Progress) -> None:
        self.job.trainer_reported(generation, local_rank, progress, now := self._cluster.now)
        self._turns.heard(local_rank, progress, now)
        self._follow()

    def wake(self) -> None:
        self._turns.hurry()
        self._follow()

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
        job.health, job.symptoms = self._host.unfit, self._host.symptoms
        self._turns.begin(now)
        effects = job.step(now)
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
            if isinstance(effect, Suspect):
                self.gossip.handle(ProbeHost(effect.host))
            else:
                self._host.perform(effect, self.handle)
