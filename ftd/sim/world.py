"""The process group of one generation: its collectives, and what its ranks can restore."""

from typing import TYPE_CHECKING

from ftd.protocol.job.facts import FailureKind
from ftd.protocol.records import Generation, Restore
from ftd.protocol.snapshots import Layout
from ftd.sim.clock import NEVER, Action
from ftd.sim.violation import DIGESTS, RESTORE, require

if TYPE_CHECKING:
    from ftd.sim.cluster import Cluster
    from ftd.sim.host import Host
    from ftd.sim.trainers import Trainers

RETRY_S = 0.1
WATCHDOG_S = 1.0  # until a survivor that aborts does so
SURVEY_S = 0.01  # ranks that load this close together find the same files
STORE_IS_DOWN: tuple[FailureKind, str] = ("host", "the store is down")  # a restore waits it out


class World:
    def __init__(self, cluster: "Cluster", generation: Generation) -> None:
        self.cluster, self.generation = cluster, generation
        self.trainers: dict[str, Trainers] = {}
        self.reached, self.stepped_at = generation.start_step, -NEVER
        self.step_s = 0.0  # of the slowest host, in the last step
        self.hurried = False  # a drain would not wait for a boundary, so it was no planned change
        self.ranks, self.size = generation.ranks(), generation.world_size
        hosts = [cluster.launchers[member.nonce] for member in generation.members]
        self.neighbours = dict(zip(hosts, hosts[1:] + hosts[:1], strict=True))
        self.ended: list[Host] = []  # whose trainers have closed their connections
        self._names = {member.name for member in generation.members}
        self._waiting: dict[Trainers, Action] = {}
        self._paused: list[Trainers] = []
        self._watching = False
        self._surveyed_at = -NEVER
        self._survey: tuple[bool, set[int], bool] = (False, set(), False)

    def join(self, trainers: "Trainers", then: Action) -> None:
        """Enters a collective."""
        self._waiting[trainers] = then
        if self._release() or self._notices_loss(trainers):
            return
        if not self._watching:
            self._watching = True
            self.cluster.later(RETRY_S, self._watch)

    def has(self, trainers: "Trainers") -> bool:
        return trainers in self._waiting

    def leave(self, trainers: "Trainers") -> None:
        self._waiting.pop(trainers, None)

    def _watch(self) -> None:
        if not self._release() and self.ended:
            for trainers in [t for t in self._waiting if not t.host.frozen]:
                self._notices_loss(trainers)
        self._watching = bool(self._waiting)
        if self._watching:
            self.cluster.later(RETRY_S, self._watch)

    def _release(self) -> bool:
        names = self._names
        if len(self._waiting) < len(names):
            return False
        # Each host must run once all have arrived, though not all at the same moment.
        self._paused = [t for t in self._paused or self._waiting if t.host.frozen]
        if self._paused:
            return False
        if any(c.data and names & c.sources and names & c.targets for c in self.cluster.cuts):
            return False
        waiting, self._waiting = self._waiting, {}
        self.step_s = max(trainers.own_s for trainers in waiting)
        for trainers, then in waiting.items():
            trainers.later(self.cluster.delay(), then)
        return True

    def _notices_loss(self, trainers: "Trainers") -> bool:
        reaction = self.cluster.script.survivors
        if reaction == "block" or trainers.stopping:
            return False
        if not any(self.cluster.carries_data(trainers.host, peer) for peer in self.ended):
            return False
        if reaction == "abort":
            self.leave(trainers)
            trainers.later(WATCHDOG_S, lambda: trainers.fail("abort", "killed by SIGABRT"))
        else:
            trainers.fail("follow_on", "Connection closed by peer")
        return True

    def fetch(self, trainers: "Trainers") -> tuple[FailureKind, str] | None:
        """Why these trainers cannot load the restore point, if they cannot."""
        restore, cluster = self.generation.restore, self.cluster
        if restore is None:
            return None
        if restore.layout is not None and self._is_in_memory(trainers, restore, restore.layout):
            return None
        if not restore.folder:
            return "follow_on", "the restore point is out of reach"
        if not trainers.host.store.works:
            return STORE_IS_DOWN
        if restore.folder in cluster.corrupt:
            return "corrupt", f"{restore.folder} does not match its digests"
        is_current = cluster.state.generation == self.generation.number
        is_there = restore.origin or restore.folder in cluster.folders
        require(is_there or not is_current, DIGESTS, f"{restore.folder} was pruned while in use")
        return None if is_there else ("corrupt", f"{restore.folder} is gone")

    def _is_in_memory(self, trainers: "Trainers", restore: Restore, layout: Layout) -> bool:
        cluster = self.cluster
        if cluster.cuts or cluster.now - self._surveyed_at > SURVEY_S:
            self._survey = self._survey_from(trainers.host, restore)
            self._surveyed_at = -NEVER if cluster.cuts else cluster.now
        shared, ranks, all_answer = self._survey
        needs_all = layout.sharded or layout.per_rank
        found = shared and (len(ranks) == layout.world_size or not needs_all)
        is_current = cluster.state.generation == self.generation.number
        if not found and not restore.folder and all_answer and is_current:
            require(False, RESTORE, f"{restore.snapshot} was never in memory, or was let go")
        return found

    def _survey_from(self, host: "Host", restore: Restore) -> tuple[bool, set[int], bool]:
        """Whether the shared files are in reach, which rank files are, and if all holders are."""
        shared, ranks, all_answer = False, set[int](), True
        for holder in restore.holders:
            peer = self.cluster.launchers[holder.nonce]
            if not peer.alive or peer.frozen or not self.cluster.carries_data(host, peer):
                all_answer = False
            elif holding := peer.buffers.holding(restore.snapshot):
                shared |= holding.shared
                ranks.update(holding.ranks)
        return shared, ranks, all_answer
