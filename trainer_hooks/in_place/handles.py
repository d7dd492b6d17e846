"""A process group that stays the same object while its communicators are replaced."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from trainer_hooks.cuda_graphs import is_capturing
from trainer_hooks.in_place import internals
from trainer_hooks.in_place.collectives import (
    POINT_TO_POINT,
    Call,
    Collective,
    describe,
    write_stand_ins,
)
from trainer_hooks.in_place.communicator import Communicator
from trainer_hooks.in_place.internals.dynamo import never_compiled
from trainer_hooks.in_place.internals.groups import GroupRequest
from trainer_hooks.in_place.layout import Made, Ranks
from trainer_hooks.in_place.nccl import Nccl
from trainer_hooks.in_place.works import Policy, Work


class Owner(Policy, Protocol):
    """What a handle needs of the world."""

    obstacle: str
    failure: str
    is_alone: bool
    observer: Callable[[Collective], None] | None
    player: Callable[[Collective], None] | None

    def destroy(self, handle: "Handle", waits: bool) -> None: ...


class Handle(internals.groups.GroupBase):
    """What the script gets for a process group."""

    def __init__(self, world: Owner, request: GroupRequest, made: Made) -> None:
        assert request.rank is not None
        super().__init__(request.rank, len(request.ranks))  # type: ignore[call-arg]
        self.world, self.request, self.made = world, request, made
        self.ranks: Ranks = request.ranks
        self.index = request.rank  # this process's among them, or -1 if it has left
        self.label = request.name  # on which the members agree
        self.begun = 0
        self.communicators: dict[str, Communicator] = {}  # by backend
        self.is_rank_compiled = self.is_size_compiled = False
        self._batch: list[Collective] | None = None

    # torch's C++ calls these by name.

    @never_compiled
    def getRank(self) -> int:
        self.is_rank_compiled |= internals.dynamo.is_being_compiled()
        return self.index

    @never_compiled
    def getSize(self) -> int:
        self.is_size_compiled |= internals.dynamo.is_being_compiled()
        return len(self.ranks)

    @never_compiled
    def getBackendName(self) -> str:
        # Given "gloo", DDP's logger would look for a backend within the group.
        return "nccl" if self.name() == "nccl" else "gloo, replaceable"

    @never_compiled
    def getGroupName(self) -> str:
        return self.request.name

    def setGroupName(self, name: str) -> None:
        self.request = self.request._replace(name=name)

    @never_compiled
    def getGroupDesc(self) -> str:
        return self.request.description

    def setGroupDesc(self, description: str) -> None:
        self.request = self.request._replace(description=description)

    def name(self) -> str:
        return "nccl" if "nccl" in self.request.backends.values() else "gloo"

    def shutdown(self) -> None:
        self.world.destroy(self, waits=True)

    def abort(self) -> None:
        self.world.destroy(self, waits=False)

    def set_timeout(self, timeout: timedelta) -> None:
        self.request = self.request._replace(timeout=timeout)
        for communicator in self.communicators.values():
            communicator.link = communicator.link._replace(request=self.request)
            if communicator.await_peers():
                internals.transports.set_timeout(communicator.backend, timeout)

    def monitored_barrier(self, *arguments: Any, **options: Any) -> None:
        self.run("barrier", "monitored_barrier", arguments, options).wait()

    def backend_for(self, device: torch.device) -> Any:
        """Returns the present backend, whose own collectives nothing protects."""
        communicator = self.communicators.get(self._backend_name(device.type))
        if communicator is None or not communicator.await_peers():
            raise RuntimeError(f"the ProcessGroup was aborted, or is not yet connected on {device}")
        return communicator.backend

    def begin_batch(self, device: torch.device) -> None:
        if self._backend_name(device.type) != "nccl":
            raise RuntimeError("Backend gloo does not implement startCoalescing")
        self._batch = []
        if isinstance(nccl := self.communicators.get("nccl"), Nccl):
            nccl.begin_batch(device, self._empty_work())

    def end_batch(self, device: torch.device) -> Any:
        batch, self._batch = self._batch or [], None
        work = self._empty_work([tensor for each in batch for tensor in each.outputs])
        if not isinstance(nccl := self.communicators.get("nccl"), Nccl):
            work.end(self.world.failure)
            return work
        nccl.end_batch(device, work)
        if observer := self.world.observer:
            work.wait()
            for collective in () if work.failure else batch:
                observer(collective)
        return work

    @never_compiled
    def run(
        self, name: str, method: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Work:
        """Begins a collective."""
        world, collective = self.world, describe(name, self, arguments, options)
        work = Work(collective, world)
        # Waiting for a message at once could deadlock, so it is shown when the script waits.
        is_message = name in POINT_TO_POINT and self._batch is None
        self.begun += name not in POINT_TO_POINT
        if world.is_alone:
            write_stand_ins(collective)
            work.sender = int(self.index == 0)
            work.end()
            if world.player and is_message:
                work.after_wait = partial(world.player, collective)
            elif world.player:
                world.player(collective)
            return work
        if self.index < 0:  # as torch does for a rank outside the group
            work.end()
            return work
        self._launch(Call(collective, method, arguments, options), work)
        if self._batch is not None:
            self._batch.append(collective)
        elif observer := world.observer:
            work.after_wait = partial(observer, collective)
            if not is_message:
                work.wait()
        return work

    def _launch(self, call: Call, work: Work) -> None:
        backend = self._backend_name(self._device_type(call))
        if backend == "nccl" and is_capturing():
            self.world.obstacle = "a CUDA graph has captured a collective, and so its communicator"
        communicator = self.communicators.get(backend)
        if communicator is None or self.world.failure:
            work.end(self.world.failure or "the group has been destroyed")
        else:
            communicator.launch(call, work)

    def _device_type(self, call: Call) -> str:
        _, _, inputs, outputs = call.collective
        if tensors := inputs or outputs:
            return tensors[0].device.type
        backends = self.request.backends
        # A barrier. With a `device_id`, torch would have it wait for that device.
        is_bound = self.request.device is not None and call.method == "barrier"
        return "cuda" if "cpu" not in backends or (is_bound and "cuda" in backends) else "cpu"

    def _backend_name(self, device_type: str) -> str:
        if backend := self.request.backends.get(device_type):
            return backend
        raise RuntimeError(f"No backend type associated with device type {device_type}")

    def _empty_work(self, outputs: list[torch.Tensor] | None = None) -> Work:
        return Work(Collective("batch", self, [], outputs or []), self.world)


def _collective(name: str, method: str) -> Callable[..., Any]:
    @never_compiled
    def collective(handle: Handle, *arguments: Any, **options: Any) -> Any:
        return handle.run(name, method, arguments, options)

    return collective


for _name, _methods in internals.groups.COLLECTIVE_METHODS.items():
    _present = [method for method in _methods if hasattr(dist.ProcessGroup, method)]
    for _method in _present:
        setattr(Handle, _method, _collective(_name, _present[0]))
