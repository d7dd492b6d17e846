"""Brings what a trainer and Accelerate keep of the ranks up to date after a recovery in place."""

from typing import Any

from trainer_hooks.links.contact import find_contact
from trainer_hooks.loop.owner import LoopOwner
from trainer_hooks.run import Run
from trainer_hooks.transformers.internals import TrainerInternals

OWNER = LoopOwner(
    rank_0_stays="Transformers sets its loggers up on rank 0 alone",
    outside_attempt=(
        "the fault met an evaluation, a save or the end of an epoch, which Transformers cannot "
        "leave halfway"
    ),
    spoilt=(
        "a step that a fault has spoilt runs again, with any log, evaluation or save that came "
        "just before it; a callback whose state is not saved sees those events twice"
    ),
)


class Ranks:
    """A host keeps or loses all its trainers, and rank 0 stays, so no "process zero" changes."""

    def __init__(self, trainer: Any) -> None:
        contact = find_contact()
        self._trainer, self._can_change = trainer, bool(contact and contact.in_place)

    def follow(self, run: Run) -> None:
        """Call it after each boundary. It runs no collective."""
        trainer, args = self._trainer, self._trainer.args
        if self._can_change and (args.process_index, args.world_size) != (run.rank, run.world_size):
            # All instances of each of these two classes share their attributes.
            for state in (args.distributed_state, trainer.accelerator.state):
                state.process_index, state.num_processes = run.rank, run.world_size
            TrainerInternals(trainer).forget_evaluation_loaders()
