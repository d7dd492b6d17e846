"""What the benchmark of recovery in place runs, and which systems meet which faults."""

from typing import NamedTuple

import recovery_faults
from recovery_faults import Fault, kill_host
from recovery_jobs import IN_PLACE
from recovery_workload import LONG_SETUP_S


class Workload(NamedTuple):
    title: str
    options: dict  # of `new_job`


SYSTEMS = (IN_PLACE, "torchft", "torchrun")
WORKLOADS = {
    "setup": Workload(f"{LONG_SETUP_S} s set-up", {"setup_s": LONG_SETUP_S}),
    "compiled": Workload("torch.compile", {"compiles": True}),
}
# torchft's lighthouse is on no host, and so outlives rank 0's.
_KNOWN = recovery_faults.FAULTS | {"first": Fault("Rank 0's host killed", kill_host, victim=None)}
# In an order that seldom leaves too few hosts for the next.
_ORDER = ("slow", "hang", "trainer", "host", "first", "join", "frozen", "drain")
FAULTS = {name: _KNOWN[name] for name in _ORDER}


def is_compared(system: str, name: str) -> bool:
    """torchrun restarts for everything, so its quickest fault stands for the rest."""
    return {"torchrun": name == "host", "torchft": name != "drain"}.get(system, True)
