"""A job's hosts, network and store in virtual time. It checks the invariants as it runs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from itertools import count, pairwise
from typing import Any, Self

from ftd.core.incidents import Incident, all_incidents
from ftd.core.ledger import extend
from ftd.protocol.job.launcher import StartFrom
from ftd.protocol.records import (
    Address,
    Claim,
    Created,
    Generation,
    JobState,
    Member,
    Noticed,
    Record,
    Settings,
)
from ftd.sim.gossip import Gossiper, settle
from ftd.sim.host import Host
from ftd.sim.invariants import Invariants
from ftd.sim.network import Cut, Network
from ftd.sim.trainers import Script
from ftd.sim.world import World

# Up to this many hosts meet through their job, as private daemons do. More are a standing pool.
SMALL = 32
DESCRIBED = 12


class Cluster(Network):
    def __init__(
        self,
        names: Collection[str] = "",
        nnodes: tuple[int, int] = (2, 4),
        *,
        script: Script | None = None,
        seed: int = 0,
        nproc: int = 1,
        **settings: Any,
    ) -> None:
        super().__init__(seed)
        self.script, self.nproc = script or Script(), nproc
        self.settings = Settings(nnodes=nnodes, **settings)
        self.hosts: dict[str, Host] = {}  # the newest of each name
        self.launchers: dict[str, Host] = {}  # by nonce
        self.worlds: dict[int, World] = {}
        self.gossipers: dict[Address, Gossiper] = {}
        self.ports = count()
        self.invariants = Invariants(self)
        # Called for each step that a generation finishes, and for each new record.
        self.on_step: Callable[[], None] = lambda: None
        self.on_record: Callable[[Record], None] = lambda record: None

        # What the store holds. A folder or manifest has the digest of each file.
        self.ledger = [extend(None, Created("uuid", "job"), "", "", 0)]
        self.folders: dict[str, dict[str, bytes]] = {}
        self.manifests: dict[str, dict[str, bytes]] = {}
        self.claims: dict[int, dict[str, Claim]] = {}
        self.heartbeat: bytes | None = None
        self.store_requests = Counter[str]()

        # How it behaves
        self.store_s, self.upload_s = 0.005, 0.1
        self.store_down = self.store_full = False
        self.without_store: set[str] = set()
        self.corrupt: set[str] = set()
        self.lost_replies = 0.0  # the chance that a record lands, and its writer gets an error
        self.late_writes = 0.0  # or that it lands only after the error

        for name in names:
            self.add(name)
        if len(names) > SMALL:
            settle(list(self.gossipers.values()))

    @classmethod
    def training(
        cls,
        names: Collection[str] = "abcd",
        nnodes: tuple[int, int] = (2, 4),
        until_step: int = 6,
        **options: Any,
    ) -> Self:
        cluster = cls(names, nnodes, **options)
        within = 10 + cluster.script.start_s + until_step * max(1, cluster.script.step_s)
        cluster.run_until(lambda: cluster.step >= until_step, within)
        return cluster

    def add(
        self,
        name: str,
        *,
        warm_s: float = 0.3,
        node_rank: int | None = None,
        settings: Settings | None = None,
        start_from: StartFrom | None = None,
    ) -> Host:
        nonce = f"{name}#{len(self.launchers)}"
        member = Member(name, nonce, (name, len(self.launchers)), self.nproc, node_rank)
        host = Host(self, member, settings or self.settings, warm_s, start_from)
        self.hosts[name] = self.launchers[nonce] = host
        return host

    def __getitem__(self, name: str) -> Host:
        return self.hosts[name]

    def partition(self, side: Iterable[str], data: bool = True) -> tuple[Cut, Cut]:
        inside = self.hosts.keys() & set(side)
        outside = self.hosts.keys() - inside
        return self.sever(inside, outside, data), self.sever(outside, inside, data)

    # Time

    def run_until(self, condition: Callable[[], object], within: float) -> None:
        if not self.reaches(condition, within):
            raise AssertionError(f"not within {within} s\n{self.describe()}")

    def trains_on(self, names: Iterable[str], within: float) -> None:
        """Runs until exactly these hosts finish a further step together."""
        wanted, before = sorted(names), (self.state.generation, self.step)
        self.run_until(
            lambda: (
                (self.state.generation, self.step) != before
                and self.generation
                and self.step > self.generation.start_step
                and sorted(self.members) == wanted
            ),
            within,
        )

    def exits(self, within: float) -> set[int]:
        """Runs until no launcher is left. Returns the exit codes of those that were not killed."""
        self.run_until(lambda: not any(host.alive for host in self.launchers.values()), within)
        return {host.exit.code for host in self.hosts.values() if host.exit}

    # The store

    def create(self, seq: int, record: Record) -> bool:
        """Create-if-absent, which is all that fences a stale writer."""
        if seq < len(self.ledger):
            return False
        self.put(seq, record)
        return True

    def put(self, seq: int, record: Record) -> None:
        self.ledger.append(self.invariants.check_record(seq, record))
        if isinstance(record.body, Generation):
            self.worlds[record.body.number] = World(self, record.body)
        self.on_record(record)

    def upload(self, folder: str, files: dict[str, bytes]) -> None:
        self.store_requests["upload"] += len(files)
        self.folders.setdefault(folder, {}).update(files)
        self.invariants.check_files(folder)

    def delete(self, folders: Iterable[str]) -> None:
        for folder in folders:
            if self.folders.pop(folder, None) is not None:
                self.invariants.check_files(folder)

    # What happened

    @property
    def state(self) -> JobState:
        return self.ledger[-1].head.state

    @property
    def generation(self) -> Generation | None:
        return self.ledger[-1].generation

    @property
    def members(self) -> list[str]:
        return [member.name for member in self.generation.members] if self.generation else []

    @property
    def step(self) -> int:
        return self.worlds[self.state.generation].reached if self.worlds else 0

    @property
    def saved_steps(self) -> list[int]:
        return [checkpoint.snapshot.step for checkpoint in self.state.checkpoints]

    @property
    def steps_lost(self) -> int:
        """By the trainers' own count, not the ledger's."""
        pairs = pairwise(self.worlds.values())
        return sum(old.reached - new.generation.start_step for old, new in pairs)

    def bodies(self, kind: Any) -> list[Any]:
        return [view.head.body for view in self.ledger if isinstance(view.head.body, kind)]

    @property
    def attempts(self) -> list[Generation]:
        return [generation for generation in self.bodies(Generation) if generation.training]

    @property
    def causes(self) -> list[tuple[str, str]]:
        """Kind and host of each cause after the job first formed."""
        bodies = [v.head.body for v in self.ledger if not isinstance(v.head.body, Noticed)]
        found = [(c.kind, c.host) for body in bodies for c in getattr(body, "causes", ())]
        return [cause for cause in found if cause[0] not in ("opened", "formed")]

    @property
    def incidents(self) -> list[Incident]:
        return all_incidents(view.head for view in self.ledger)

    def describe(self) -> str:
        records = [view.head for view in self.ledger[-DESCRIBED:]]
        lines = [f"{record.time:8.3f} {record.author} {record.body}" for record in records]
        for host in list(self.hosts.values())[:DESCRIBED]:
            lines.append(f"{host.me.nonce} alive={host.alive} {host.exit or host.orders}")
            if job := host.job:
                lines += [f"    {host.facts}", f"    {job.local.progress} {job.directive}"]
        return "\n".join(
            [*(line[:1000] for line in lines), f"now {self.now:.3f}, step {self.step}"]
        )
