"""An NCCL communicator that can be given up, through torch's own abort.

NCCL works on the script's tensors, and a waiter only orders its stream after the collective. An
aborted one leaves junk and raises nothing. So each wait is followed by an event, and a result is
unconfirmed until the host has seen that event while the communicator was still open. NCCL's own
`is_completed` would not do: it is also true of a collective that has failed.
"""

import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from ftd.protocol.failures import describe
from trainer_hooks.cuda_graphs import is_capturing
from trainer_hooks.in_place import internals
from trainer_hooks.in_place.collectives import Call
from trainer_hooks.in_place.communicator import Communicator, Link
from trainer_hooks.in_place.works import Work

ABORT_S = 30.0
_ERROR_POLL_S = 0.05
_SPIN_S, _PAUSE_S = 0.0002, 0.00005


class Nccl(Communicator):
    def __init__(self, link: Link) -> None:
        """With a `device_id` it connects at once. Otherwise NCCL does so in the first call."""
        self._device = link.request.device
        self._events: dict[object, torch.cuda.Event] = {}  # the newest on each stream
        self._was_used = self._was_cut_short = self._is_finished = self._is_batching = False
        super().__init__(link)

    def launch(self, call: Call, work: Work) -> None:
        _, _, inputs, outputs = call.collective
        self._device = next((tensor.device for tensor in (*inputs, *outputs)), self._device)
        self._issue(call.on, work)

    def begin_batch(self, device: torch.device, work: Work) -> None:
        self._is_batching, self._device = True, device
        self._issue(lambda group: internals.transports.start_coalescing(group, device), work)

    def end_batch(self, device: torch.device, work: Work) -> None:
        self._is_batching = False
        self._issue(lambda group: internals.transports.end_coalescing(group, device), work)

    def order_stream(self, native: Any) -> str:
        self._guarded(native.wait)
        self._mark()
        return self.failure

    def future_of(self, native: Any) -> Any:
        if self.failure:
            return None
        future = native.get_future()
        if not is_capturing():
            with torch.cuda.stream(self._side_stream):
                future.wait()
                self._mark()
        return None if self.failure else future

    def close(self, reason: str) -> None:
        # In this order: a waiter marks its stream and then looks for a failure, and the abort
        # that follows makes every event pass.
        if not self.failure:
            self.failure = reason
            self._was_cut_short |= not self._is_over()
        super().close(reason)

    def fence(self) -> bool:
        # If its own thread has found the failure, that aborts next.
        is_own = threading.current_thread() is self._thread
        return is_own or not self._was_used or self.released.wait(ABORT_S)

    def finish(self) -> None:
        self.confirm()
        self._is_finished = not self.failure

    def confirm(self) -> None:
        began, limit_s = time.monotonic(), self.link.request.timeout.total_seconds()
        # It polls, as a wait within CUDA would last until the abort has ended.
        while not self.failure and not all(event.query() for event in self._events.values()):
            if (waited_s := time.monotonic() - began) > limit_s:
                self.fail(f"a collective of NCCL's timed out after {limit_s:g} s")
            elif waited_s > _SPIN_S:
                time.sleep(_PAUSE_S)

    @property
    def is_unconfirmed(self) -> bool:
        return self._was_cut_short

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _issue(self, begin: Callable[[Any], Any], work: Work) -> None:
        if self.await_peers():
            self._was_used, group = True, self._group
            native = None if self.failure else self._guarded(lambda: begin(group))
            if self._is_batching:
                pass  # the end of the batch has the Work
            elif native is None:  # without `async_op`, it is on the caller's stream
                self._mark()
            else:
                work.on_device = self, native
        work.end(self.failure)

    def _guarded(self, call: Callable[[], Any]) -> Any:
        """Turns an error that follows from a lost peer into the communicator's failure."""
        try:
            return call()
        except RuntimeError as error:
            if not self.failure:
                if describe(error).kind != "follow_on":
                    raise
                # torch may have aborted already, and then the events prove nothing.
                self._was_cut_short = True
                self.fail(str(error).partition("\n")[0])
            return None

    def _mark(self) -> None:
        if not is_capturing():
            stream = torch.cuda.current_stream(self._device)
            self._events = {**self._events, stream: stream.record_event()}

    def _is_over(self) -> bool:
        try:
            return all(event.query() for event in self._events.values())
        except RuntimeError:  # of CUDA's, which the training thread will meet too
            return False

    def _live(self) -> None:
        connecting = threading.Thread(target=self._connect, name="ftd-connect", daemon=True)
        connecting.start()
        while not self._closed.wait(_ERROR_POLL_S):
            if self.backend is not None and (error := self.backend.get_error().name) != "SUCCESS":
                self.fail(f"NCCL's watchdog reports {error}")
        connecting.join()  # it waits only in the store, which is cut
        # Each communicator has its own thread for this: one abort may wait for another's kernels.
        if self.backend is not None:
            # An abort could drop what slower peers have yet to receive.
            (self.backend.shutdown if self._is_finished else self.backend.abort)()
        self.link.store.hang_up()
        self._group = None
        self.backend = None
        self.released.set()

    def _connect(self) -> None:
        request, ranks, rank, store, _ = self.link
        try:
            if request.device is not None:
                torch.cuda.set_device(request.device)
            self.backend = internals.transports.nccl_backend(store, rank, ranks, request)
            self._group = internals.groups.group_around(self.backend, store, "cuda", request.device)
            if request.device is not None:
                self.backend.eager_connect_single_device(request.device)
        except Exception as error:
            self._note_problem(error)
        self._ready.set()
