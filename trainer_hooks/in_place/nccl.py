"""An NCCL communicator that can be given up, through torch's own abort.

NCCL works on the script's tensors, and a waiter only orders its stream after the collective. An
aborted one leaves junk and raises nothing. So results count as unconfirmed until the host has seen
the device finish them while the communicator was still open.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ftd.protocol.failures import describe
from trainer_hooks.in_place import internals
from trainer_hooks.in_place.collectives import POINT_TO_POINT, Call
from trainer_hooks.in_place.communicator import Communicator, Link
from trainer_hooks.in_place.works import Work

ABORT_S = 30.0
_ERROR_POLL_S = 0.05
_SPIN_S, _PAUSE_S = 0.0002, 0.00005
_AWAITED = "a collective of NCCL's"


class Nccl(Communicator):
    def __init__(self, link: Link, device: torch.device | None) -> None:
        """With `device` it connects at once. Otherwise NCCL does so in the first collective."""
        self.device = device
        # For each stream, whether its newest collective is over. Older ones are then over too.
        self._newest: dict[object, Callable[[], bool]] = {}
        self._was_cut_short = False
        self._is_batching = False
        super().__init__(link)

    def launch(self, call: Call, work: Work) -> Any:
        name, _, inputs, outputs = call.collective
        self.device = next((tensor.device for tensor in (*inputs, *outputs)), self.device)
        # Messages have a stream for each peer.
        peer = (*call.arguments[1:2], *call.options.values()) if name in POINT_TO_POINT else ()
        return self._issue(call.on, work, tuple(each for each in peer if isinstance(each, int)))

    def begin_batch(self, device: torch.device, work: Work) -> None:
        self._is_batching, self.device = True, device
        self._issue(lambda group: internals.start_coalescing(group, device), work, ())

    def end_batch(self, device: torch.device, work: Work) -> Any:
        self._is_batching = False
        return self._issue(lambda group: internals.end_coalescing(group, device), work, ())

    def close(self, reason: str) -> None:
        if not self.failure:
            # Asked before the abort, which makes every collective look finished.
            self._was_cut_short = not self._is_over()
        super().close(reason)

    def fence(self) -> bool:
        # Its own thread has found the failure, and aborts next.
        return threading.current_thread() is self._thread or self.released.wait(ABORT_S)

    def finish(self) -> None:
        began = time.monotonic()
        limit_s = self.link.request.timeout.total_seconds()
        # CUDA's own waits could not be interrupted.
        while not self.failure and not self._is_over():
            if (waited_s := time.monotonic() - began) > limit_s:
                self.fail(f"{_AWAITED} timed out after {limit_s:g} s")
            elif waited_s > _SPIN_S:
                time.sleep(_PAUSE_S)

    def confirm(self) -> None:
        self.finish()
        if not self.failure:
            self._check()
        self._newest.clear()

    @property
    def is_unconfirmed(self) -> bool:
        return self._was_cut_short

    def _issue(self, begin: Callable[[Any], Any], work: Work, stream: object) -> Any:
        native = None
        if self.await_peers() and (group := self._group) is not None:
            self._newest[work] = bool  # false, for an abort that comes meanwhile
            try:
                native = begin(group)
                if not self._is_batching:
                    self._note(native, stream)
            except RuntimeError as error:
                if not self.failure and describe(error).kind != "follow_on":
                    raise
                self.fail(str(error).partition("\n")[0])
            finally:
                self._newest.pop(work, None)
        if native is None or self.failure:
            work.end(self.failure)
            return work
        return native

    def _note(self, native: Any, stream: object) -> None:
        if native is not None:
            self._newest[stream] = native.is_completed
        else:  # without `async_op` it runs on the caller's stream
            current = torch.cuda.current_stream(self.device)
            self._newest[current] = current.record_event().query

    def _is_over(self) -> bool:
        """Whether the device has finished every collective, and none of them with an error."""
        try:
            return all(is_over() for is_over in list(self._newest.values())) and not self._error()
        except RuntimeError:  # of CUDA's, which the training thread will meet too
            return False

    def _error(self) -> str:
        backend = self.backend
        error = "SUCCESS" if backend is None else str(backend.get_error().name)
        return "" if error == "SUCCESS" else error

    def _check(self) -> None:
        if error := self._error():
            self.fail(f"{_AWAITED} ended with {error}")

    def _live(self) -> None:
        connecting = threading.Thread(target=self._connect, name="ftd-connect", daemon=True)
        connecting.start()
        while not self._closed.wait(_ERROR_POLL_S):
            self._check()
        # Each communicator has its own thread for this: one abort may wait for another's kernels.
        is_connecting = True
        while is_connecting:  # an abort misses what NCCL has not begun yet
            is_connecting = connecting.is_alive()
            if self.backend is not None:
                self.backend.abort()
            connecting.join(_ERROR_POLL_S)
        self.link.store.hang_up()
        self._group = self.backend = None
        self._newest.clear()
        self.released.set()

    def _connect(self) -> None:
        request, ranks, rank, store, _ = self.link
        try:
            if self.device is not None:
                torch.cuda.set_device(self.device)
            self.backend = internals.nccl_backend(store, rank, ranks, request)
            self._group = internals.group_around(self.backend, store, "cuda")
            if self.device is not None:
                self._group.bound_device_id = self.backend.bound_device_id = self.device
                self.backend.eager_connect_single_device(self.device)
        except Exception as error:
            self._problem = str(error).partition("\n")[0] or type(error).__name__
        self._ready.set()
