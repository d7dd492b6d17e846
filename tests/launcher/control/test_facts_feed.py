import trio
from msgspec.structs import replace

from ftd.launcher.control.facts_feed import LONGEST_DELAY_S, FactsFeed
from ftd.protocol.job.facts import Holding, HostFacts
from ftd.protocol.snapshots import Layout, SnapshotId

RUNNING = HostFacts(trainers="running")


def holding(ranks, step=5, final=False):
    held = Holding(SnapshotId(step, 1, final), Layout(8, 8, "model"), False, tuple(range(ranks)))
    return replace(RUNNING, holdings=(held,))


async def test_only_the_files_of_a_routine_snapshot_wait_for_each_other(autojump_clock, nursery):
    told = []
    feed = FactsFeed(told.append)
    nursery.start_soon(feed.run)
    for facts in (RUNNING, *map(holding, range(1, 9))):
        feed.changed(facts)
    await trio.sleep(2 * LONGEST_DELAY_S)
    assert told == [RUNNING, holding(8)]

    urgent = [holding(1, 7, final=True), replace(holding(1, 8), trainers="stopped")]
    for facts in (holding(1, 6), *urgent):
        feed.changed(facts)
    assert told[2:] == urgent
    await trio.sleep(2 * LONGEST_DELAY_S)
    assert told[2:] == urgent
