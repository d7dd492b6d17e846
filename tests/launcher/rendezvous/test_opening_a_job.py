"""What a host makes of a job's folder that has lost files, or that is not where it was."""

import shutil

import pytest
import trio
import trio.testing
from msgspec.structs import replace

from ftd.core import timing
from ftd.errors import FtdError
from ftd.launcher.options import CommandIdentity
from ftd.launcher.rendezvous import abandoned, endpoint, last_seen, mounts
from ftd.launcher.rendezvous.copied_job import CopiedJobGuard
from ftd.launcher.rendezvous.discovery import JobDiscovery
from ftd.launcher.rendezvous.last_seen import LastSeenGuard
from ftd.launcher.rendezvous.open_job import find_start, open_job
from ftd.network import listen_on
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.peers import LauncherPing, Push, Report
from ftd.protocol.records import Cause, Ended, Restore, Settings
from ftd.protocol.snapshots import SnapshotId
from ftd.store.base import HEARTBEAT_KEY
from ftd.store.ledger import Ledger, record_key
from ftd.tasks import Cell
from tests.cli.jobs.test_long_ledgers import TINY
from tests.cli.stored_jobs import stored_job
from tests.store.support import until


@pytest.fixture(autouse=True)
def hurry(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(abandoned, "TAKEOVER_S", 0)
    shorter = {"TAKEOVER_LEASE_REFUSED_S": 0.3, "POLL_S": 0.02, "HEARTBEAT_S": 0.05}
    for name, seconds in shorter.items():
        monkeypatch.setattr(timing, name, seconds)


@pytest.fixture
async def job(tmp_path):
    """Commits in records 3 and 5. Its hosts were killed."""
    async with stored_job(tmp_path / "mnt/store/lm-1") as job:
        await job.store.create("key", bytes(32))
        await job.store.put(HEARTBEAT_KEY, b"n1 0")
        job.commits = [await job.commit(step, TINY) for step in (10, 20)]
        yield job


async def reopen(job, resume_from=None):
    return (await open_job(job.store, Ledger(job.store), "lm-1", resume_from))[0]


async def lose(job, *keys):
    for key in keys:
        await job.store.delete(record_key(key) if isinstance(key, int) else key)


@pytest.mark.parametrize("lost", [range(6), [3, 4, 5]])
@pytest.mark.parametrize("name", ["20", "latest", "step-000000020-4"])
async def test_a_new_ledger_begins_only_from_the_newest_checkpoint(job, lost, name):
    await lose(job, HEARTBEAT_KEY, *lost)
    for stale in (None, "10", "/elsewhere/checkpoints/step-000000020-4"):
        with pytest.raises(FtdError, match=r"--resume-from /\S+/checkpoints/step-000000020-4 "):
            await reopen(job, stale)
    view = await reopen(job, name)
    assert view.head.seq == 5 and view.state.job != job.ledger.view.state.job
    assert await reopen(job, name) == view
    start = await find_start(job.store, view, name)
    assert (start.folder, start.origin) == (job.commits[1].folder, job.store.location)
    with pytest.raises(FtdError, match="--resume-from"):
        await reopen(job)  # no host has opened the new ledger, so it holds no restore point yet


async def test_the_checkpoint_that_is_named_is_whole(job):
    await job.store.delete_folder("ledger")
    await lose(job, HEARTBEAT_KEY, f"{job.commits[1].folder}/shared-00000.safetensors")
    with pytest.raises(FtdError, match="of step 10"):
        await reopen(job)
    await lose(job, f"{job.commits[0].folder}/manifest.json")
    with pytest.raises(FtdError, match=r"no folder in checkpoints/ is whole.*new --rdzv-id"):
        await reopen(job)


@pytest.mark.parametrize("lost", [["key"], [0, 1], range(6)])
async def test_a_running_job_is_not_mended_under_its_hosts(job, lost, monkeypatch):
    async def beat():
        for count in range(10**6):
            await job.store.put(HEARTBEAT_KEY, b"n1 %d" % count)

    monkeypatch.setattr(timing, "TAKEOVER_LEASE_REFUSED_S", 60)
    await lose(job, *lost)
    before = await job.store.list("ledger"), await job.store.get("key")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(beat)
        with pytest.raises(FtdError, match=r"is running but has lost.*`ftd stop`"):
            await reopen(job, "20")
        nursery.cancel_scope.cancel()
    assert (await job.store.list("ledger"), await job.store.get("key")) == before


async def test_a_dead_job_goes_on_without_its_key_and_its_generation(job):
    await lose(job, "key", 0, 1, 2)
    assert (await reopen(job)).head == job.ledger.view.head
    assert await job.store.get("key") not in (None, bytes(32))


async def test_a_lost_start_from_another_job_is_not_taken_for_scratch(job):
    foreign = Restore(SnapshotId(50, -1), "checkpoints/x", "/other")
    settings = Settings(resume_from="/other/checkpoints/x")
    await job.generation("n1", Cause("opened"), opens=settings, restore=foreign, rolls_back=True)
    await job.append(Ended("stopped", ""))
    await lose(job, 6)
    with pytest.raises(FtdError, match="where --resume-from /other/checkpoints/x had led"):
        await reopen(job, settings.resume_from)


async def test_a_run_without_an_id_passes_over_a_folder_with_only_checkpoints(job, tmp_path):
    await job.store.delete_folder("ledger")
    discovery = JobDiscovery(
        str(tmp_path / "mnt/store"), CommandIdentity("l", "lm", False), "n1", print
    )
    assert await discovery.find(None, 1) == "lm-2"


async def test_only_pings_reach_hosts_whose_heartbeat_has_not_shown(job):
    found, sent = job.ledger.view, []
    [member], view = found.generation.members, Cell(found)
    guard = CopiedJobGuard(job.store, view, bytes(32), lambda to, message: sent.append(message))
    report = Report(replace(member, nonce="me"), 5, 0, HostFacts())
    await job.open("takeover", rolls_back=True)
    for message in (report, Push(job.ledger.view.head, None), LauncherPing()):
        guard.send(member, message)
    get, beats = job.store.get, iter([b"n1 7", b"n1 7", b"other 1", b"other 2", b"n1 8"])

    async def next_beat(key):
        assert sent == [LauncherPing()]
        return next(beats) if key == HEARTBEAT_KEY else await get(key)

    job.store.get = next_beat
    await guard.verify()
    assert sent == [LauncherPing(), report] and not list(beats)


def host(tmp_path, said=None):
    return LastSeenGuard(str(tmp_path / "mnt/store"), "lm-1", (said or []).append)


async def take_note(job, tmp_path):
    async with host(tmp_path).recording(job.store.location, Cell(job.ledger.view)):
        pass


@pytest.mark.parametrize("deleted", ["mnt/store/lm-1", "mnt/store", "mnt"])
async def test_a_store_that_was_deleted_can_be_used_again(job, tmp_path, deleted):
    await take_note(job, tmp_path)
    shutil.rmtree(tmp_path / deleted)
    await host(tmp_path, said := ["nothing more"]).wait_for_store(0)
    assert said == ["nothing more"]


@pytest.mark.parametrize("sign", ["mount", "fstab", "folder"])
async def test_a_store_that_seems_away_is_refused_until_it_is_back_or_made(
    job, tmp_path, monkeypatch, sign
):
    point, mounted, fstab = tmp_path / "mnt", tmp_path / "mounts", tmp_path / "fstab"
    monkeypatch.setattr(mounts, "MOUNTED", str(mounted))
    monkeypatch.setattr(mounts, "CONFIGURED", str(fstab))
    root, entry = "/dev/root / ext4 rw 0 0\n", f"server:/x {point} nfs4 rw 0 0\n"
    mounted.write_text(root + entry * (sign == "mount"))
    fstab.write_text(entry if sign == "fstab" else f"# {entry}/dev/sdb {point} auto nofail 0 0")
    if sign == "mount":
        await job.append(Ended("finished", ""))
    if sign != "fstab":
        await take_note(job, tmp_path)
    mounted.write_text(root)
    point.rename(tmp_path / "away")
    point.mkdir()
    with pytest.raises(FtdError, match=f"{point}.*mkdir -p {point}/store/lm-1/ledger$"):
        await host(tmp_path).wait_for_store(0)
    assert not list(point.iterdir())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(host(tmp_path, said := [""]).wait_for_store, 60)
        await until(lambda: "waiting" in said[-1])
        (point / "store/lm-1/ledger").mkdir(parents=True)


async def test_a_host_with_no_note_learns_of_the_job_from_the_endpoint(job, tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "VISIBLE_S", 1)
    with listen_on("127.0.0.1") as free:
        address = free.getsockname()
    store, said = str(tmp_path / "mnt/store"), []
    theirs = endpoint.JobIdentity("lm-1", job.ledger.view.state.job, job.store.location, "n1")
    mine = replace(theirs, job="", host="n2")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(endpoint.check_endpoint, store, address, theirs, said.append)
        await trio.testing.wait_all_tasks_blocked()
        await endpoint.check_before_creating(store, address, mine)
        assert not said
        with pytest.raises(FtdError, match="do not see the same store"):
            await endpoint.check_before_creating(str(tmp_path / "bare"), address, mine)
        await until(lambda: said)
        nursery.cancel_scope.cancel()
    assert not (tmp_path / "bare").exists()


async def test_a_note_that_cannot_be_kept_costs_one_line(job, tmp_path):
    (tmp_path / "state").touch()
    note = host(tmp_path, said := [""])
    await note.wait_for_store(0)
    async with note.recording(job.store.location, Cell(job.ledger.view)):
        pass
    assert len(said) == 2 and "XDG_STATE_HOME" in said[1]


async def test_only_the_newest_notes_are_kept(job, tmp_path, monkeypatch):
    monkeypatch.setattr(last_seen, "NOTES_KEPT", 2)
    for name in "abcd":
        async with LastSeenGuard(str(tmp_path), name, print).recording(name, Cell(job.ledger.view)):
            pass
    assert len(list(last_seen.notes_folder().iterdir())) == 2
