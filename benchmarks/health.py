"""From an Xid 79 to a job that goes on without the host, on four hosts with a stand-in driver."""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from report import Report

from tests.cli.support import status_at
from tests.e2e.cluster import Cluster
from tests.e2e.gpu_hosts import start_gpu_hosts

HOSTS = "abcd"
TARGET_S = 1


def trial(cluster, driver, victim, generation):
    """Fails a GPU and undrains its host. Returns the delays, and the generation after that."""
    rest = HOSTS.replace(victim, "")
    began = time.time()
    driver.xid(2, 79)
    while status_at(cluster.socket(victim)).health.level != "failed":
        assert time.time() < began + 60, "no verdict"
    verdict = time.time()
    later = cluster.trains(rest, after=generation)
    times = {
        "The daemon's verdict": verdict,
        "The others' new trainers have started": max(
            event["time"] for event in cluster.events("started", generation=later)
        ),
        "Their first step is done": cluster.events("stepped", generation=later)[0]["time"],
    }
    cluster.ftd("undrain", victim, via=victim)
    return {what: at - began for what, at in times.items()}, cluster.trains(HOSTS, after=later)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=8, help="each host fails in turn")
    count = parser.parse_args().trials
    report, trials = Report("After Xid 79", "Median", "Worst", "Target"), []
    with tempfile.TemporaryDirectory() as folder, closing(Cluster(Path(folder))) as cluster:
        cluster.configure("--nnodes", "2:4")
        drivers = start_gpu_hosts(cluster, HOSTS)
        generation = cluster.trains(HOSTS)
        for number in range(count):
            victim = HOSTS[number % len(HOSTS)]
            times, generation = trial(cluster, drivers[victim], victim, generation)
            trials.append(times)
    for what in trials[0]:
        seconds = [times[what] for times in trials]
        target = ""
        if "started" in what:
            target = report.verdict(f"under {TARGET_S} s", max(seconds) < TARGET_S)
        report.add(what, f"{statistics.median(seconds):.3f} s", f"{max(seconds):.3f} s", target)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
