"""The same job under ftd, torchrun and torchft, on local hosts, and what can be seen of it."""

import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recovery_workload import COMPILE_VARIABLE, SAVE_EVERY

from ftd.demo.hosts import LOOPBACK, LocalCluster, local_cluster
from ftd.demo.journal import Journal, Step
from ftd.protocol.trace import TRACE_VARIABLE

TRAINER = Path(__file__).with_name("recovery_trainer.py")
HOSTS, SETTLING_STEPS, SETTLING_S = 4, 20, 90
RENDEZVOUS_HOST = "host-0"

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", LOOPBACK]
TORCHRUN += ["--max-restarts", "20", "--monitor-interval", "0.05", "--shutdown-timeout", "1"]
TORCHRUN += ["--rdzv-backend", "c10d"]
RENDEZVOUS_TUNING = (
    "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3,heartbeat_timeout=1,"
    "close_timeout=2,read_timeout=10"
)

TORCHFT = Path(__file__).parents[1] / ".tools" / "torchft"
TORCHFT_PACKAGES = ["torchft==0.2.0", "opentelemetry-sdk==1.39.0"]  # it fails with newer ones
LIGHTHOUSE_TUNING = ["--min_replicas", 2, "--join_timeout_ms", 500]
LIGHTHOUSE_TUNING += ["--heartbeat_timeout_ms", 1000, "--quorum_tick_ms", 20]
RESTARTING = ["sh", "-c", 'while :; do "$@"; done', "sh"]  # an agent that costs nothing

IN_PLACE = "in-place"
COMPILING = {
    COMPILE_VARIABLE: "1",
    "TORCHINDUCTOR_CACHE_DIR": str(TORCHFT.with_name("inductor")),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def fill_compilers_cache() -> None:
    """So that no restart compiles from nothing."""
    with tempfile.TemporaryDirectory(prefix="ftd-recovery-") as folder:
        command = [sys.executable, TRAINER, "compile", "", folder, "0", "0"]
        env = os.environ | COMPILING | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=env, check=True, timeout=600)


def install_torchft() -> None:
    """Into an environment of its own, which borrows this one's torch."""
    ready, wanted = TORCHFT / ".ready", " ".join([sys.prefix, *TORCHFT_PACKAGES])
    if ready.exists() and ready.read_text() == wanted:
        return
    venv.create(TORCHFT, with_pip=True, symlinks=True)
    [packages] = TORCHFT.glob("lib/python*/site-packages")
    borrowed = sysconfig.get_path("purelib")
    (packages / "base.pth").write_text(f"import site; site.addsitedir({borrowed!r})\n")
    pip = [TORCHFT / "bin/python", "-m", "pip", "install", "--quiet"]
    subprocess.run([*pip, *TORCHFT_PACKAGES], check=True, timeout=600)
    ready.write_text(wanted)


class Job:
    """`system` is ftd, in-place, torchrun, torchft, or "unmodified": ftd with torchrun's script."""

    def __init__(
        self,
        system: str,
        cluster: LocalCluster,
        folder: Path,
        port: int,
        size: int,
        ballast_mib: int,
        setup_s: float,
        trainer: Path,
    ) -> None:
        self.system, self.cluster, self.folder, self.size = system, cluster, folder, size
        self.journal = Journal(folder / "steps.jsonl")
        self.hosts: list[str] = []  # those that are meant to train
        self._port, self._ballast_mib, self._setup_s = port, ballast_mib, setup_s
        self._trainer = trainer
        self._style = {"ftd": "hooks", IN_PLACE: "hooks", "torchft": "torchft"}.get(system, "plain")
        if system == "torchft":
            bind = ["--bind", f"{LOOPBACK}:{port}"]
            cluster.start(
                "lighthouse", [TORCHFT / "bin/torchft_lighthouse", *bind, *LIGHTHOUSE_TUNING]
            )

    @property
    def is_ftds(self) -> bool:
        return self.system in ("ftd", IN_PLACE, "unmodified")

    def add_host(self) -> None:
        name = f"host-{sum(name.startswith('host-') for name in self.cluster.hosts)}"
        self.hosts.append(name)
        options = ["--nnodes", f"{(self.size + 1) // 2}:{self.size}", "--nproc-per-node", 1]
        options += ["--rdzv-id", "recovery"]
        script = [self._trainer, self._style, name, self.folder, self._ballast_mib, self._setup_s]
        if self.is_ftds:
            options += ["--in-place"] * (self.system == IN_PLACE)
            self.cluster.start_ftd(name, *options, "--store", self.folder, *script)
        elif self.system == "torchft":
            self.cluster.start(name, [*RESTARTING, TORCHFT / "bin/python", *script])
        else:
            options += ["--rdzv-endpoint", f"{LOOPBACK}:{self._port}", "--rdzv-conf"]
            options += [f"is_host={int(name == RENDEZVOUS_HOST)},{RENDEZVOUS_TUNING}"]
            self.cluster.start(name, [*TORCHRUN, *options, "--log-dir", self.folder, *script])

    def strike(self, name: str, *signals: signal.Signals) -> float:
        """Signals all of a steady host, and returns when. Listing its processes is not counted."""
        host = self.cluster.hosts[name]
        host.is_down, pids = True, [process.pid for process in host.tree()]
        struck_at = time.time()
        for number in signals:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        return struck_at

    def cut_power(self, name: str) -> float:
        """Stopped first, so that no process gets to react to the death of another."""
        if name in self.hosts:
            self.hosts.remove(name)
        return self.strike(name, signal.SIGSTOP, signal.SIGKILL)

    def kill_host(self, name: str) -> None:
        self.cluster.hosts[name].kill()
        self.hosts.remove(name)

    def resize(self, hosts: int) -> list[Step]:
        while len(self.hosts) < hosts:
            self.add_host()
        while len(self.hosts) > hosts:
            self.kill_host(self.hosts[-1])
        return self.settle()

    def settle(self, steps: int = SETTLING_STEPS) -> list[Step]:
        """Waits until all hosts train steadily; if the script saves, halfway between two saves."""
        self.journal.refresh()
        seen = len(self.journal.steps)

        def steady() -> list[Step]:
            self.journal.refresh()
            if len(self.journal.steps) - seen < steps * len(self.hosts):
                return []
            world = self.journal.steady_world(len(self.hosts), steps)
            step = min((step.number for step in world), default=0)
            halfway = step > SAVE_EVERY and 0 <= step % SAVE_EVERY - SAVE_EVERY / 2 < 3
            return world if halfway or self._style != "plain" else []

        limit_s = SETTLING_S + len(self.hosts) * self._setup_s  # each may join on its own
        return self.cluster.wait_for(f"{len(self.hosts)} hosts to train", steady, limit_s)

    def delay(self, trainer: Step, part: str, seconds: float) -> None:
        (draft := self.folder / "draft").write_text(json.dumps(seconds))
        draft.rename(self.folder / f"delay-{trainer.pid}-{part}")

    def last_marks(self, since: float, until: float) -> dict[str, float]:
        """When the last launcher or trainer passed each stage."""
        lines = (line.split() for line in (self.folder / "trace").read_text().splitlines())
        marks = sorted((float(time), stage) for time, _, stage in lines)
        return {stage: time for time, stage in marks if since <= time <= until}

    def records(self, kind: str) -> list[dict]:
        """Of ftd's ledger."""
        paths = sorted(self.folder.glob("recovery/ledger/[0-9]*.json"))
        records = (json.loads(path.read_bytes()) for path in paths)
        return [record for record in records if record["body"]["type"] == kind]


@contextmanager
def new_job(
    system: str,
    size: int = HOSTS,
    ballast_mib: int = 0,
    setup_s: float = 0,
    trainer: Path = TRAINER,
    compiles: bool = False,
) -> Iterator[Job]:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="ftd-recovery-") as folder:
        variables = {"OMP_NUM_THREADS": "1", TRACE_VARIABLE: f"{folder}/trace"}
        variables |= COMPILING if compiles else {}
        if system == "torchrun":
            variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        elif system == "torchft":
            variables["TORCHFT_LIGHTHOUSE"] = f"http://{LOOPBACK}:{port}"
            variables["TORCHFT_USE_OTEL"] = "false"
        with local_cluster(Path(folder), **variables) as cluster:
            yield Job(system, cluster, Path(folder), port, size, ballast_mib, setup_s, trainer)
