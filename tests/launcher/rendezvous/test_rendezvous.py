"""How hosts find each other, and how jobs keep apart, with torchrun's command lines."""

import json
import os

import pytest

from tests.e2e.network import Network, free_port, ip, require_namespaces
from tests.launcher.torchrun.support import FTD_RUN, write

pytestmark = pytest.mark.long

# Sums the ranks, then waits for the file `finish` if it is told to.
TRAIN = """
import datetime, json, os, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=100))
arguments = [None] * dist.get_world_size()
dist.all_gather_object(arguments, sys.argv[1:])
names = ("RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "FTD_NODE_NAME")
with open("events.jsonl", "a") as events:
    seen = {name: os.environ[name] for name in names}
    events.write(json.dumps({"event": "met", "arguments": arguments, **seen}) + "\\n")
print("met")
while "wait" in sys.argv and not os.path.exists("finish"):
    time.sleep(0.05)
dist.barrier()
"""


@pytest.fixture
def start(cluster):
    write(cluster.folder, {"train.py": TRAIN})

    def start(name, line, enter=()):
        cluster.launchers[name] = cluster.spawn([*enter, *FTD_RUN, *line.split()], name)

    return start


def met(cluster, count):
    cluster.wait(lambda: len(cluster.events("met")) >= count, f"{count} ranks to meet")
    return cluster.events("met")


def all_finish(cluster):
    assert set(cluster.exit_codes().values()) == {0}, cluster.logs()


@pytest.fixture
def network():
    require_namespaces()
    network = Network()
    yield network
    network.close()


@pytest.mark.parametrize("version", [4, 6])
def test_a_torchrun_line_runs_on_the_route_to_the_peers(cluster, start, network, version):
    network.build("ab")
    master = "10.77.0.1" if version == 4 else "fd77::1"
    for number, name in enumerate("ab", 1):
        space = network.enter(name)[-1]
        if version == 6:
            ip("-n", space, "-4", "addr", "flush", "dev", "eth0")
            ip("-n", space, "addr", "add", f"fd77::{number}/64", "dev", "eth0", "nodad")
    # b's default route leads nowhere near a, and a knows its own name as Debian does.
    space = network.enter("b")[-1]
    ip("-n", space, "link", "add", "other", "up", "type", "bridge")
    ip("-n", space, "addr", "add", "10.78.0.2/24", "dev", "other")
    ip("-n", space, "route", "add", "default", "dev", "other")
    line = (
        "--nnodes=2 --nproc_per_node=2 --max_restarts=10 --rdzv_id=my_job "
        "--rdzv_backend=c10d --rdzv_endpoint=master-node:29500 --label-output train.py"
    )
    for name, address in (("a", "127.0.1.1"), ("b", master)):
        cluster.env["TEST_HOSTS"] = json.dumps({"master-node": address})
        named = ["unshare", "--uts", "sh", "-c", f'hostname {name} && exec "$@"', "-"]
        start(name, line, [*network.enter(name), *named])
    all_finish(cluster)

    assert [event["MASTER_ADDR"] for event in met(cluster, 4)] == [master] * 4
    assert "[b rank 3] met\n" in cluster.output("b")
    assert (cluster.folder / "ftd-store/my_job/ledger").is_dir()


def test_a_late_spare_joins_a_job_without_an_id_and_the_next_run_is_new(cluster, start):
    line = f"--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint [::1]:{free_port()} train.py wait"
    start("a", line)
    met(cluster, 1)
    cluster.kill("a")  # which leaves its ledger open

    start("a", line)
    start("b", line)
    abandoned = met(cluster, 2)[0]
    cluster.wait(lambda: cluster.events("met", RANK="1"), "both hosts to train")
    start("spare", line)
    cluster.wait_for_output("spare", "waiting as a spare")
    (cluster.folder / "finish").touch()
    all_finish(cluster)
    second = cluster.events("met")[1:]
    start("a", line)
    all_finish(cluster)

    name = abandoned["TORCHELASTIC_RUN_ID"].removesuffix("-1")
    assert {event["TORCHELASTIC_RUN_ID"] for event in second} == {f"{name}-2"}
    assert {event["MASTER_ADDR"] for event in second} == {"::1"}
    assert cluster.events("met")[-1]["TORCHELASTIC_RUN_ID"] == f"{name}-3"
    assert len(os.listdir(cluster.folder / "ftd-store")) == 3


def test_static_jobs_that_share_a_port_and_a_directory_keep_apart(cluster, start):
    port, other_port = free_port(), free_port()
    static = "--nnodes 2 --master-addr 127.0.0.1 --master-port {} --node-rank {} train.py wait {}"
    for rank in (1, 0):
        for job in "xy":
            start(f"{job}{rank}", static.format(port, rank, job))
    start("own0", static.format(other_port, 0, "zero"))
    start("own1", static.format(other_port, 1, "one"))
    groups = {
        tuple(words[-1] for words in event["arguments"]): event["TORCHELASTIC_RUN_ID"]
        for event in met(cluster, 6)
    }
    assert groups.keys() == {("x", "x"), ("y", "y"), ("zero", "one")}
    assert len(set(groups.values())) == 3

    start("lost", "--store elsewhere " + static.format(other_port, 1, "one"))
    assert cluster.launchers.pop("lost").wait(120) == 1
    assert "do not see the same store" in cluster.output("lost")
    (cluster.folder / "finish").touch()
    all_finish(cluster)


def test_one_host_keeps_its_master_port_through_a_restart_or_says_that_it_is_taken(cluster, start):
    port = str(free_port())
    line = f"--master_port {port} --nproc_per_node 2 --log-dir logs -r 1 train.py wait"
    start("a", line)
    met(cluster, 2)
    start("b", line)
    met(cluster, 4)
    cluster.child("a", "forkserver").children()[-1].kill()
    ports = [event["MASTER_PORT"] for event in met(cluster, 6)]
    (cluster.folder / "finish").touch()
    all_finish(cluster)

    assert [each == port for each in ports] == [True, True, False, False, True, True]
    assert f"cannot use port {port}" in cluster.output("b")
    logs = list(cluster.folder.glob("logs/*/attempt_*/0/stdout.log"))
    assert len(logs) == 3
