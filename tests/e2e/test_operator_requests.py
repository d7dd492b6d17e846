import json
import os

import pytest

from tests.cli.support import status_at
from tests.e2e.cluster import FTD

HOSTS = ["a", "b", "c"]


@pytest.mark.alone  # py-spy does not pause a trainer, so on a crowded machine it may lose frames
def test_an_operator_saves_inspects_and_stops_a_job(cluster):
    cluster.configure("--nnodes", "2", arguments=["--snapshot-every", 1000])
    cluster.start("a", "b")
    first = cluster.trains(["a", "b"], steps=20)
    cluster.start("c")
    cluster.wait_for_output("c", "waiting as a spare")

    reached = cluster.events("stepped")[-1]["step"]
    said = cluster.ftd("checkpoint", "now", via="b").stdout
    saved = cluster.records("committed")[-1]["snapshot"]["step"]
    assert saved >= reached
    assert f"step {saved} " in said

    stacks = json.loads(
        cluster.ftd("stacks", os.path.relpath(cluster.job), "--json", via="c").stdout
    )["stacks"]
    assert sorted(rank for group in stacks for rank in group["ranks"]) == [0, 1]
    assert all("train.py" in group["frames"][0] for group in stacks), stacks
    assert "train.py" in cluster.ftd("stacks", via="a").stdout
    wrong = cluster.ftd("stop", "jbo", via="a", check=False)
    assert wrong.returncode == 1
    assert "no job here is named jbo; there are: job" in wrong.stderr
    assert cluster.trains(["a", "b"]) == first

    said = cluster.ftd("stop", via="b").stdout
    assert cluster.exit_codes() == dict.fromkeys(HOSTS, 3)
    last = cluster.events("stepped")[-1]["step"] + 1
    assert f"has stopped, with a checkpoint of step {last}" in said
    assert cluster.records("ended")[-1]["outcome"] == "stopped"

    cluster.start("a", "b")
    assert cluster.steps_lost(cluster.trains(["a", "b"], after=first)) == 0
    cluster.finish()


def test_trainers_outlive_a_daemon_that_comes_back_under_another_name(cluster):
    def start_daemon(name):
        config = cluster.folder / "ftd.toml"
        config.write_text(f'node_name = "{name}"\nshared = true\n[metrics]\nenabled = false\n')
        command = [*FTD, "daemon", "--config", config, "--socket", cluster.socket("a")]
        daemon = cluster.spawn(command, "daemon")
        cluster.wait(lambda: status_at(cluster.socket("a")), "the daemon")
        return daemon

    daemon = start_daemon("a")
    cluster.start("a")
    first = cluster.trains("a")
    for name in ("renamed", "a"):
        daemon.terminate()
        daemon.wait(60)
        daemon = start_daemon(name)
        cluster.wait_for_output("a", "as the daemon now refuses them")
        assert cluster.trains("a") == first
    cluster.wait(lambda: status_at(cluster.socket("a")).jobs, "the launcher")
    cluster.finish()
