"""What a seed stands for: a script's habits, its hosts, and what befalls them."""

import random
from dataclasses import dataclass

from tests.exactness.habits import EPOCH_STEPS, STEPS, Habits, draw_habits, pick

LAYOUTS = {2: [(2,), (1, 1)], 3: [(2, 1), (1, 2), (1, 1, 1)]}
DEATHS = ("crash", "replace", "spare", "lose")


@dataclass(frozen=True)
class Plan:
    """The fault is one of these, or empty:

    crash     the rank kills itself
    replace   its host is killed, and then another starts
    spare     its host is killed while another waits
    lose      its host is killed, and the job shrinks
    leave     its host gets SIGTERM, and the job shrinks
    join      a host joins, and the job grows
    rerun     all hosts get SIGTERM, and the job is run again on `later_hosts`
    """

    habits: Habits
    hosts: tuple[int, ...]  # the ranks on each
    fault: str = ""
    rank: int = 0
    step: int = 0
    point: str = "step"  # "update" is after the optimizer, or "validation"
    later_hosts: tuple[int, ...] = ()

    @property
    def first_size(self):
        return sum(self.hosts)

    @property
    def last_size(self):
        if self.fault == "rerun":
            return sum(self.later_hosts)
        return self.first_size + {"lose": -1, "leave": -1, "join": 1}.get(self.fault, 0)

    @property
    def resized(self):
        return self.first_size != self.last_size

    @property
    def host(self):
        """The index of the host that has the chosen rank."""
        return self._host_of(self.rank)

    def _host_of(self, rank):
        return [index for index, ranks in enumerate(self.hosts) for _ in range(ranks)][rank]

    @property
    def dead_ranks(self):
        if self.fault not in DEATHS:
            return []
        if self.fault == "crash":
            return [self.rank]
        return [rank for rank in range(self.first_size) if self._host_of(rank) == self.host]

    def __str__(self):
        layouts = filter(None, (self.hosts, self.later_hosts))
        hosts = " then ".join("+".join(map(str, layout)) for layout in layouts)
        fault = f"{self.fault} at rank {self.rank}, {self.point} {self.step}"
        return f"{hosts}; {fault if self.fault else 'no fault'}; {self.habits}"


def draw_plan(seed):
    dice = random.Random(seed)
    fault = pick(dice, none=2, crash=7, replace=2, spare=2, lose=2, leave=1, join=2, rerun=5)
    size = {"lose": 3, "leave": 3, "join": 2}.get(fault) or dice.choice((2, 2, 3))
    hosts = (1, 1) if size == 2 and fault in ("replace", "spare") else dice.choice(LAYOUTS[size])
    later_hosts = dice.choice(LAYOUTS[dice.choice((size, size, 5 - size))]) * (fault == "rerun")
    shrinks = fault in ("lose", "leave")
    ranks_host_size = [ranks for ranks in hosts for _ in range(ranks)]
    rank = dice.choice([rank for rank in range(size) if ranks_host_size[rank] == 1 or not shrinks])
    point = dice.choice(("step", "update", "validation"))
    # A planned change needs steps left over to take effect in.
    last = STEPS if fault in DEATHS else STEPS - EPOCH_STEPS
    first, stride = (EPOCH_STEPS - 1, EPOCH_STEPS) if point == "validation" else (1, 1)
    step = dice.randrange(first, last, stride)
    resized = shrinks or fault == "join" or sum(later_hosts) not in (0, size)
    habits = draw_habits(dice, resized)
    if fault == "none":
        return Plan(habits, hosts)
    return Plan(habits, hosts, fault, rank, step, point, later_hosts)
