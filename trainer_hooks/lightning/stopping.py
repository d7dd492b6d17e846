"""`trainer.should_stop`, set on any rank, ends the fit on all ranks at one step."""

from typing import Any


class StopVote:
    """Hides a rank's wish to stop from Lightning until all ranks know of it.

    They vote before a step's optimizer, or where the step has validated or ended an epoch. A
    collective after every optimizer step would often keep a rank from being rescued.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_wanted = self._is_agreed = False

    @property
    def is_wanted(self) -> bool:
        return self._is_wanted or bool(self._trainer.should_stop)

    def hide(self) -> None:
        trainer = self._trainer
        if trainer.world_size > 1 and trainer.should_stop and not self._is_agreed:
            self._is_wanted, trainer.should_stop = True, False

    def vote(self) -> None:
        trainer = self._trainer
        if trainer.world_size > 1:
            self._is_agreed = trainer.strategy.reduce_boolean_decision(self.is_wanted, all=False)
            self._is_wanted, trainer.should_stop = False, self._is_agreed
