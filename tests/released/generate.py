"""Writes one release's fixtures, with that release's code. They are never written again.

`37ecfeb/` came from a checkout of that commit in RELEASE, with torch 2.13.0:

    PYTHONPATH=RELEASE python tests/released/generate.py /tmp/ftd-fixture
    cp -r /tmp/ftd-fixture/out tests/released/37ecfeb

For a later release, add what is new to `WIRE` and `write_ledger`, and keep the older folders.
"""

import importlib
import json
import pkgutil
import random
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import trio
from msgspec import inspect
from msgspec.structs import replace

import ftd.protocol
from ftd.core.health.findings import Finding
from ftd.core.health.gpus import GpuBaseline
from ftd.core.health.policy import STATE_FORMAT, HealthState
from ftd.core.health.readings import Gpu
from ftd.core.health.verdicts import CheckVerdict, Offences
from ftd.daemon.drains import EJECTION, DrainTable
from ftd.daemon.keys import create_key, rotate
from ftd.health.state_file import health_file_beside, save_health_state
from ftd.protocol import records as r
from ftd.protocol.framing import frame
from ftd.protocol.sealing import Frame, KeyRing, Kind
from ftd.protocol.snapshots import Layout, SnapshotId
from ftd.store.ledger import Ledger
from ftd.store.opening import open_store

# What receivers decode frames as. All other types travel inside these.
WIRE = {
    "ftd.protocol.control": "Hello Refused Welcome Status JobReply DrainAccepted",
    "ftd.protocol.gossip": "Packet State",
    "ftd.protocol.job.launcher": "LauncherEvent LauncherOrder",
    "ftd.protocol.job.peers": "PeerMessage",
    "ftd.protocol.job.progress": "TrainerOrders Progress",
    "ftd.protocol.trainer": "Contact Attach Crashed FromTrainer RestorePoint Readable Leased "
    "Denied Freeze Rescue Quit",
    "ftd.protocol.forkserver": "Prepare ColdFallback Ready Spawn Started Exited Kill Killed",
    "ftd.launcher.rendezvous.endpoint": "JobIdentity",
    "ftd.launcher.snapshots.transfer": "Replica Fetch",
}
HALFWAY, STEPS = 12, 24


class Filler:
    """Makes values with no field at its default, and notes each choice that it makes."""

    def __init__(self):
        self.random, self.seen = random.Random(0), set()

    def make(self, kind, place="", default=msgspec.NODEFAULT):
        match kind:
            case inspect.StructType():
                self.seen.add(kind.cls)
                name = kind.cls.__name__
                return kind.cls(
                    **{
                        f.name: self.make(f.type, f"{name}.{f.name}", f.default)
                        for f in kind.fields
                    }
                )
            case inspect.UnionType():
                arms = [arm for arm in kind.types if not isinstance(arm, inspect.NoneType)]
                return self.make(self._choose(arms, place), place, default)
            case inspect.LiteralType():
                return self._choose([value for value in kind.values if value != default], place)
            case inspect.VarTupleType():
                return (self.make(kind.item_type, place),)
            case inspect.TupleType():
                return tuple(self.make(item, place) for item in kind.item_types)
            case inspect.DictType():
                return {self.make(kind.key_type, place): self.make(kind.value_type, place)}
        return {
            inspect.BoolType: default is not True,
            inspect.IntType: self.random.randrange(4, 60),
            inspect.FloatType: self.random.randrange(60) + 0.5,
            inspect.StrType: place.partition(".")[2],
            inspect.BytesType: self.random.randbytes(8),
        }[type(kind)]

    def _choose(self, options, place):
        index = self.random.randrange(len(options))
        self.seen.add((place, index))
        return options[index]


def write_frames(path):
    """A frame is kept if it holds a type, an arm of a union or a literal that is new."""
    filler, lines = Filler(), []
    for module, names in WIRE.items():
        for name in names.split():
            kind = inspect.type_info(getattr(importlib.import_module(module), name))
            for attempt in range(1000):
                known = len(filler.seen)
                message = filler.make(kind, name)
                if attempt == 0 or len(filler.seen) > known:
                    lines.append(f"{module}:{name} {frame(message).hex()}\n")
    for found in pkgutil.walk_packages(ftd.protocol.__path__, "ftd.protocol."):
        for name, value in vars(importlib.import_module(found.name)).items():
            if isinstance(value, msgspec.StructMeta) and not value.__subclasses__():
                assert value in filler.seen or name.startswith("_"), f"WIRE lacks {value}"
    path.write_text("".join(lines))
    # Their fields have no names on the wire, so only this shows a swap.
    structs = (value for value in filler.seen if isinstance(value, type))
    orders = {
        f"{cls.__module__}:{cls.__name__}": cls.__struct_fields__
        for cls in structs
        if cls.__struct_config__.array_like
    }
    path.with_name("field_orders.json").write_text(json.dumps(orders, sort_keys=True) + "\n")


async def write_ledger(folder):
    """Every type of record, with values that no one real job would reach."""
    filler = Filler()

    def full(cls, **fields):
        return replace(filler.make(inspect.type_info(cls)), **fields)

    members = tuple(
        full(r.Member, name=name, nonce=name * 16, address=("127.0.0.1", 7000), nproc=2)
        for name in "ab"
    )
    layout = Layout(4, 2, "fingerprint", sharded=True, per_rank=True)

    def causes(kind):
        return (full(r.Cause, kind=kind, host="b"),)

    def generation(number, kind, snapshot, **fields):
        restore = full(r.Restore, snapshot=snapshot, origin=fields.pop("origin", ""))
        fields |= {"members": members, "causes": causes(kind), "restore": restore}
        return full(r.Generation, number=number, **fields)

    def saving(step, number=0):
        return r.Saving(SnapshotId(step, number, True), f"checkpoints/{step}", layout, (0, 1))

    def commit(step, nonfinite=()):
        return saving(step), r.Committed(saving(step).snapshot, saving(step).folder, 99, nonfinite)

    bodies = [
        r.Created("0b1d2f0e-5f4b-4c57-9d0a-3f6a1c2b7e11", "every-record"),
        generation(0, "opened", SnapshotId(5, 0, True), origin="/tmp/ftd-fixture/other"),
        r.Resumed(0.25),
        *commit(10),
        *commit(20),
        *commit(30, ("model.weight",)),
        r.Pruned(("checkpoints/10",), "retention"),
        r.Noticed(causes("slow")),
        generation(1, "distrusted", SnapshotId(20, 0, True), opens=None),
        saving(25, 1),
    ]
    for number, outcome in enumerate(("stopped", "failed", "finished"), 2):
        bodies.append(full(r.Ended, outcome=outcome, causes=causes("crashed")))
        if outcome != "finished":
            bodies.append(generation(number, "opened", SnapshotId(20, 0, True)))
    folder.mkdir()
    async with open_store(str(folder)) as store:
        ledger = Ledger(store)
        for seq, body in enumerate(bodies):
            assert await ledger.append(seq - 1, body, members[0].nonce)


async def write_daemon_files(folder):
    folder.mkdir()
    state = str(folder / "state.json")
    table = DrainTable(state, lambda: None)
    table.order("gpu01", True, "a fan", "root", force=True)
    table.order("gpu02", False, "repaired", "operator")
    table.order(EJECTION, True, "a hot room", "root")
    await table._save()
    gpu = Gpu(1, "GPU-1", "H100", "0000:1b:00", ("MIG-1",))
    failed = Finding("xid", gpu.uuid, "failed", "event", "GPU 1 fell off the bus", "Xid 79")
    hot = Finding("temperature", gpu.uuid, "degraded", "passing", "GPU 1 is hot", "93 C")
    verdicts = (
        CheckVerdict(failed, "xid", 1e9, ("Xid 79",)),
        CheckVerdict(hot, "gpus", 1e9, ("93 C",), 2e9),
    )
    offences, baselines = {gpu.uuid: Offences(2, 1e9)}, (GpuBaseline(gpu, 3, (0, 1)),)
    memory = HealthState(
        STATE_FORMAT, "boot", 7, verdicts, offences, baselines, {"mlx5_0:1": 400.0}
    )
    save_health_state(health_file_beside(state), memory)
    # A key file in the middle of a rotation, with the keys replaced by ones that are no secret.
    keys = folder / "cluster.key"
    create_key(str(keys))
    rotate(str(keys), "add")
    lines = keys.read_text().splitlines(keepends=True)
    keys.write_text("".join(f"{n:02}" * 32 + line[64:] for n, line in enumerate(lines, 1)))
    sealed = KeyRing([b"\1" * 32]).seal(Frame(Kind.DATAGRAM, b"sender..", b"receiver", 9, b"hello"))
    (folder.parent / "datagram.txt").write_text(sealed.hex() + "\n")


def train(work, store, name, results, *arguments):
    results.mkdir(exist_ok=True)
    hosts = [
        subprocess.Popen(
            [
                *(sys.executable, "-m", "ftd", "run", "--nnodes", "2", "--keep-last", "1"),
                *("--store", store, "--rdzv-id", name, "--node-name", host),
                *("--local-addr", "127.0.0.1", "--socket", work / f"{host}.sock"),
                *("train.py", results, *map(str, arguments)),
            ],
            cwd=work,
        )
        for host in "ab"
    ]
    assert [host.wait() for host in hosts] == [0, 0]


def main(work):
    out = work / "out"
    out.mkdir(parents=True)
    write_frames(out / "frames.txt")
    trio.run(write_ledger, out / "every-record")
    trio.run(write_daemon_files, out / "daemon")
    shutil.copy(Path(__file__).with_name("train.py"), work)
    train(work, work / "store", "undisturbed", out / "undisturbed", "ddp", STEPS)
    for parallel in ("ddp", "fsdp2"):
        train(work, out, parallel, work, parallel, HALFWAY, "--crash-at", 10)
        (out / parallel / "key").unlink()  # a secret, which the next run makes anew


if __name__ == "__main__":
    main(Path(sys.argv[1]))
