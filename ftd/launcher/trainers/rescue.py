"""Saves the newest boundary that any of this host's trainers still holds, as a full copy."""

from collections.abc import Collection
from contextlib import suppress

import trio

from ftd.cell import Notifier
from ftd.core import timing
from ftd.launcher.context import LauncherContext
from ftd.launcher.snapshots.shared_memory import OutOfMemory
from ftd.launcher.trainers.link import TrainerLink
from ftd.protocol.records import Generation
from ftd.protocol.trainer import Freeze

OFFER_S = 3.0
SLOWEST_COPY = 500e6  # bytes a second
# Over the slowest snapshot: a rescue plans afresh, may need a new slot, and shares the GIL.
SLOWER = 10


async def rescue(
    host: LauncherContext,
    generation: Generation,
    trainers: Collection[TrainerLink],
    changed: Notifier,
) -> None:
    """Ends early if the job goes on without it. `changed` fires on news of any trainer."""

    async def give_up_when_superseded() -> None:
        await host.orders.until(lambda orders: orders.generation != generation.number)
        nursery.cancel_scope.cancel()

    for trainer in trainers:
        if trainer.has_exited and not trainer.sealing:
            trainer.give_back()
    frozen = [trainer for trainer in trainers if trainer.can_rescue and not trainer.has_exited]
    patience_s = host.orders.value.rescue_s or timing.HURRIED_RESCUE_S
    size = max((holding.size for holding in host.facts.value.holdings), default=0)
    snapshot_s = max((trainer.slowest_snapshot_s for trainer in trainers), default=0)
    work_s = patience_s + OFFER_S + SLOWER * max(snapshot_s, size / SLOWEST_COPY)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(give_up_when_superseded)
        with trio.move_on_after(work_s):
            for trainer in frozen:
                await trainer.send(Freeze(patience_s))
            await changed.until(
                lambda: all(t.offer or t.has_exited or not t.connected for t in frozen)
            )
        steps = {t: t.offer.step for t in frozen if t.offer and t.offer.step is not None}
        if (best := max(steps.values(), default=0)) > generation.start_step:
            able = [trainer for trainer, step in steps.items() if step == best]
            with trio.move_on_after(work_s) as copying:
                await _copy(able, host.me.nproc)
            if copying.cancelled_caught:
                host.say(f"the rescue of step {best} was given up after {work_s:.0f} s")
        elif frozen and not steps and snapshot_s:
            host.say("this host takes no part in the rescue: no rank got back to a step boundary")
        nursery.cancel_scope.cancel()


async def _copy(able: list[TrainerLink], nproc: int) -> None:
    """Those that can also write the shares of those that cannot."""
    shares = {trainer.local_rank: [trainer.local_rank] for trainer in able}
    orphans = [share for share in range(nproc) if share not in shares]
    for index, share in enumerate(orphans):
        shares[able[index % len(able)].local_rank].append(share)

    async def copy(trainer: TrainerLink) -> None:
        assert trainer.offer is not None
        with suppress(OutOfMemory):
            for share in shares[trainer.local_rank]:
                if trainer.offer.sizes[share]:
                    await trainer.rescue(share)

    async with trio.open_nursery() as nursery:
        for trainer in able:
            nursery.start_soon(copy, trainer)
