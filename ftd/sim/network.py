"""Datagrams and streams between processes, with loss, delay and cuts."""

from collections import deque
from collections.abc import Iterable, Set
from dataclasses import dataclass
from random import Random
from typing import Any

from ftd.sim.clock import Action, Clock, Process

RETRANSMIT_S = 0.2  # Linux's shortest timeout, which doubles with each further loss
HELD = 16  # messages that a launcher queues for one peer
HARMLESS_DELAY_S = 0.5  # a longer one counts as a fault of both ends


@dataclass(eq=False)
class Cut:
    """Sources cannot call targets. Replies to calls made the other way still pass."""

    sources: Set[str]
    targets: Set[str]
    data: bool  # collectives and buffers are cut too


class Network(Clock):
    """Delivers a message by scheduling an action in its target. It has the faults of links."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.random = Random(seed)
        self.latency = 0.002
        self.loss = 0.0
        self.lag: dict[str, float] = {}  # added to all that a host sends or receives
        self.late_delivery = 0.0  # the chance that what a cut held up arrives once it is mended
        self.cuts: list[Cut] = []
        self.dropped_at: dict[tuple[str, str], float] = {}  # when a cut last stopped a message
        self._last_arrival: dict[tuple[Process, Process], float] = {}
        self._held: dict[tuple[Process, Process], deque[tuple[Action, tuple[Any, ...]]]] = {}

    def sever(self, sources: Iterable[str], targets: Iterable[str], data: bool) -> Cut:
        """Cuts every link from a source to a target, in that direction only."""
        self.cuts.append(Cut(frozenset(sources), frozenset(targets), data))
        return self.cuts[-1]

    def cut(self, source: str, target: str) -> Cut:
        return self.sever([source], [target], data=False)

    def mend(self, *cuts: Cut) -> None:
        """Removes cuts. Messages that they held up may then arrive, by `late_delivery`."""
        self.cuts = [cut for cut in self.cuts if cut not in cuts]
        for source, target in [ends for ends in self._held if self.carries(*ends)]:
            held = self._held.pop((source, target))
            if self.random.random() < self.late_delivery:
                for action, args in held:
                    self.reply(source, target, action, *args)

    def heal(self) -> None:
        self.mend(*self.cuts)

    def carries(self, source: Process, target: Process, transport: str = "tcp") -> bool:
        """Whether `source` can reach `target`. Tests override it to tell the transports apart."""
        for cut in self.cuts:
            if source.name in cut.sources and target.name in cut.targets:
                self.dropped_at[source.name, target.name] = self.now
                return False
        return True

    def carries_data(self, source: Process, target: Process) -> bool:
        """Whether collectives and snapshots can pass from `source` to `target`."""
        return not any(
            cut.data and source.name in cut.sources and target.name in cut.targets
            for cut in self.cuts
        )

    def delay(self) -> float:
        return self.latency * (0.5 + self.random.random())

    def _transit(self, source: Process, target: Process) -> float:
        if not self.lag:
            return self.delay()
        lag = self.lag.get(source.name, 0) + self.lag.get(target.name, 0)
        return self.delay() + lag * (0.5 + self.random.random())

    def datagram(self, source: Process, target: Process, action: Action, *args: object) -> None:
        if self.carries(source, target, "udp") and self.random.random() >= self.loss:
            self.at(self.now + self._transit(source, target), target, action, args)

    def stream(self, source: Process, target: Process, action: Action, *args: object) -> None:
        """Sends in order, over a connection that `source` makes."""
        if self.carries(source, target):
            self.reply(source, target, action, *args)
        elif self.late_delivery:
            self._held.setdefault((source, target), deque(maxlen=HELD)).append((action, args))

    def reply(self, source: Process, target: Process, action: Action, *args: object) -> None:
        """Sends over a connection that exists. A lost segment holds up all that follows it."""
        delay, timeout = self._transit(source, target), RETRANSMIT_S
        while self.loss and self.random.random() < self.loss:
            delay, timeout = delay + timeout, 2 * timeout
        if delay > HARMLESS_DELAY_S:
            source.trouble(delay)
            target.trouble(delay)
        ends = source, target
        when = self._last_arrival[ends] = max(self.now + delay, self._last_arrival.get(ends, 0))
        self.at(when, target, action, args)
