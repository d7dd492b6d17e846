"""Plans steps with the other ranks, as far ahead of training as the workers need."""

import math
from collections import deque
from itertools import chain
from typing import Any, NamedTuple

from trainer_hooks.data.streams.dealing import Dealer
from trainer_hooks.data.streams.epoch import Epoch
from trainer_hooks.data.streams.order import Place
from trainer_hooks.data.streams.pool import Pending
from trainer_hooks.data.streams.team import Team

_UNEVEN = 1.1  # times a rank's share of a step


class Step(NamedTuple):
    """One rank's part of a step, and the position after it."""

    collations: list[Pending]
    weights: list[float]
    after: Place

    def pairs(self) -> list[tuple[Any, float]]:
        batches = chain.from_iterable(pending.result() for pending in self.collations)
        return list(zip(batches, self.weights, strict=True))


class Pipeline:
    """The steps from a position on. Every rank of the group must make the same calls."""

    def __init__(self, team: Team, place: Place) -> None:
        self.share = team.share
        self.is_uneven = False  # whether some rank read much more than its share of a step
        self._team, self._settings = team, team.settings
        self._epoch, self._dealer = Epoch(self._team, place), Dealer(self._team)
        self._steps: deque[Step] = deque()
        self._depth = self._agree(place)
        for text in team.settings.source.remarks:
            team.voice.remark(text, text)

    def step(self, ahead: int = 0) -> Step | None:
        """Returns the current step or a later one, or None if its epoch has too few samples."""
        while len(self._steps) <= max(ahead, self._depth) and self._plan_step():
            pass
        return self._steps[ahead] if ahead < len(self._steps) else None

    def finish_step(self) -> Place:
        """Returns the position after the current step, which has been planned."""
        return self._steps.popleft().after

    def _agree(self, place: Place) -> int:
        """Checks that all ranks would plan the same steps. Returns how many to plan ahead."""
        settings, order = self._settings, self._settings.order
        own: dict[str, object] = {"streams": order.streams, "seed": order.seed}
        own |= {"shuffle": order.window, "global_batch": settings.global_batch}
        own |= {"micro_batch": settings.micro_batch, "drop_last": settings.drop_last}
        own |= {"epoch": place.epoch, "position": place.cursor, "fixed_shape": settings.fixed_shape}
        tasks = self._team.processes * (settings.options.get("prefetch_factor") or 2)
        told = self._team.peers.gather((own, math.ceil(tasks / self._dealer.tasks_a_step)))
        for rank, (other, _) in enumerate(told):
            for name, first in told[0][0].items():
                if other[name] != first:
                    raise ValueError(
                        f"ElasticStream has {name}={first} on rank 0 but {name}={other[name]} on "
                        f"rank {rank}: give all ranks the same, as it deals the samples out itself"
                    )
        return int(max(depth for _, depth in told))

    def _plan_step(self) -> bool:
        """Plans the next step and starts its collation. False if the epoch has none."""
        epoch, order, whole = self._epoch, self._settings.order, self._settings.global_batch
        # Looking so far past the step shows whether it is the epoch's last.
        least = whole if self._settings.drop_last else 1
        available = epoch.learn(epoch.cursor + whole + least) - epoch.cursor
        if not epoch.cursor and available < least:
            return False
        size, key = (
            min(whole, available),
            b"collate %d %d %d" % (order.seed, epoch.number, epoch.cursor),
        )
        samples, held, after = epoch.take(size)
        self.is_uneven = max(held) * len(held) > _UNEVEN * size
        collations, weights = self._dealer.deal(samples, held, key)
        if available - size < least:
            epoch.drop_rest()
            after = order.start_of(epoch.number + 1)
            self._epoch = Epoch(self._team, after)
        self._steps.append(Step(collations, weights, after))
        if self._team.processes:
            self._epoch.read_ahead(self._epoch.cursor + (self._depth + 1) * whole + least)
        elif self._epoch is epoch:  # the job may never reach the next
            epoch.read_ahead(epoch.cursor + least)
        return True
