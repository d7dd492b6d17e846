import pytest

from ftd.errors import FtdError
from ftd.protocol.records import Cause, Pruned, Restore, Saving
from ftd.protocol.snapshots import SnapshotId
from ftd.store.catalog import find_checkpoint as find_entry
from ftd.store.catalog import read_catalog
from tests.cli.stored_jobs import LAYOUT


async def lineage(job):
    return [(entry.step, entry.in_lineage) for entry in (await read_catalog(job.store)).entries]


async def find_checkpoint(store, which):
    return (await find_entry(store, which)).commit


async def test_all_unpruned_commits_are_listed_though_the_state_forgets_old_ones(job):
    commits = [await job.commit(step) for step in range(1, 31)]
    await job.append(Pruned((commits[10].folder,), "retention"))
    await job.append(Saving(SnapshotId(31, 0), "checkpoints/unfinished", LAYOUT))
    assert job.ledger.view.state.checkpoints[0].snapshot.step > 1
    assert await lineage(job) == [(step, True) for step in range(1, 31) if step != 11]
    assert await find_checkpoint(job.store, "1") == commits[0]


async def test_the_lineage_follows_restores_back_and_forth(job):
    ten, twenty = await job.commit(10), await job.commit(20)
    await job.generation("n1", Cause("formed"), restore=Restore(SnapshotId(25, 0), layout=LAYOUT))
    thirty = await job.commit(30)
    await job.roll_back(ten)
    assert await find_checkpoint(job.store, None) == ten
    twenty_again = await job.commit(20)
    assert await lineage(job) == [(10, True), (20, False), (30, False), (20, True)]
    assert await find_checkpoint(job.store, "20") == twenty_again
    await job.roll_back(thirty)
    assert await lineage(job) == [(10, True), (20, True), (30, True), (20, False)]
    assert await find_checkpoint(job.store, "20") == twenty
    assert await find_checkpoint(job.store, "latest") == thirty


async def test_a_start_from_another_job_leaves_all_behind(job):
    await job.commit(10)
    await job.open(restore=Restore(SnapshotId(50, -1), "checkpoints/x", "/other"), rolls_back=True)
    with pytest.raises(FtdError, match=r"rolled back past all of its checkpoints.*10 \(step-"):
        await find_checkpoint(job.store, None)


async def test_ways_to_name_a_checkpoint(job):
    with pytest.raises(FtdError, match="has no checkpoints"):
        await find_checkpoint(job.store, None)
    zero, _ = await job.commit(0), await job.commit(7)
    for which in ("0", "000", zero.folder, f"{zero.folder}/", zero.folder.split("/")[1]):
        assert await find_checkpoint(job.store, which) == zero
    for which in ("8", "-1", "", "²"):
        with pytest.raises(FtdError, match=r"no checkpoint .*: 7 \(step-0+7-4\), 0 \(step-0+-2\)"):
            await find_checkpoint(job.store, which)


async def test_the_list_marks_what_is_not_to_be_trusted(shell, job):
    assert shell.out("checkpoint", "list", "store/lm") == "no checkpoints\n"
    ten = await job.commit(10)
    await job.commit(20, nonfinite=("model.w",))
    await job.roll_back(ten)
    _, good, bad = shell.out("checkpoint", "list", "store/lm").splitlines()
    assert good.startswith("10 ") and good.endswith(ten.folder)
    assert bad.endswith("not in the job's lineage; NON-FINITE: model.w")
    listed = shell.json("checkpoint", "list", "store/lm")
    assert [(c["step"], c["finite"], c["in_lineage"]) for c in listed] == [
        (10, True, True),
        (20, False, False),
    ]
