"""Shortens a step's hang limit in a job that recovers in place, where a verdict is cheap.

`hangs.py` times a stall that nothing explains. Here the stall samples do explain it: ranks wait for
their peers, and one host's ranks neither wait nor work. That may still be a long sleep, and a wrong
verdict costs the host its set-up and teaches the job nothing, as the sleep never ends. So a host is
judged early only once. Its next stall gets the ordinary limit, and is learnt if it ends.
"""

from collections.abc import Collection

from ftd.core.detection.hang_blame import EarlyHang, gathered_stacks, hosts_of, stall_samples
from ftd.core.detection.hang_suspects import awaited_ranks, is_borne_out
from ftd.core.detection.hangs import HangWatch
from ftd.core.detection.prospects import cost_of_losing, recovers_in_place
from ftd.core.membership.roll_call import RollCall
from ftd.protocol.job.progress import STALLED_S

# Hangs on one host after another, this close together, point at something that they share.
SPATE_S = 3600.0


def find_early_hang(
    roll: RollCall, watch: HangWatch, hung_lately: Collection[str], now: float
) -> EarlyHang | None:
    """Returns what the samples show, if the job's state and its past allow an early verdict."""
    if now - watch.still_since < STALLED_S or not _may_judge_early(roll, watch):
        return None
    ranks = awaited_ranks(range(roll.generation.world_size), stall_samples(roll))
    hosts = hosts_of(roll, ranks)
    if len(hosts) != 1 or hosts[0] in hung_lately:
        return None
    member = next(m for m in roll.generation.members if m.name == hosts[0])
    limit_s = roll.pace.awaited_step(watch.longest_quiet_step_s, cost_of_losing(roll, member))
    if (roll.reached - roll.generation.detector_state.hang_step) * roll.step_s < SPATE_S:
        limit_s *= 2 ** max(len(hung_lately) - 1, 0)
    return EarlyHang(frozenset(ranks), limit_s) if limit_s < watch.limits.quiet_s else None


def _may_judge_early(roll: RollCall, watch: HangWatch) -> bool:
    settings, generation = roll.settings, roll.generation
    counts = generation.restart_counts
    return (
        settings.hang_timeout is None
        and recovers_in_place(roll)
        and watch.is_in_known_step
        and roll.reached != generation.detector_state.hang_step  # which has its second chance
        # The verdict would fail the job.
        and (
            settings.max_restarts is None
            or counts.restarts - counts.excused < settings.max_restarts
        )
    )


def stacks_agree(roll: RollCall, hang: EarlyHang, inspection: str) -> bool:
    """Whether the stacks, which also show the ranks that send no sample, bear the samples out."""
    spans, seen = roll.generation.ranks().values(), stall_samples(roll)
    elsewhere = (rank for span in spans if hang.ranks.isdisjoint(span) for rank in span)
    silent = {rank for rank in elsewhere if rank not in seen}
    return is_borne_out(hang.ranks, silent, gathered_stacks(roll.present, inspection))
