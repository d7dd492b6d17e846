"""The `Work` that a handle returns, and what it gives its waiter when its collective has failed."""

import threading
from collections.abc import Callable
from datetime import timedelta
from enum import Enum, auto
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from trainer_hooks.in_place import internals
from trainer_hooks.in_place.collectives import Collective, write_nans, write_stand_ins
from trainer_hooks.in_place.internals.dynamo import never_compiled


class Interrupted(BaseException):
    """Leaves a step whose collective has failed. `except Exception` lets it pass."""


class OnFailure(Enum):
    """What a failed collective does. *A pass* is a module's forward pass or any backward pass."""

    RAISE = auto()  # raises DistNetworkError
    LEAVE = auto()  # gives stand-ins within a pass, and raises Interrupted elsewhere
    VOID = auto()  # gives stand-ins, but NaN for floating results outside a pass


class Policy(Protocol):
    on_failure: OnFailure
    has_junk: bool


class DeviceCommunicator(Protocol):
    """One whose collectives end on a stream, so that the backend's own Work has to be used."""

    def order_stream(self, native: Any) -> str:
        """Has the current stream wait. Returns the communicator's failure, or ""."""

    def future_of(self, native: Any) -> Any:
        """Returns the backend's future, or None after a failure."""


class _Callbacks(threading.local):
    # A communication hook's callbacks belong to its backward pass, whichever thread runs them.
    in_pass = False


_callbacks = _Callbacks()


def _in_pass() -> bool:
    return _callbacks.in_pass or internals.callers.in_pass()


class Work(internals.groups.WorkBase):
    """One collective, which its communicator ends by calling `end` once."""

    def __init__(self, collective: Collective, policy: Policy) -> None:
        super().__init__()
        self.collective, self._policy = collective, policy
        self.failure = ""  # why its peers were lost
        self.error: Exception | None = None  # the caller's own mistake
        self.before_wait: Callable[[], None] | None = None  # each is called at most once
        self.after_wait: Callable[[], None] | None = None
        self.on_device: tuple[DeviceCommunicator, Any] | None = None
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._futures: list[tuple[Any, bool]] = []
        self._has_stand_ins = False

    def end(self, failure: str = "", error: Exception | None = None) -> None:
        with self._lock:
            self.failure, self.error = failure, error
            self._ended.set()
            futures, self._futures = self._futures, []
        for future, in_pass in futures:
            self._resolve(future, in_pass)

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        before, self.before_wait = self.before_wait, None
        if before:
            before()
        if self.on_device and not self.failure:
            self.failure = self.on_device[0].order_stream(self.on_device[1])
        # The backend ends every collective within the group's timeout.
        if not self._ended.wait(timeout.total_seconds() if timeout else None):
            raise RuntimeError("Operation timed out!")
        if error := self.error or (self.failure and self._give_up(_in_pass())):
            raise error
        after, self.after_wait = self.after_wait, None
        if after and not self.failure:
            after()
        return True

    @never_compiled
    def get_future(self) -> Any:
        if self.on_device and not self.failure:
            communicator, native = self.on_device
            if (own := communicator.future_of(native)) is not None:
                return own
            self.failure = communicator.order_stream(native)
        future: Any = torch.futures.Future()
        in_pass = _in_pass()
        # C++ callers, such as DDP, see an error only if a callback has raised it.
        result = future.then(_value_of) if in_pass else future
        with self._lock:
            if not self._ended.is_set():
                self._futures.append((future, in_pass))
                return result
        self._resolve(future, in_pass)
        return result

    def is_completed(self) -> bool:
        if self.on_device and not self.on_device[1].is_completed():
            return False
        # A caller that polls may never wait, and has to learn of a failure too.
        return self._ended.is_set() and (not (self.failure or self.on_device) or self.wait())

    def is_success(self) -> bool:
        return not (self.failure or self.error)

    def result(self) -> list[Tensor]:
        self.wait()
        return self.collective.outputs

    def source_rank(self) -> int:
        return self.sender

    def _resolve(self, future: Any, in_pass: bool) -> None:
        if error := self.error or (self.failure and self._give_up(in_pass)):
            internals.groups.raise_on_reading(future, error)
        before, _callbacks.in_pass = _callbacks.in_pass, in_pass
        try:
            future.set_result(self.collective.outputs)
        finally:
            _callbacks.in_pass = before

    def _give_up(self, in_pass: bool) -> BaseException | None:
        """Returns what to raise for the failure, or else writes stand-ins."""
        mode, collective = self._policy.on_failure, self.collective
        text = f"the ProcessGroup's {collective.name} was aborted: {self.failure}"
        if mode is OnFailure.RAISE:
            return dist.DistNetworkError(text)
        if mode is OnFailure.LEAVE and not in_pass:
            return Interrupted(text)
        if not self._has_stand_ins:
            self._has_stand_ins = self._policy.has_junk = True
            self.sender = max(self.sender, int(collective.group.rank() == 0))
            write_stand_ins(collective)
            if not in_pass:
                write_nans(collective)
        return None


@never_compiled
def _value_of(future: Any) -> Any:
    return future.value()
