"""Works out which changes of ranks this process can follow, for the coordinator."""

import sys
from collections.abc import Sequence

import xxhash
from msgspec.structs import replace

from ftd.protocol.consistency import KnownDifferences
from ftd.protocol.job.in_place import Fitness
from trainer_hooks.data_source import DataSource
from trainer_hooks.in_place.wrappers.wrappers import Wrappers
from trainer_hooks.loop.owner import LoopOwner
from trainer_hooks.loop.parking.process import Prepared
from trainer_hooks.state import Snapshotter

NO_ATTEMPT = "the script has no `with run.attempt():` around the work of its steps"


class FitnessWatch:
    """Surveys what the script has built, once, and adds what its loop shows as it runs."""

    def __init__(
        self,
        process: Prepared,
        wrappers: Wrappers,
        snapshotter: Snapshotter,
        loaders: Sequence[DataSource],
    ) -> None:
        self.owner: LoopOwner | None = None  # unless the loop is the script's own
        self.has_attempted = self.has_read_rank = False
        self.surveyed: Fitness | None = None
        self._process, self._wrappers = process, wrappers
        self._snapshotter, self._loaders = snapshotter, loaders

    def survey(self) -> Fitness:
        """Call it at a boundary. It is slow."""
        obstacle = self._process.world.obstacle or ("" if self.owner else _accelerate_obstacle())
        self.surveyed = Fitness(obstacle) if obstacle else self._of_what_is_built()
        return self.surveyed

    def _of_what_is_built(self) -> Fitness:
        survey, entries = self._wrappers.survey(), self._snapshotter.inventory.entries
        geometry = self._process.world.geometry(survey.sharded)
        # A script may derive its batch from the size of the world that it was set up in.
        batches = [getattr(loader, "global_batch", None) for loader in self._loaders]
        built = geometry.fingerprint, survey.fingerprint, batches, [e.name for e in entries]
        return Fitness(
            obstacle=survey.obstacle or self._snapshotter.no_undo,
            no_joins=self._process.set_up.no_joins,
            block=geometry.block,
            resizes=geometry.resizes,
            pinned=geometry.pinned,
            per_rank=any(entry.per_rank for entry in entries),
            scripted=any(entry.is_scripted for entry in entries),
            fingerprint=xxhash.xxh32_intdigest(repr(built).encode()),
            rank_0_stays=self.owner.rank_0_stays if self.owner else "",
        )

    def current(self, known: KnownDifferences | None) -> Fitness | None:
        """Returns None until there has been a survey."""
        if (surveyed := self.surveyed) is None:
            return None
        obstacle = surveyed.obstacle or self._process.world.obstacle or self._snapshotter.no_undo
        obstacle = obstacle or NO_ATTEMPT * (not self.has_attempted)
        obstacle = obstacle or (known.own_weights if known else "")
        follows_rank = self.has_read_rank and not surveyed.rank_0_stays
        return replace(surveyed, obstacle=obstacle, follows_rank=follows_rank)


def _accelerate_obstacle() -> str:
    """Returns why a loop of the script's own cannot follow, if it has made an `Accelerator`."""
    if (state := sys.modules.get("accelerate.state")) is None or not state.is_initialized():
        return ""
    return (
        "the script has an Accelerator, whose gathers and prepared loaders keep the rank and the "
        "size of the set-up"
    )
