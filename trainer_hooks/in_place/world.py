"""A process's groups as a whole: it aborts them, connects them anew, and holds the barrier."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ftd.protocol.console import say
from ftd.protocol.nccl import contradiction
from ftd.protocol.records import Address
from ftd.protocol.trainer import Contact
from trainer_hooks.in_place import internals
from trainer_hooks.in_place.barrier import Barrier
from trainer_hooks.in_place.collectives import Collective
from trainer_hooks.in_place.communicator import Communicator, Link
from trainer_hooks.in_place.gloo import Gloo
from trainer_hooks.in_place.handles import Handle
from trainer_hooks.in_place.internals.groups import GroupRequest
from trainer_hooks.in_place.internals.transports import PrefixStore, Store
from trainer_hooks.in_place.layout import Geometry, Layout, group_key, group_keys
from trainer_hooks.in_place.nccl import ABORT_S, Nccl
from trainer_hooks.in_place.stores import (
    LazyStore,
    Rendezvous,
    ScriptRendezvous,
    StoreServer,
    TcpRendezvous,
)
from trainer_hooks.in_place.subclasses import extend_to_handles
from trainer_hooks.in_place.works import Interrupted, OnFailure, Work

__all__ = [
    "Collective",
    "Geometry",
    "Handle",
    "Interrupted",
    "OnFailure",
    "World",
    "current",
    "install",
]

_EXIT_S = 2.0
_world: "World | None" = None


def install(contact: Contact) -> "World":
    """Makes the groups that the script makes from now on handles. A second call does nothing."""
    global _world
    if _world is None:
        _world = world = World(contact)
        if dist.is_initialized():
            world.obstacle = "the script made its process group before ftd could take part"
        else:
            world.obstacle = internals.groups.intercept_groups(world.make_group)
        if not world.obstacle:
            internals.ddp.watch_ddp()
            extend_to_handles()
        atexit.register(world.exit, os.getpid())
    return _world


def current() -> "World | None":
    return _world


class World:
    """Any thread may call `abort`. The other methods are for the training thread."""

    def __init__(self, contact: Contact) -> None:
        self.rank, self.size = contact.rank, contact.world_size
        self.obstacle = ""  # why there can be no recovery in place
        self.failure = ""  # while set, every collective fails at once
        self.has_junk = False  # a stand-in has been handed out since `connect`
        self.on_failure = OnFailure.RAISE
        self.is_alone = contact.stands_by
        # Is shown each collective once it has ended well; a message, when the script waits for it.
        self.observer: Callable[[Collective], None] | None = None
        # Is called likewise while the process is alone, to overwrite the stand-ins.
        self.player: Callable[[Collective], None] | None = None
        self.handles: list[Handle] = []  # oldest first, and so the default group
        self._allows_nccl = contact.in_place_nccl
        self._has_recompiled = False
        self._layout = Layout()
        self._lock = threading.RLock()
        self._epoch = 0  # tells a late failure of an old communicator from a present one
        self._default_groups = 0  # how many the script has made
        self._rendezvous: Callable[..., Rendezvous] | None = None
        self._store: Store | None = None
        self._server: StoreServer | None = None
        self._barrier: Barrier | None = None
        self._communicators: list[Communicator] = []  # including those not yet released

    def abort(self, reason: str) -> None:
        """Frees every waiter. Once this returns, no peer can write to any tensor."""
        self._abort(self._epoch, reason or "aborted")

    def connect(self, rank: int, size: int, store: Address, listener: int | None) -> None:
        """Gives every group its new members at once, and connects them on side threads.

        With `listener`, a listening socket's descriptor that it takes over, this process serves
        the store. Collectives that have not ended are aborted.
        """
        self.abort("the world has changed")
        handles = self.handles
        members = [self._layout.members(handle.made, rank, size) for handle in handles]
        if any(rank in ranks and max(ranks) >= size for ranks in members):
            raise ValueError(f"the script's groups do not fit into a world of {size}")
        with self._lock:
            self._epoch += 1
            self._layout.begin_epoch()
            self.rank, self.size = rank, size
            self.failure, self.has_junk, self.is_alone = "", False, False
            if self._server:
                self._server.stop.set()
            fail = partial(self._abort, self._epoch)
            self._server = None if listener is None else StoreServer(store, listener, fail)
            self._rendezvous = partial(TcpRendezvous, store)
            if not handles:
                return
            self._store = LazyStore(store, handles[0].request.timeout)
            is_stale = False
            for handle, ranks, key in zip(handles, members, group_keys(members), strict=True):
                index = ranks.index(rank) if rank in ranks else -1
                is_stale |= handle.is_rank_compiled and index != handle.index
                is_stale |= handle.is_size_compiled and len(ranks) != len(handle.ranks)
                handle.ranks, handle.index, handle.begun = ranks, index, 0
                handle.label = handle.request.name if handle.request.is_default else key
                prefixed = PrefixStore(f"{key}/", self._store)
                handle.request = handle.request._replace(store=prefixed)
                internals.groups.move_group(handle, ranks, prefixed)
                self._link(handle, key)
        if is_stale:
            # Compiled code has the old number as a constant, and no guard on it.
            torch.compiler.reset()
            if not self._has_recompiled:
                self._has_recompiled = True
                say(f"rank {rank} compiles again, as its compiled code reads a rank or a size")

    def confirm(self) -> bool:
        """Returns whether all results so far are real. On NCCL it waits for the device."""
        for communicator in self._open():
            communicator.confirm()
        with self._lock:  # an abort on another thread has then set `has_junk`
            return not self.has_junk

    def commit(self, token: int) -> bool:
        """The barrier. If it returns True on any rank, every rank has entered it with no junk.

        Raises RuntimeError if the ranks have given different tokens.
        """
        work = _Commit(partial(self._commit, token))
        work.wait()
        return work.has_passed

    def geometry(self, sharded: Collection[dist.ProcessGroup]) -> Geometry:
        """Returns which changes the groups allow, given those that some state is sharded over."""
        over = [group.made for group in sharded if isinstance(group, Handle)]
        return self._layout.geometry([handle.made for handle in self.handles], over, self.size)

    def make_group(self, request: GroupRequest) -> Any:
        """Returns a handle, NON_GROUP_MEMBER, or None for a group that has to be torch's own."""
        if request.is_default and self.obstacle:
            return None
        if obstacle := self._objection(request):
            self.obstacle = self.obstacle or obstacle
            return None
        if request.is_default:
            assert request.rank is not None
            self.rank, self.size, self._layout = request.rank, len(request.ranks), Layout()
            self._epoch += 1
            self._default_groups += 1
            self._rendezvous = partial(ScriptRendezvous, request.store)
            self.failure = ""
        elif not self.handles:
            return None
        made = self._layout.add(request.ranks, self.size, request.rank is not None)
        if request.rank is None:
            return dist.GroupMember.NON_GROUP_MEMBER
        if self.handles and request.device is None:
            request = request._replace(device=self.handles[0].request.device)
        handle = Handle(self, request, made)
        key = f"new.{group_key(made.ranks, made.repeat)}"
        if made.epoch:
            handle.label = key
        else:  # a script may make its default group again, over the same store
            key = f"{self._default_groups}.{key}"
        with self._lock:
            self.handles.append(handle)
            self._link(handle, key)
        self._await_members(handle)
        return handle

    def destroy(self, handle: Handle, waits: bool) -> None:
        """Ends a group for good. With `waits`, its collectives end first."""
        communicators = list(handle.communicators.values())
        if handle.request.is_default and self._barrier:
            communicators.append(self._barrier)
            self._barrier = None
        for communicator in communicators if waits else ():
            communicator.finish()
        with self._lock:
            self.handles = [each for each in self.handles if each is not handle]
            handle.communicators = {}
        for communicator in communicators:
            communicator.close("the group has been destroyed")
        for communicator in communicators:
            communicator.fence()

    def exit(self, pid: int) -> None:
        """Ends the side threads, which must not call into an interpreter that is shutting down."""
        if pid != os.getpid():  # a forked process shares the sockets
            return
        self.abort("the process is exiting")
        deadline = time.monotonic() + _EXIT_S
        for communicator in self._communicators:
            if not communicator.released.wait(max(0.0, deadline - time.monotonic())):
                internals.groups.never_free(communicator)
        if self._server:
            self._server.stop.set()
            self._server.join(_EXIT_S)

    def _commit(self, token: int) -> bool:
        for communicator in self._open():
            communicator.trim()
        if not self.confirm():
            self.abort("a step was spoilt")
        if self.failure or self._barrier is None:
            return not self.failure
        self.handles[0].begun += 1
        if (agreed := self._barrier.agree(token)) is False:
            raise RuntimeError("the ranks disagree on the layout of DDP's gradient buckets")
        return bool(agreed)

    def _objection(self, request: GroupRequest) -> str:
        backends = set(request.backends.values())
        if others := backends - {"gloo", "nccl"}:
            return f"the script uses the {min(others)} backend"
        if setting := next(iter(request.unknown), "") or internals.transports.unusual_transport():
            return f"the script's process groups use {setting}"
        if "nccl" not in backends:
            return ""
        if not self._allows_nccl:
            return "the script uses NCCL, and the job has no --in-place-nccl"
        if not dist.is_nccl_available():
            return "this torch has no NCCL"
        return contradiction(os.environ)

    def _link(self, handle: Handle, key: str) -> None:
        """Gives a handle new communicators."""
        handle.communicators = {}
        self._communicators = [each for each in self._communicators if not each.released.is_set()]
        if self.is_alone or self.failure or handle.index < 0:
            return
        request = handle.request

        def link(purpose: str) -> Link:
            assert self._rendezvous is not None
            store = self._rendezvous(f"{key}/{purpose}", request.timeout)
            fail = partial(self._abort, self._epoch)
            return Link(request, handle.ranks, handle.index, store, fail)

        if "gloo" in request.backends.values():
            handle.communicators["gloo"] = Gloo(link("gloo"))
        if "nccl" in request.backends.values():
            handle.communicators["nccl"] = Nccl(link("nccl"))
        self._communicators += handle.communicators.values()
        if request.is_default:
            self._barrier = Barrier(link("commit")) if self.size > 1 else None
            self._communicators += filter(None, [self._barrier])

    def _await_members(self, handle: Handle) -> None:
        """Waits as torch does in making a group, and fails like a collective."""
        barrier = [self._barrier] if handle.request.is_default and self._barrier else []
        if all(each.await_peers() for each in (*handle.communicators.values(), *barrier)):
            return
        work = Work(Collective("creation", handle, [], []), self)
        work.end(self.failure)
        try:
            work.wait()
        except BaseException:
            self.destroy(handle, waits=False)
            raise

    def _open(self) -> list[Communicator]:
        return [each for each in self._communicators if not each.failure]

    def _abort(self, epoch: int, reason: str) -> None:
        with self._lock:
            if epoch != self._epoch:
                return
            self.failure = self.failure or reason
            for communicator in self._open():
                communicator.close(self.failure)
                self.has_junk |= communicator.is_unconfirmed
            closed = list(self._communicators)
        # Outside the lock, as this runs the callbacks of the script's futures.
        for communicator in closed:
            if not communicator.fence():
                self.obstacle = f"NCCL's abort did not end within {ABORT_S:g} s"


class _Commit(dist.Work):
    """The barrier as a Work, so that the collective timer counts it as a wait."""

    def __init__(self, commit: Callable[[], bool]) -> None:
        super().__init__()
        self._commit, self.has_passed = commit, False

    def wait(self, timeout: object = None) -> bool:
        self.has_passed = self._commit()
        return True
