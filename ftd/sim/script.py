"""What a simulated job's script does, and how long it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from ftd.protocol.consistency import Section
from ftd.protocol.job.in_place import Fitness
from ftd.protocol.records import Generation
from ftd.sim.clock import NEVER

Blocking = Literal["collective", "synchronize", "launch", "extension"]


class Ranks(Protocol):
    """What a script's callbacks can tell of the host's trainers that call them."""

    name: str  # of the host
    ranks: tuple[int, ...]
    step: int
    generation: Generation


@dataclass
class OwnCheckpoints:
    """How a script that calls `heartbeat()` saves and resumes."""

    step: int = 0  # of its newest checkpoint
    every: int | None = None  # steps between those that it saves unasked
    stride: int = 1  # steps between heartbeats
    save_s: float = 0.5
    save_works: bool = True  # whether its save shows as work
    together: bool = True  # all ranks save, and end with a collective; otherwise only the first
    obeys: bool = True  # saves and exits when it is told to
    resumes: bool = True


@dataclass
class Script:
    """Constants hold for every host. A callback answers for one host, at its present step."""

    steps: int = 10**6
    start_s: float = 0.1
    step_s: float = 0.25
    snapshot_every: int | None = None
    persist_every: int | None = None
    sharded: bool = False
    per_rank: bool = False
    rescue: bool = True
    hooked: bool = True  # whether it uses `trainer_hooks`
    own: OwnCheckpoints | None = None  # if it calls `heartbeat()` in place of `supervise()`
    nonfinite_from: float = NEVER  # the first step whose state has a NaN
    epilogue_s: float = 0.05  # from leaving the block to the exit
    jitter: float = 0  # of a step's time, as the deviation of its logarithm
    works: bool = False  # whether start-up and `extra_s` show as work, as compiling would
    extra_s: Callable[[Ranks], float] = lambda trainers: 0  # added to the coming step
    phase: Callable[[Ranks], str] = lambda trainers: ""  # that `extra_s` is declared as
    hangs: Callable[[Ranks], bool] = lambda trainers: False
    crashes_on_import: Callable[[Ranks], bool] = lambda trainers: False
    crashes: Callable[[Ranks], bool] = lambda trainers: False
    stops: Callable[[Ranks], bool] = lambda trainers: False  # asks all ranks to stop
    breaks: Callable[[Ranks], bool] = lambda trainers: False  # out of its loop
    skips_snapshot: Callable[[Ranks], bool] = lambda trainers: False
    fingerprint: Callable[[Ranks], str] = lambda trainers: "model"  # of its keys and shapes
    # What a host's ranks hold, by section, in words. The same words stand for equal contents.
    holds: Callable[[Ranks], dict[Section, str]] = lambda trainers: {}
    aborts: Callable[[Ranks], bool] = lambda trainers: False  # if it crashes, by SIGABRT
    crashes_late: Callable[[Ranks], bool] = lambda trainers: False  # after its optimizer
    lacks_data: Callable[[Ranks], bool] = lambda trainers: False  # and so raises an OSError
    extra_start_s: Callable[[Ranks], float] = lambda trainers: 0
    late_s: Callable[[Ranks], float] = lambda trainers: 0  # from optimizer to boundary
    # Where they block while a collective is stuck. On CUDA that is a synchronisation, or a launch
    # that keeps the GIL: of a kind that ftd knows, or else in an extension.
    blocks_in: Callable[[Ranks], Blocking] = lambda trainers: "collective"
    runs_ahead: Callable[[Ranks], int] = lambda trainers: 0  # collectives begun past the stuck one
    survivors: Literal["raise", "block", "abort"] = "raise"  # in a collective with a dead peer
    exit_s: float = 0  # from the kill until the trainers are gone
    copy_s: float = 0  # that a snapshot blocks
    allocate_s: float = 0  # that a new slot takes
    replica_s: float = 0.01
    growth: int = 0  # bytes that each step adds to the state
    # With `--in-place`:
    block: int = 0  # ranks that share one sharded copy, as under HSDP; 0 if all do
    fitness: Callable[[Ranks], Fitness] = lambda trainers: Fitness(follows_rank=True)
    attempts: Callable[[Ranks], bool] = lambda trainers: True  # the step is in `run.attempt()`
    misses_commit: Callable[[Ranks], bool] = lambda trainers: False  # which others may pass
    is_spoilt: Callable[[Ranks], bool] = lambda trainers: False  # by a step that it has to leave
    digest: Callable[[Ranks], int] = lambda trainers: 0  # of its small values
    earliest: Callable[[Ranks], int] = lambda trainers: 0  # the first step of its present loop
