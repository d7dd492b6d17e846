"""A spare's trainers, which do the script's set-up alone and then wait to be admitted."""

from contextlib import suppress

import trio
from msgspec.structs import replace

from ftd.core.detection import signal_blame
from ftd.launcher.context import LauncherContext
from ftd.launcher.recordings import FetchRecording
from ftd.launcher.trainers.spawning import start_trainers
from ftd.network import listen_on
from ftd.protocol.channel import Channel
from ftd.protocol.forkserver import Exited
from ftd.protocol.framing import Disconnected
from ftd.protocol.job.in_place import Fitness, StandBy, Standby
from ftd.protocol.records import Generation, Member
from ftd.protocol.trainer import Crashed, Quit, Recorded, StandsBy, WantsRecording
from ftd.tasks import Notifier

FETCH_S = 60.0
FETCH_AGAIN_S = 0.5
DONORS = 3  # asked in each round
STARTS = 3  # of trainers that get killed


class StandbyTrainers:
    """Carries out one `StandBy` order, and keeps `HostFacts.standby` up to date."""

    def __init__(self, context: LauncherContext, order: StandBy) -> None:
        self.order = order
        self.channels: dict[int, Channel] = {}  # of the trainers that are ready, by local rank
        self._context = context
        self._recordings: list[bytes] = []
        self._fitness: dict[int, Fitness] = {}
        self._problem, self._was_killed = "", False
        self._scope, self._over, self._changed = trio.CancelScope(), trio.Event(), Notifier()

    async def run(self) -> None:
        """Returns after `release`, or once the trainers have failed for good."""
        context, since = self._context, self.order.since
        context.say("doing the script's set-up alone, to join in place")
        try:
            with self._scope:
                for _ in range(STARTS):
                    context.update_facts(standby=Standby(since))
                    await self._stand_by()
                    if not self._was_killed:
                        break
                    context.say(self._problem)
                context.say(f"this host cannot join in place: {self._problem}")
                context.update_facts(standby=Standby(since, problem=self._problem))
        finally:
            self._over.set()

    async def _stand_by(self) -> None:
        """Starts the trainers, and returns when one has failed and all are gone."""
        context = self._context
        self._problem, self._was_killed, self._fitness, self.channels = "", False, {}, {}
        if not (self._recordings or await self._fetch_recordings()):
            self._problem = f"no member sent its recording of the set-up in {FETCH_S:g} s"
            return
        context.fork_server.on_exit = self._on_exit
        context.gpu_release.trainers_start()
        with listen_on(context.me.address[0]) as own_store:
            alone = self._as_generation(own_store.getsockname()[1])
            # A spawn that is cut short would leave the fork server with half a message.
            with trio.CancelScope(shield=context.fork_server.ready.value):
                await start_trainers(context, alone, own_store, stands_by=True)
        await self._changed.until(lambda: self._problem or len(self._fitness) == context.me.nproc)
        if not self._problem:
            context.say("set up, and standing by")
            context.update_facts(standby=Standby(self.order.since, self._fitness[0]))
            await self._changed.until(lambda: self._problem)
            context.update_facts(standby=Standby(self.order.since))
        await self.kill()

    async def _fetch_recordings(self) -> bool:
        context = self._context
        with trio.move_on_after(FETCH_S):
            while True:
                generation = context.view.value.generation
                others = [m for m in (generation.members if generation else ()) if m != context.me]
                for donor in others[::-1][:DONORS]:  # rank 0's set-up is the least typical
                    with suppress(Disconnected, trio.TooSlowError):
                        if all(fetched := await self._fetch_from(donor)):
                            self._recordings = fetched
                            return True
                await trio.sleep(FETCH_AGAIN_S)
        return False

    async def _fetch_from(self, donor: Member) -> list[bytes]:
        fetched = []
        with await self._context.peers.connect(donor.address, donor.nonce) as channel:
            for local_rank in range(self._context.me.nproc):
                with trio.fail_after(FETCH_S / DONORS):
                    await channel.send(FetchRecording(self.order.since, local_rank))
                    fetched.append(await channel.receive(bytes | None) or b"")
        return fetched

    def _as_generation(self, port: int) -> Generation:
        """Returns the generation that the script is to see: this host last, and its own master."""
        me, current = self._context.me, self._context.view.value.generation
        assert current is not None
        hosts, rest = divmod(self.order.first_rank, me.nproc)
        sizes = [me.nproc] * hosts + [rest] * bool(rest)
        absent = (replace(me, nonce=f"absent-{i}", nproc=size) for i, size in enumerate(sizes))
        return replace(current, members=(*absent, me), training=True, master_port=port)

    async def serve(self, channel: Channel, hello: WantsRecording | StandsBy | Crashed) -> None:
        """Answers one of the trainers. A ready one's channel stays open for as long as it does."""
        if not 0 <= hello.local_rank < len(self._recordings):
            return
        if isinstance(hello, WantsRecording):
            await channel.send(Recorded(self._recordings[hello.local_rank]))
        elif isinstance(hello, Crashed):
            if not self._problem and hello.raised.traceback:
                for line in hello.raised.traceback.splitlines():
                    self._context.say(f"  {line}")
            self._fail(f"its set-up raised {hello.raised.summary}")
            await channel.send(Quit())
        elif hello.fitness.no_joins:
            self._fail(hello.fitness.no_joins)
        else:
            self.channels[hello.local_rank], self._fitness[hello.local_rank] = (
                channel,
                hello.fitness,
            )
            self._changed.fire()
            await channel.receive(None)

    def _on_exit(self, exited: Exited) -> None:
        summary = signal_blame.exit_failure(exited.local_rank, exited.code).summary
        self._was_killed |= exited.code < 0 and not self._problem
        self._fail(f"a trainer that was setting up alone has ended: {summary}")

    def _fail(self, problem: str) -> None:
        self._problem = self._problem or problem
        self._changed.fire()

    async def release(self) -> None:
        """Stops looking after the trainers, which the caller then admits or kills."""
        self._scope.cancel()
        await self._over.wait()
        self._context.update_facts(standby=None)

    async def kill(self) -> None:
        self._problem = self._problem or "it was killed"
        await self._context.fork_server.kill()
        await self._context.gpu_release.wait()
