"""What `Run` needs of an entry of the state that feeds its steps."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeGuard

MEMBERS = ("micro_batches", "advance", "epoch", "skip_to", "close")


class DataSource(Protocol):
    """Deals out each step's samples. Its `state_dict()` should be the same on every rank."""

    @property
    def epoch(self) -> int:
        """The number of finished epochs. It goes up in the `advance` after an epoch's last step."""

    def micro_batches(self) -> Iterable[tuple[Any, float]]:
        """This rank's `(batch, weight)` pairs for the current step. The position stays."""

    def advance(self) -> None:
        """Moves on by one step. A collective here would keep that step from being rescued."""

    def skip_to(self, epoch: int) -> int:
        """Moves to the start of a later epoch. Returns 0 unless that cuts an epoch short."""

    def close(self) -> None:
        """Stops any workers."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any) -> None: ...


class Supervision(NamedTuple):
    """What a supervised `Run` hands to the `report_to` method of a source that has one."""

    notify: Callable[[str], None]  # says a thing on the console and in the history
    phase: Callable[[str], AbstractContextManager[None]]  # marks long work that is not a hang
    excused: Callable[[], AbstractContextManager[None]]  # marks work that is not slowness


def missing_members(obj: object) -> list[str]:
    """Returns what an object lacks to be a `DataSource`.

    The methods have to be its class's. An object that merely forwards attributes to a loader is
    advanced by its script, and would be advanced twice.
    """
    return [name for name in MEMBERS if not hasattr(obj if name == "epoch" else type(obj), name)]


def is_data_source(obj: object) -> TypeGuard[DataSource]:
    return hasattr(type(obj), "micro_batches") and not missing_members(obj)


def regroup(source: DataSource) -> None:
    """Has a source deal its current step anew, after a change of ranks. This is no collective.

    One that has no `regroup` method is closed, and given its own state.
    """
    if method := getattr(type(source), "regroup", None):
        method(source)
    else:
        state = source.state_dict()
        source.close()
        source.load_state_dict(state)
