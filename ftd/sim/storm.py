"""A seeded storm of faults, then calm, in which the job must finish."""

from collections.abc import Callable, Sequence
from random import Random

import msgspec
from xxhash import xxh3_64

from ftd.core.restarts import MAX_TRIES
from ftd.exit_codes import FINISHED
from ftd.protocol.job import Unfit
from ftd.sim.cluster import SMALL, Cluster
from ftd.sim.host import Host
from ftd.sim.trainers import Script
from ftd.sim.violation import HISTORY, RESUMES, require

PLANNED = ("drain", "signal")
FAULTS = (
    *PLANNED,
    *("kill", "vanish", "pause", "crash", "daemon"),
    *("hang", "slow", "unfit", "drain_now"),
    *("partition", "one_way", "cut", "loss", "delay"),
    *("outage", "no_store", "full", "lost_replies", "late_writes"),
)
PLANNED_ONLY = 0.05  # the share of storms
LAST_STEPS = 3
FINISH_WITHIN_S = 60.0
START_LIMIT_S = 600.0
EXIT_WITHIN_S = 15.0
INSPECTED = 8  # hosts whose memory is checked after each fault

Mend = Callable[[], object]


def host_names(count: int) -> list[str]:
    return [f"n{number}" for number in range(1, count + 1)]


def jostle(cluster: Cluster, seconds: int, loss: float, share: float, longest_s: float) -> int:
    """Loses packets, and each second pauses a share of the hosts. Returns how many paused."""
    random, pauses = cluster.random, 0
    ready_at = dict.fromkeys(cluster.hosts.values(), 0.0)  # so that two pauses never make one
    cluster.loss = loss
    for _ in range(seconds):
        for host, ready in ready_at.items():
            if random.random() < share and cluster.now >= ready:
                cluster.later(random.random(), host.pause, random.uniform(0, longest_s))
                ready_at[host], pauses = cluster.now + 2 + longest_s, pauses + 1
        cluster.run(1)
    cluster.loss = 0
    return pauses


class Storm:
    """Each fault is a method that strikes a host, and returns how to mend it."""

    def __init__(self, seed: int, hosts: int | None = None) -> None:
        self.random = random = Random(seed)
        drawn = random.randint(2, 5)  # drawn in any case, so that naming it replays the run
        self.names = host_names(hosts or drawn)
        # A few kinds, repeated, reach corners that all kinds at once would hide.
        self.faults = random.sample(FAULTS, random.choice([1, 2, 3, 5, 8, len(FAULTS)]))
        if random.random() < PLANNED_ONLY:
            self.faults = list(PLANNED)
        self._is_planned = set(self.faults) <= set(PLANNED)
        self.log: list[tuple[float, str]] = []
        count, large = len(self.names), len(self.names) > SMALL
        script = Script(
            step_s=random.choice([1, 2] if large else [0.2, 0.5, 1]),
            snapshot_every=random.choice([None, 1, 3, 1000]),
            persist_every=random.choice([None, 5]),
            sharded=random.random() < 0.3,
            per_rank=random.random() < 0.3,
            rescue=not self._is_planned and random.random() < 0.7,
        )
        most = count - random.randint(0, min(max(count - 2, 0), 3))
        multiple = 2 if most > 1 and random.random() < 0.2 else 1
        nnodes = (random.randint(1, most - most % multiple), most)
        self.cluster = cluster = Cluster(
            self.names,
            nnodes,
            script=script,
            seed=seed,
            nproc=8 if large else 1,
            keep_last=1,
            world_multiple=multiple,
        )
        cluster.latency = random.choice([0.001, 0.02])
        cluster.store_s = random.choice([0.002, 0.05])
        cluster.upload_s = random.choice([0.05, 2])
        cluster.late_delivery = 0.5
        self._failures = 0
        if random.random() < 0.3 and not large:
            script.steps = round(random.uniform(1, 8) / script.step_s)  # ends amid the faults

    def run(self) -> None:
        self.rage(self.faults)
        self.finish()
        if self._is_planned:
            lost = self.cluster.steps_lost
            require(lost == 0, HISTORY, f"drains and signals alone lost {lost} steps")

    def fingerprint(self) -> str:
        """Equal for two runs only if they went alike."""
        cluster = self.cluster
        records = [view.head for view in cluster.ledger]
        run = (records, cluster.now, cluster.events, cluster.random.random())
        return xxh3_64(msgspec.msgpack.encode(run)).hexdigest()

    def rage(self, faults: Sequence[str]) -> None:
        cluster, random, calm_at = self.cluster, self.random, 0.0
        cluster.run(random.uniform(0, 4))
        most, durations = 8, [0.3, 0.3, 0.3, 3, 3, 3, 8, 8, 24]
        if len(self.names) > SMALL:  # a virtual second then costs several real ones
            most, durations = 6, [0.3, 3, 8]
            cluster.reaches(lambda: cluster.step, within=FINISH_WITHIN_S)
        for _ in range(random.randint(2, most)):
            fault, host = random.choice(faults), self._victim()
            lasts = random.uniform(0, random.choice(durations))
            self.log.append((cluster.now, f"{fault} at {host.name} for {lasts:.3f} s"))
            cluster.later(lasts, getattr(self, fault)(host))
            calm_at = max(calm_at, cluster.now + lasts)
            self._bide()
            cluster.invariants.check_memory(host)
        cluster.run(max(calm_at - cluster.now, 0))
        self.log.append((cluster.now, "all is mended"))
        for name in cluster.members[:INSPECTED]:
            cluster.invariants.check_memory(cluster[name])

    def _bide(self) -> None:
        """Often until just after the next record, so that faults strike amid recoveries."""
        cluster, records = self.cluster, len(self.cluster.ledger)
        longest = self.random.choice([0.05, 0.5, 4, None])
        if longest is None:
            cluster.reaches(lambda: len(cluster.ledger) > records, within=4)
        cluster.run(self.random.uniform(0, longest or 4 * cluster.latency))

    def finish(self) -> None:
        cluster = self.cluster
        reached = max([0, *(world.reached for world in cluster.worlds.values())])
        cluster.script.steps = steps = min(cluster.script.steps, reached + LAST_STEPS)
        within = FINISH_WITHIN_S + steps * cluster.script.step_s  # all may have to be done again
        # A new daemon never hears from a rank that holds the GIL, and must take it to be starting.
        mute = [h for h in cluster.hosts.values() if h.trainers and h.trainers.holds_gil]
        if any(host.job and not host.job.local.progress for host in mute):
            within += START_LIMIT_S
        cluster.reaches(lambda: cluster.state.status in ("finished", "failed"), within)
        status = cluster.state.status
        require(status == "finished", RESUMES, f"the job is {status} at step {cluster.step}")
        require(cluster.saved_steps[-1] == steps, HISTORY, "the job finished at a wrong step")
        survivors = [host for host in cluster.hosts.values() if host.alive]
        deadline = cluster.now + EXIT_WITHIN_S
        for host in survivors:
            cluster.reaches(lambda: not host.alive, deadline - cluster.now)  # noqa: B023
            is_done = host.exit and (host.exit.code == FINISHED or host.facts.exiting)
            require(is_done, RESUMES, f"{host.name} did not exit 0 with the job: {host.exit}")

    def _victim(self) -> Host:
        """The first members matter most, and would seldom be drawn among thousands."""
        leaders = self.cluster.members[:2] if self.random.random() < 0.3 else []
        return self.cluster[self.random.choice(leaders or self.names)]

    def _side(self, host: Host) -> set[str]:
        size = self.random.choice([0, 1, len(self.names) // 2 - 1])
        return {host.name, *self.random.sample(self.names, max(size, 0))}

    def _restart(self, host: Host) -> None:
        if host.alive:
            self.cluster.later(0.5, self._restart, host)
        elif self.cluster[host.name] is host and self.cluster.state.status != "finished":
            host.vanished = False  # the machine is back, and refuses the old port
            self.cluster.add(host.name)

    def _set(self, condition: str, value: object) -> Mend:
        setattr(self.cluster, condition, value)
        return lambda: setattr(self.cluster, condition, 0)

    def kill(self, host: Host) -> Mend:
        host.kill()
        return lambda: self._restart(host)

    def vanish(self, host: Host) -> Mend:
        host.vanish()
        return lambda: self._restart(host)

    def signal(self, host: Host) -> Mend:
        host.signal()
        return lambda: self._restart(host)

    def drain(self, host: Host) -> Mend:
        host.later(0, host.drain)
        return lambda: host.later(0, host.drain, False)

    def drain_now(self, host: Host) -> Mend:
        host.later(0, host.drain, True, True)
        return lambda: host.later(0, host.drain, False)

    def pause(self, host: Host) -> Mend:
        host.freeze()
        return host.thaw

    def _may_fail(self) -> bool:
        """After any more failures of its script, the job would be right to give up."""
        self._failures += 1
        return self._failures < MAX_TRIES - 1

    def crash(self, host: Host) -> Mend:
        if self._may_fail():
            host.crash_trainer()
        return lambda: None

    def hang(self, host: Host) -> Mend:
        # A first step may take minutes, which would be most of the run's cost.
        if host.trainers and host.trainers.progress.stage == "step" and self._may_fail():
            host.hang(holding_gil=self.random.random() < 0.3)
        return lambda: None

    def slow(self, host: Host) -> Mend:
        host.slowdown = self.random.choice([1.3, 3])
        return lambda: setattr(host, "slowdown", 1)

    def unfit(self, host: Host) -> Mend:
        failed = self.random.random() < 0.5
        host.unfit = Unfit("failed" if failed else "degraded", "a GPU reports errors")
        return lambda: setattr(host, "unfit", None)

    def daemon(self, host: Host) -> Mend:
        host.later(0, host.kill_daemon)
        return lambda: host.later(0, host.start_daemon)

    def partition(self, host: Host) -> Mend:
        cuts = self.cluster.partition(self._side(host), data=self.random.random() < 0.7)
        return lambda: self.cluster.mend(*cuts)

    def one_way(self, host: Host) -> Mend:
        side = self._side(host)
        ends = [side, set(self.names) - side]
        self.random.shuffle(ends)
        cut = self.cluster.sever(ends[0], ends[1], data=self.random.random() < 0.5)
        return lambda: self.cluster.mend(cut)

    def cut(self, host: Host) -> Mend:
        others = {self.random.choice(self.names)} - {host.name}
        cut = self.cluster.sever([host.name], others, data=False)
        return lambda: self.cluster.mend(cut)

    def loss(self, host: Host) -> Mend:
        return self._set("loss", self.random.choice([0.05, 0.2]))

    def delay(self, host: Host) -> Mend:
        self.cluster.lag[host.name] = self.random.choice([0.1, 0.5, 2])
        return lambda: self.cluster.lag.pop(host.name, None)

    def outage(self, host: Host) -> Mend:
        return self._set("store_down", True)

    def full(self, host: Host) -> Mend:
        return self._set("store_full", True)

    def no_store(self, host: Host) -> Mend:
        self.cluster.without_store.add(host.name)
        return lambda: self.cluster.without_store.discard(host.name)

    def lost_replies(self, host: Host) -> Mend:
        return self._set("lost_replies", 0.5)

    def late_writes(self, host: Host) -> Mend:
        return self._set("late_writes", 0.5)
