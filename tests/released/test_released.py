"""What a released ftd wrote still opens whole. A new field is fine if it has a default."""

import json
import pkgutil
import shutil
from pathlib import Path

import msgspec
import pytest

from ftd.daemon.drains import EJECTION, DrainTable
from ftd.daemon.keys import load_keys, rotate
from ftd.health.state_file import load_health_state
from ftd.protocol import framing, gossip
from ftd.protocol.sealing import Frame, KeyRing, Kind
from ftd.store.ledger import Ledger
from ftd.store.manifest import decode_manifest
from ftd.store.opening import open_store
from tests.cli.support import status_at, until

RELEASE = Path(__file__).with_name("37ecfeb")
JOBS = ["ddp", "fsdp2"]
# The fixtures name each frame's type by where it was defined in their release.
MOVED = {
    "ftd.launcher.endpoint:Identity": "ftd.launcher.rendezvous.endpoint:JobIdentity",
    "ftd.launcher.transfer:Fetch": "ftd.launcher.snapshots.transfer:Fetch",
    "ftd.launcher.transfer:Replica": "ftd.launcher.snapshots.transfer:Replica",
    "ftd.protocol.job:LauncherEvent": "ftd.protocol.job.launcher:LauncherEvent",
    "ftd.protocol.job:LauncherOrder": "ftd.protocol.job.launcher:LauncherOrder",
    "ftd.protocol.job:PeerMessage": "ftd.protocol.job.peers:PeerMessage",
    "ftd.protocol.job:Progress": "ftd.protocol.job.progress:Progress",
    "ftd.protocol.job:TrainerOrders": "ftd.protocol.job.progress:TrainerOrders",
    "ftd.protocol.warm:Cold": "ftd.protocol.forkserver:ColdFallback",
    "ftd.protocol.warm:Exited": "ftd.protocol.forkserver:Exited",
    "ftd.protocol.warm:Kill": "ftd.protocol.forkserver:Kill",
    "ftd.protocol.warm:Killed": "ftd.protocol.forkserver:Killed",
    "ftd.protocol.warm:Prepare": "ftd.protocol.forkserver:Prepare",
    "ftd.protocol.warm:Spawn": "ftd.protocol.forkserver:Spawn",
    "ftd.protocol.warm:Started": "ftd.protocol.forkserver:Started",
    "ftd.protocol.warm:Warm": "ftd.protocol.forkserver:Ready",
}


def lost(stored, kept, path=""):
    """The places in `stored` that `kept` lacks, or holds another value at."""
    if isinstance(stored, dict) and isinstance(kept, dict):
        places = {key: (value, kept.get(key, ...)) for key, value in stored.items()}
    elif isinstance(stored, list) and isinstance(kept, list) and len(kept) >= len(stored):
        places = dict(enumerate(zip(stored, kept, strict=False)))  # some structs are arrays
    else:
        return [] if stored == kept else [path]
    return [place for key, pair in places.items() for place in lost(*pair, f"{path}/{key}")]


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def test_every_frame_decodes_whole():
    lines = (RELEASE / "frames.txt").read_text().splitlines()
    assert lines
    for name, digits in map(str.split, lines):
        frames = framing.FrameBuffer()
        frames.feed(bytes.fromhex(digits))
        payload = bytes(frames.take())
        if name.startswith(gossip.__name__):
            message = gossip.decode(payload)
        else:
            message = framing.decode(payload, pkgutil.resolve_name(MOVED.get(name, name)))
        again = framing.frame(message)[framing.PREFIX_BYTES :]
        assert not lost(*map(msgspec.msgpack.decode, (payload, again)), type(message).__name__)


def test_fields_that_travel_without_names_keep_their_order():
    for name, fields in json.loads((RELEASE / "field_orders.json").read_text()).items():
        assert list(pkgutil.resolve_name(name).__struct_fields__[: len(fields)]) == fields


def test_a_sealed_datagram_opens_with_the_stored_keys():
    keys = KeyRing(load_keys(str(RELEASE / "daemon/cluster.key")))
    opened = keys.open(bytes.fromhex((RELEASE / "datagram.txt").read_text()))
    assert opened == Frame(Kind.DATAGRAM, b"sender..", b"receiver", 9, b"hello")


def test_a_rotation_of_keys_goes_on(tmp_path):
    path = str(shutil.copy(RELEASE / "daemon/cluster.key", tmp_path))
    rotate(path, "promote")
    assert load_keys(path) == [b"\2" * 32, b"\1" * 32]


@pytest.mark.parametrize("job", ["every-record", *JOBS])
async def test_a_ledger_opens_whole(job):
    stored = [json.loads(p.read_bytes()) for p in sorted((RELEASE / job / "ledger").iterdir())]
    async with open_store(str(RELEASE / job)) as store:
        records = await Ledger(store).records()
    assert len(records) == len(stored) > 0
    assert not lost(stored, as_json(records))


def test_the_commands_tell_the_story_of_every_record(shell):
    job = RELEASE / "every-record"
    history = shell.json("history", job)
    assert len(history["generations"]) == 4
    assert [notice["causes"][0]["kind"] for notice in history["notices"]] == ["slow"]
    assert "keeps crashing the job" in shell.out("history", job)
    assert shell.run("report", job, "-o", "report.html").returncode == 0
    assert "every-record" in (shell.folder / "report.html").read_text()


@pytest.mark.parametrize("job", JOBS)
def test_a_checkpoint_opens_whole(shell, job):
    [path] = (RELEASE / job).glob("checkpoints/*/manifest.json")
    manifest = decode_manifest(path.read_bytes(), str(path))
    assert not lost(json.loads(path.read_bytes())["manifest"], as_json(manifest))
    assert shell.run("checkpoint", "verify", RELEASE / job).returncode == 0


def test_the_daemons_files_open_whole():
    state, health = RELEASE / "daemon/state.json", RELEASE / "daemon/state.json.health"
    drains = DrainTable(str(state), lambda: None).entries
    assert set(drains) == {"gpu01", "gpu02", EJECTION}
    assert not lost(json.loads(state.read_bytes())["drains"], as_json(list(drains.values())))
    assert not lost(json.loads(health.read_bytes()), as_json(load_health_state(str(health))))


def test_a_daemon_keeps_the_stored_drains_and_verdicts(shell):
    shutil.copytree(RELEASE / "daemon", shell.folder, dirs_exist_ok=True)
    config = shell.folder / "ftd.toml"
    config.write_text('node_name = "gpu01"\nstate_file = "state.json"\nmetrics.enabled = false\n')
    shell.start("daemon", "--config", config)
    status = until(lambda: status_at(shell.env["FTD_SOCKET"]))
    assert {d.host: d.reason for d in status.drains if d.drained} == {"gpu01": "a fan"}
    assert status.ejection_paused == "a hot room"
    assert status.health.level == "failed"
    assert "GPU 1 fell off the bus" in status.health.reason


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.long
def test_a_job_resumes_to_the_weights_of_an_undisturbed_run(shell, job):
    shutil.copytree(RELEASE / job, shell.folder / "store" / job)
    done = shell.run(
        *("run", "--nproc-per-node", 2, "--store", "store", "--rdzv-id", job),
        *(RELEASE.with_name("train.py"), shell.folder, job, 24),
    )
    assert done.returncode == 0, done.stderr
    for name in ("rank0.json", "rank1.json"):
        result = json.loads((shell.folder / name).read_text())
        expected = json.loads((RELEASE / "undisturbed" / name).read_text())
        assert result["first"] == 12
        assert result["draws"] == expected["draws"]
        assert result["weights"] == pytest.approx(expected["weights"], rel=0, abs=1e-12)
