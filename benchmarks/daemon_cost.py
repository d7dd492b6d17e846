"""CPU and memory of a daemon and its probe, with 8 stand-in GPUs and a job of 1 s steps.

The measured daemon has a cluster key and a peer, coordinates a job with 8 ranks on its own host
and one on the peer, and is scraped every 15 s. The stand-in driver answers at once, so what a real
one spends in each call is not counted. Needs gcc. Exits 1 if a target is missed.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

import psutil
from report import Report

from ftd.cli.common.client import NoAnswer, ask
from ftd.daemon.keys import create_key
from ftd.protocol.control import Status, StatusRequest

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.health.driver import Driver, build

TRAINER = Path(__file__).with_name("daemon_cost_trainer.py")
GPUS, SAMPLE_S, SETTLING_STEPS, PATIENCE_S = 8, 15, 20, 300
MAX_SHARE, MAX_MB, MAX_GROWTH_MB = 0.01, 100, 1
Found = TypeVar("Found")


class Sample(NamedTuple):
    time: float
    cpu_s: float
    probe_cpu_s: float
    mb: float
    descriptors: int


def until(condition: Callable[[], Found | None]) -> Found:
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        if time.monotonic() > deadline:
            sys.exit("the daemons or the job did not start")
        time.sleep(0.5)
    return found


class Host:
    def __init__(self, name: str, folder: Path, stack: ExitStack, seed: "Host | None") -> None:
        self._name, self._folder, self._stack = name, folder, stack
        self._socket = str(folder / f"{name}.sock")
        self._driver = Driver(folder / "libnvidia-ml.so.1", folder / f"{name}.driver", GPUS)
        seeds = [f"127.0.0.1:{until(seed.status).hosts[0].address[1]}"] if seed else []
        (config := folder / f"{name}.toml").write_text(
            f'node_name = "{name}"\n[cluster]\nbind = "127.0.0.1:0"\nseeds = {seeds}\n'
            f'[metrics]\nbind = "127.0.0.1:0"\n'
            f'[health]\nkernel_log = "{folder}/kmsg"\ninfiniband = ""\n'
        )
        self.daemon = self._start("daemon", ["--config", str(config)], self._driver.env)
        self._port = until(self._metrics_port)

    def _metrics_port(self) -> str | None:
        log = (self._folder / f"{self._name}-daemon.log").read_text()
        if self.daemon.poll() is not None:
            sys.exit(log)
        found = re.search(r'metrics".* port=(\d+)', log)
        return found[1] if found else None

    def _start(self, command: str, arguments: list[str], env: dict[str, str]) -> psutil.Popen:
        with (self._folder / f"{self._name}-{command}.log").open("w") as log:
            process = psutil.Popen(
                [sys.executable, "-m", "ftd", command, "--socket", self._socket, *arguments],
                env=os.environ | env,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._stack.callback(_kill_tree, process)
        return process

    def join(self, ranks: int) -> None:
        arguments = ["--nnodes", "2", "--nproc-per-node", str(ranks), "--rdzv-id", "cost"]
        arguments += ["--store", str(self._folder / "store"), "--node-name", self._name]
        arguments += ["--local-addr", "127.0.0.1", str(TRAINER)]
        self._start("run", arguments, {"OMP_NUM_THREADS": "1"})

    def status(self) -> Status | None:
        with suppress(NoAnswer):
            return ask(self._socket, StatusRequest(), Status)
        return None

    def step(self) -> int:
        return max((job.step or 0 for job in until(self.status).jobs), default=0)

    def sample(self) -> Sample:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self._port}/metrics", timeout=10) as page:
            page.read()
        processes = [self.daemon, *self.daemon.children(recursive=True)]
        spent = [sum(process.cpu_times()[:4]) for process in processes]
        resident = sum(process.memory_info().rss for process in processes)
        descriptors = sum(process.num_fds() for process in processes)
        return Sample(time.monotonic(), sum(spent), sum(spent[1:]), resident / 1e6, descriptors)


def _kill_tree(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def measure(folder: Path, stack: ExitStack, minutes: float) -> list[Sample]:
    build(folder)
    # A pipe is waited on, as /dev/kmsg is; a file would be polled.
    os.mkfifo(folder / "kmsg")
    stack.callback(os.close, os.open(folder / "kmsg", os.O_RDWR))
    create_key(str(folder / "cluster.key"))
    host = Host("a", folder, stack, None)
    peer = Host("b", folder, stack, host)
    host.join(GPUS)
    until(lambda: any(job.role == "coordinator" for job in until(host.status).jobs))
    peer.join(1)
    until(lambda: host.step() >= SETTLING_STEPS)
    before, samples = until(host.status), [host.sample()]
    print(f"measuring daemon {host.daemon.pid} for {minutes:g} minutes", flush=True)
    while samples[-1].time - samples[0].time < minutes * 60:
        time.sleep(SAMPLE_S)
        samples.append(host.sample())
    after = until(host.status)
    if len(after.health.gpus) != GPUS:
        sys.exit(f"the daemon saw {len(after.health.gpus)} GPUs, not {GPUS}")
    if [job.generation for job in after.jobs] != [before.jobs[0].generation]:
        sys.exit("the job did not train undisturbed")
    print(f"{host.step() - (before.jobs[0].step or 0)} steps")
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="of the soak (default: 20)")
    minutes = max(parser.parse_args().minutes, 1)
    report = Report("Daemon and probe", "Measured", "Target")
    with tempfile.TemporaryDirectory(prefix="ftd-cost-") as folder, ExitStack() as stack:
        samples = measure(Path(folder), stack, minutes)
    first, last = samples[0], samples[-1]
    share = (last.cpu_s - first.cpu_s) / (last.time - first.time)
    probe = (last.probe_cpu_s - first.probe_cpu_s) / (last.time - first.time)
    peak, quarter = max(sample.mb for sample in samples), len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    growth = median(s.mb for s in late) - median(s.mb for s in early)
    opened = min(s.descriptors for s in late) - min(s.descriptors for s in early)
    verdict = report.verdict
    report.add(
        "Share of a core",
        f"{share:.2%} (probe {probe:.2%})",
        verdict("under 1%", share < MAX_SHARE),
    )
    report.add("Resident memory, highest", f"{peak:.1f} MB", verdict("under 100 MB", peak < MAX_MB))
    report.add(
        f"Growth from the second to the last quarter of {minutes:g} minutes",
        f"{growth:+.2f} MB, {opened:+d} descriptors",
        verdict("under 1 MB, and none", growth < MAX_GROWTH_MB and opened <= 0),
    )
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
