"""Connections to the job's other launchers. They carry the daemons' messages and snapshots.

A launcher answers pings itself, so a host whose daemon is restarting still counts as alive.
"""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from ftd.launcher.recordings import FetchRecording, Recordings
from ftd.launcher.snapshots.buffers import Buffers
from ftd.launcher.snapshots.replicas import accept_replica
from ftd.launcher.snapshots.shared_memory import OutOfMemory
from ftd.launcher.snapshots.transfer import Fetch, PeerChannel, Replica, answer_fetch
from ftd.protocol.channel import PendingConnections, serve
from ftd.protocol.framing import Disconnected
from ftd.protocol.job.launcher import LauncherEvent, Probed, Received
from ftd.protocol.job.peers import Directive, LauncherPing, PeerMessage, Push, Report
from ftd.protocol.records import Address, Member
from ftd.protocol.secure import Absent, OtherVersion, SecureChannel
from ftd.store.ledger import Ledger
from ftd.tasks import Notifier, alongside

MAX_CALLERS = 16384
MAX_UNAUTHENTICATED = 256  # callers without the key must not use up the descriptors
CONNECT_TIMEOUT_S = 3
SEND_TIMEOUT_S = 10
IDLE_S = 30
DETOUR_S = 60  # before a replica network that has failed is tried again
QUEUED = 16  # messages are whole states, so the oldest are the ones to drop


class PeerLinks:
    """Serves incoming connections, and keeps one outgoing to each peer that has messages due."""

    def __init__(
        self,
        me: Member,
        key: bytes,
        ledger: Ledger,
        buffers: Buffers,
        tell: Callable[[LauncherEvent], None],
        say: Callable[[str], None],
    ) -> None:
        self.on_out_of_memory: Callable[[str], None] = lambda reason: None  # for a replica
        self.replica_address: Address | None = None  # on the network that `--replica-network` names
        self.recordings = Recordings()
        self._me, self._key, self._ledger, self._buffers = me, key, ledger, buffers
        self._tell, self._say = tell, say
        self._queues: dict[str, tuple[deque[PeerMessage], Notifier]] = {}
        self._sent = Notifier()
        self._pending = PendingConnections(MAX_UNAUTHENTICATED)
        self._mismatched: set[str] = set()
        self._detours: dict[str, float] = {}  # by a peer's address on that network, until when

    async def run(
        self,
        listener: trio.socket.SocketType,
        replica_listener: trio.socket.SocketType | None = None,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        async with trio.open_nursery() as self._nursery:
            if replica_listener is not None:
                self.replica_address = replica_listener.getsockname()[:2]
                self._nursery.start_soon(serve, replica_listener, self._serve_peer, MAX_CALLERS)
            task_status.started()
            await serve(listener, self._serve_peer, MAX_CALLERS)

    async def connect(self, address: Address, nonce: str, source: str = "") -> PeerChannel:
        """Opens an authenticated channel to the launcher with this nonce."""
        with trio.fail_after(CONNECT_TIMEOUT_S):
            channel = await PeerChannel.connect(address, self._key, nonce, source)
            try:
                await channel.send(self._me.nonce)
            except BaseException:
                channel.socket.close()
                raise
        channel.open_stream = partial(self._open_stream, address, nonce)
        return channel

    async def _open_stream(self, usual: Address, nonce: str, chosen: Address | None) -> PeerChannel:
        """Connects over the replica network if that works, as a slow copy is better than none."""
        if chosen is None or trio.current_time() < self._detours.get(chosen[0], -math.inf):
            return await self.connect(usual, nonce)
        try:
            source = self.replica_address[0] if self.replica_address else ""
            return await self.connect(chosen, nonce, source)
        except (Disconnected, trio.TooSlowError) as error:
            reason = str(error) or "timed out"
        channel = await self.connect(usual, nonce)  # if that fails too, the host is to blame
        if chosen[0] not in self._detours:
            self._say(
                f"cannot reach {chosen[0]} on the replica network ({reason}), "
                f"so snapshots come from {usual[0]} while that lasts"
            )
        self._detours[chosen[0]] = trio.current_time() + DETOUR_S
        return channel

    def send(self, to: Member, message: PeerMessage) -> None:
        """Queues a message. Delivery is best effort, as the daemon repeats whatever matters."""
        if to.nonce not in self._queues:
            self._queues[to.nonce] = deque(maxlen=QUEUED), Notifier()
            self._nursery.start_soon(self._deliver, to)
        queue, added = self._queues[to.nonce]
        queue.append(message)
        added.fire()

    async def flush(self) -> None:
        """Waits until every queue is empty."""
        await self._sent.until(lambda: not any(queue for queue, _ in self._queues.values()))

    async def _deliver(self, to: Member) -> None:
        """Sends one peer's queue until it falls idle. Tells the daemon if the peer is gone."""
        queue, added = self._queues[to.nonce]
        try:
            # A killed launcher's old connection breaks; only a new one shows that it is gone.
            for _ in range(2):
                with suppress(Disconnected, trio.TooSlowError):
                    try:
                        channel = await self.connect(to.address, to.nonce)
                    except Absent:
                        self._tell(Probed(to.nonce, alive=False))
                        return
                    except OtherVersion as error:
                        if to.name not in self._mismatched:
                            self._mismatched.add(to.name)
                            self._say(f"cannot talk to host {to.name}: {error}")
                        return
                    with channel:
                        if await self._pump(channel, to, queue, added):
                            return
        finally:
            del self._queues[to.nonce]
            self._sent.fire()

    async def _pump(
        self, channel: SecureChannel, to: Member, queue: deque[PeerMessage], added: Notifier
    ) -> bool:
        """Sends the queue over one connection. Returns True if it fell idle, False if it broke."""

        async def receive_pongs() -> None:
            with suppress(Disconnected):
                while await channel.receive(bool):
                    self._tell(Probed(to.nonce, alive=True))
            nursery.cancel_scope.cancel()

        idle = False
        async with alongside(receive_pongs) as nursery:
            with suppress(Disconnected, trio.TooSlowError):
                while not idle:
                    with trio.move_on_after(IDLE_S):
                        await added.until(lambda: queue)
                    idle = not queue
                    while queue:
                        with trio.fail_after(SEND_TIMEOUT_S):
                            await channel.send(queue.popleft())
                    self._sent.fire()
        return idle

    async def _serve_peer(self, sock: trio.socket.SocketType) -> None:
        with self._pending.wait(CONNECT_TIMEOUT_S):
            channel = await PeerChannel.accept(sock, self._key, self._me.nonce)
            caller = await channel.receive(str)
        while True:
            # A caller that is still there has TCP's keep-alive to show for it.
            match message := await channel.receive(PeerMessage | Replica | Fetch | FetchRecording):
                case LauncherPing():
                    with trio.fail_after(SEND_TIMEOUT_S):
                        await channel.send(True)
                case Report() | Directive():
                    self._tell(Received(caller, message))
                case Push(head, generation):
                    self._ledger.adopt(head, generation)
                case Fetch():
                    await answer_fetch(channel, message, self._buffers, self.replica_address)
                case FetchRecording():
                    with trio.fail_after(SEND_TIMEOUT_S):
                        await channel.send(self.recordings.answer(message))
                case Replica(sender=sender):
                    if sender is not None:
                        channel.open_stream = partial(self._open_stream, sender, caller)
                    try:
                        await accept_replica(channel, message, self._buffers)
                    except OutOfMemory as error:
                        self.on_out_of_memory(str(error))
                        return
