"""Real hosts, and a store that was purged, is not mounted, or is a copy."""

import json
import re
import shutil
from pathlib import Path

from tests.e2e.cluster import FTD, PATIENCE_S

# Starts fast, as it imports no torch.
IDLE = """
import os, pathlib, sys, time
print("training in generation", os.environ["FTD_GENERATION"], "of", os.environ["WORLD_SIZE"])
while not pathlib.Path(sys.argv[1], "finish").exists():
    time.sleep(0.05)
"""


def run_to(cluster, steps, *options):
    """Returns the step that the run began at."""
    cluster.configure("--keep-every", 2, *options, arguments=["--steps", steps])
    cluster.arguments += ["--persist-every", "5", "--snapshot-every", "5"]
    cluster.start("a")
    assert cluster.exit_codes() == {"a": 0}, cluster.logs()
    return cluster.events("restored")[-1]["step"]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_job_outlives_a_purge_and_then_the_loss_of_its_ledger(cluster):
    job = Path(cluster.job)
    run_to(cluster, 30)
    *purged, last = sorted((job / "ledger").iterdir())
    for path in [*purged, job / "key"]:
        path.unlink()
    assert run_to(cluster, 40) == 30
    assert min((job / "ledger").iterdir()) == last
    assert "has lost the record of its current generation" in cluster.output("a")
    listed = json.loads(cluster.ftd("checkpoint", "list", job, "--json").stdout)
    assert [job / c["folder"] for c in listed] == sorted((job / "checkpoints").iterdir())

    shutil.rmtree(job / "ledger")
    (job / "heartbeat").unlink()  # or each start first makes sure that the job is over
    before = files(job)
    cluster.start("a")
    assert cluster.exit_codes() == {"a": 1} and files(job) == before
    advice = re.search(r"--resume-from \S+", cluster.output("a").splitlines()[-1])[0]
    assert run_to(cluster, 45, *advice.split()) == 40
    assert files(job).items() >= before.items()
    assert run_to(cluster, 46, *advice.split()) == 45


def start_at(cluster, name, store, run_id="job", log=None):
    command = [*FTD, "run", "--rdzv-id", run_id, "--store", store, "--node-name", name]
    command += ["--local-addr", "127.0.0.1", *cluster.options, cluster.script, cluster.folder]
    return cluster.spawn(list(map(str, command)), log or name)


def test_a_host_whose_mount_is_away_creates_no_job_and_joins_once_it_is_back(cluster):
    cluster.configure("--nnodes", "1:2", "--no-warm", "--store-timeout", 1, source=IDLE)
    (bare := cluster.folder / "bare").mkdir()
    (mount := cluster.folder / "mnt").symlink_to(cluster.folder)
    cluster.start("a")
    cluster.launchers["b"] = start_at(cluster, "b", mount / "store")
    cluster.wait_for_output("b", " of 2\n")
    cluster.kill("b")

    mount.unlink()
    mount.symlink_to(bare)
    assert start_at(cluster, "b", mount / "store").wait(PATIENCE_S) == 1
    assert "is still running on a" in cluster.output("b") and not list(bare.iterdir())

    mount.unlink()
    mount.symlink_to(cluster.folder)
    cluster.launchers["b"] = start_at(cluster, "b", mount / "store", log="again")
    cluster.wait_for_output("again", " of 2\n")
    (cluster.folder / "finish").touch()
    assert cluster.exit_codes() == {"a": 0, "b": 0}


def test_a_copy_is_refused_while_the_original_runs_and_resumes_afterwards(cluster):
    cluster.configure("--nnodes", "1:3", "--no-warm", source=IDLE)
    cluster.start("a")
    cluster.wait_for_output("a", " of 1\n")
    cluster.wait(lambda: Path(cluster.job, "heartbeat").exists(), "a heartbeat")
    other, generations = cluster.folder / "other", cluster.records("generation")
    for run_id in ("job", "copy"):
        shutil.copytree(cluster.job, other / run_id, ignore=shutil.ignore_patterns(".*"))
    copies = {
        "job": start_at(cluster, "b", other, "job", log="job"),
        "copy": start_at(cluster, "a", other, "copy", log="copy"),
    }
    for log, process in copies.items():
        assert process.wait(PATIENCE_S) == 1, cluster.logs()
        assert "looks like a copy" in cluster.output(log) and "Traceback" not in cluster.output(log)
    assert cluster.records("generation") == generations

    (cluster.folder / "finish").touch()
    assert cluster.exit_codes() == {"a": 0}
    shutil.move(cluster.job, other / "moved")
    assert start_at(cluster, "a", other, "moved", log="moved").wait(PATIENCE_S) == 0
    assert f"training in generation {len(generations) + 1}" in cluster.output("moved")
