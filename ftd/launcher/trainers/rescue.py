"""Carries out a rescue: copies the last finished step out of the trainers that survived a failure.

`ftd.core.checkpoint.rescue` chooses the step, and who copies which share of it.
"""

from collections.abc import Mapping
from contextlib import suppress

import trio

from ftd.core import timing
from ftd.core.checkpoint.rescue import plan_rescue, rescue_timeout
from ftd.launcher.context import LauncherContext
from ftd.launcher.snapshots.shared_memory import OutOfMemory
from ftd.launcher.trainers.link import TrainerLink
from ftd.protocol.records import Generation
from ftd.protocol.trainer import Freeze
from ftd.tasks import Notifier, alongside


async def rescue(
    context: LauncherContext,
    generation: Generation,
    links: Mapping[int, TrainerLink],
    changed: Notifier,
) -> None:
    """Freezes the survivors, collects their offers, and has them write a full snapshot.

    It ends early if the job goes on without it. `changed` fires on news of any trainer.
    """

    async def give_up_when_superseded() -> None:
        await context.orders.until(lambda orders: orders.generation != generation.number)
        nursery.cancel_scope.cancel()

    for link in links.values():
        if link.has_exited and not link.sealing:
            link.release_slots()
    frozen = [link for link in links.values() if _may_offer(link)]
    patience_s = context.orders.value.rescue_s or timing.HURRIED_RESCUE_S
    size = max((holding.size for holding in context.facts.value.holdings), default=0)
    snapshot_s = max((link.slowest_snapshot_s for link in links.values()), default=0)
    timeout = rescue_timeout(patience_s, snapshot_s, size)
    async with alongside(give_up_when_superseded) as nursery:
        with trio.move_on_after(timeout):
            for link in frozen:
                await link.send(Freeze(patience_s))
            await changed.until(
                lambda: all(x.offer or not (_may_offer(x) and x.connected) for x in frozen)
            )
        steps = {x.local_rank: x.offer.step for x in frozen if x.offer and x.offer.step is not None}
        saved_step = generation.restore.snapshot.step if generation.restore else 0
        if plan := plan_rescue(steps, saved_step, context.me.nproc):
            with trio.move_on_after(timeout) as copying:
                async with trio.open_nursery() as copiers:
                    for local_rank, shares in plan.shares.items():
                        copiers.start_soon(_copy, links[local_rank], shares)
            if copying.cancelled_caught:
                context.say(f"the rescue of step {plan.step} was given up after {timeout:.0f} s")
        elif frozen and not steps and snapshot_s:
            context.say(
                "this host takes no part in the rescue: no rank got back to a step boundary"
            )


def _may_offer(link: TrainerLink) -> bool:
    return link.can_rescue and not link.has_exited


async def _copy(link: TrainerLink, shares: list[int]) -> None:
    assert link.offer is not None
    with suppress(OutOfMemory):
        for share in shares:
            if link.offer.sizes[share]:
                await link.rescue(share)
