"""What a simulated job's script does, and how long it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ftd.protocol.consistency import Section
from ftd.sim.clock import NEVER

if TYPE_CHECKING:
    from ftd.sim.trainers import Trainers


@dataclass
class Script:
    steps: int = 10**6
    start_s: float = 0.1
    step_s: float = 0.25
    snapshot_every: int | None = None
    persist_every: int | None = None
    sharded: bool = False
    per_rank: bool = False
    rescue: bool = True
    hooked: bool = True
    nonfinite_from: float = NEVER
    epilogue_s: float = 0.05  # from leaving the block to the exit
    jitter: float = 0  # of a step's time, as the deviation of its logarithm
    works: bool = False  # whether start-up and `extra_s` show as work, as compiling would
    extra_s: "Callable[[Trainers], float]" = lambda trainers: 0  # added to the coming step
    phase: "Callable[[Trainers], str]" = lambda trainers: ""  # that `extra_s` is declared as
    hangs: "Callable[[Trainers], bool]" = lambda trainers: False
    crashes_on_import: "Callable[[Trainers], bool]" = lambda trainers: False
    crashes: "Callable[[Trainers], bool]" = lambda trainers: False
    stops: "Callable[[Trainers], bool]" = lambda trainers: False
    breaks: "Callable[[Trainers], bool]" = lambda trainers: False
    skips_snapshot: "Callable[[Trainers], bool]" = lambda trainers: False
    fingerprint: "Callable[[Trainers], str]" = lambda trainers: "model"  # of its keys and shapes
    # What a host's ranks hold, by section, in words. The same words stand for equal contents.
    holds: "Callable[[Trainers], dict[Section, str]]" = lambda trainers: {}
    aborts: "Callable[[Trainers], bool]" = lambda trainers: False  # if it crashes, by SIGABRT
    crashes_late: "Callable[[Trainers], bool]" = lambda trainers: False  # after its optimizer
    lacks_data: "Callable[[Trainers], bool]" = lambda trainers: False  # and so raises an OSError
    extra_start_s: "Callable[[Trainers], float]" = lambda trainers: 0
    late_s: "Callable[[Trainers], float]" = lambda trainers: 0  # from optimizer to boundary
    survivors: Literal["raise", "block", "abort"] = "raise"  # in a collective with a dead peer
    exit_s: float = 0  # from the kill until the trainers are gone
    copy_s: float = 0  # that a snapshot blocks
    allocate_s: float = 0  # that a new slot takes
    replica_s: float = 0.01
    growth: int = 0  # bytes that each step adds to the state
