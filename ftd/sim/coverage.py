"""Which kinds of record, of cause and of recovery a batch of runs has reached."""

from collections import Counter
from typing import get_args

from ftd.core.incidents import CAUSE_KINDS
from ftd.protocol.records import RECOVERY_PATHS, Body
from ftd.sim.cluster import Cluster

RECORD_KINDS = tuple(body.__name__.lower() for body in get_args(Body))


class KindCoverage:
    """Counts the runs that reached each kind. A run with many of a kind counts once."""

    def __init__(self) -> None:
        self.records, self.causes = Counter[str](), Counter[str]()
        self.paths = Counter[str]()  # with `--in-place`

    def add(self, cluster: Cluster) -> None:
        bodies = [record.body for record in cluster.records]
        self.records.update({type(body).__name__.lower() for body in bodies})
        self.causes.update({c.kind for body in bodies for c in getattr(body, "causes", ())})
        self.paths.update(cluster.state.paths.keys())

    def lines(self) -> list[str]:
        lines = []
        for what, kinds, runs in (
            ("records", RECORD_KINDS, self.records),
            ("causes", CAUSE_KINDS, self.causes),
            *[("paths", RECOVERY_PATHS, self.paths)] * bool(self.paths),
        ):
            reached = ", ".join(f"{kind} {runs[kind]}" for kind in kinds if runs[kind])
            lines.append(f"{what}, by runs that reached them: {reached}")
            if missed := [kind for kind in kinds if not runs[kind]]:
                lines.append(f"{what} never reached: {', '.join(missed)}")
        return lines
