"""Kills, drains and adds hosts under the demo's job. Each fault waits for the job to progress."""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ftd.demo.devices import CPU, MAX_HOSTS, Devices
from ftd.demo.display import Display
from ftd.demo.hosts import FTD, LocalCluster
from ftd.demo.journal import Journal, Step
from ftd.errors import FtdError

JOB = "demo"
TRAIN = Path(__file__).with_name("train.py")
FIRST_HOSTS = tuple(f"host-{seat + 1}" for seat in range(MAX_HOSTS))
JOINER = "host-5"
STEP_S = 0.1  # slow enough to watch, and leaves the cores free for a host that is warming up
STEPS_BETWEEN_FAULTS = 25

T = TypeVar("T")


class DemoScenario:
    """Runs the job through its faults, and tells the user what happens."""

    def __init__(
        self,
        cluster: LocalCluster,
        display: Display,
        store: Path,
        scratch: Path,
        devices: Devices = CPU,
    ) -> None:
        self._devices = devices
        self.weights = scratch / "weights.npz"
        self.has_lost_processes = False  # that a recovery in place should have kept
        self._cluster, self._display, self._store = cluster, display, store
        self._journal = Journal(scratch / "steps.jsonl")
        self._stop_file = scratch / "stop"
        self._doing: dict[str, str] = {}

    def play(self) -> int:
        """Plays it to the end, and returns the number of steps that the job ran."""
        hosts = f"{len(FIRST_HOSTS)} hosts on this machine, {self._devices.description}"
        self._display.say(f"Starting {hosts}.", "bold")
        for seat, name in enumerate(FIRST_HOSTS):
            self._start(name, seat)
        world = self._train_on(4)
        self._kill_first_host(world)
        self._drain_last_host(self._train_on(3))
        self._add_host(self._train_on(2), seat=FIRST_HOSTS.index(world[0].host))
        self._train_on(3)
        # The job has no last step of its own, so it cannot finish ahead of a fault.
        self._stop_file.touch()
        self._wait_for("the last checkpoint", self._cluster.have_finished)
        self._journal.refresh()
        steps = self._journal.steps[-1].number
        self._display.say(f"The job finished at step {steps}. `ftd history` says:", "bold")
        self._display.quote(self._history())
        return steps

    def _start(self, name: str, seat: int) -> None:
        job = ["--nnodes", "2:4", "--rdzv-id", JOB, "--store", self._store]
        job += ["--straggler-action", "warn"]  # hosts that share cores slow each other down
        job += ["--in-place"] * self._devices.recovers_in_place
        script = [TRAIN, "--journal", self._journal.path, "--weights", self.weights]
        script += ["--stop-file", self._stop_file, "--step-seconds", STEP_S]
        self._cluster.start_ftd(name, *job, *script, *self._devices.options(seat))
        self._doing[name] = "warming up"

    def _train_on(self, hosts: int) -> list[Step]:
        return self._wait_for(
            f"{STEPS_BETWEEN_FAULTS} steps on {hosts} hosts",
            lambda: self._journal.steady_world(hosts, STEPS_BETWEEN_FAULTS),
        )

    def _kill_first_host(self, world: list[Step]) -> None:
        name = world[0].host
        self._display.say(f"Killing {name}, which coordinates the job and runs rank 0.", "bold red")
        killed_at = time.time()
        self._cluster.hosts[name].kill()
        self._doing[name] = "killed"
        self._report_change(world, killed_at)

    def _drain_last_host(self, world: list[Step]) -> None:
        name = world[-1].host
        self._display.say(f"Draining {name}, as for maintenance.", "bold blue")
        command = self._cluster.drain(name).process
        self._doing[name] = "draining"
        self._report_change(world)
        self._wait_for(f"{name} to be safe to switch off", lambda: command.poll() == 0)
        self._doing[name] = "drained"

    def _add_host(self, world: list[Step], seat: int) -> None:
        self._display.say(f"Adding {JOINER}. The job trains on while it warms up.", "bold yellow")
        self._start(JOINER, seat)
        self._report_change(world)

    def _report_change(self, world: list[Step], fault_at: float | None = None) -> None:
        change = self._wait_for("the next set of hosts", lambda: self._journal.change_from(world))
        when = f"after a pause of {change.pause_s:.2f} s"
        if fault_at is not None:
            when = f"{change.first.time - fault_at:.2f} s later"
        self._display.say(
            f"Step {change.first.number} finished on {change.first.world_size} hosts {when}. "
            f"Steps redone: {change.steps_redone}.",
            "green",
        )
        if not self._devices.recovers_in_place:
            return
        if change.restarted:
            self.has_lost_processes = True
            hosts = ", ".join(step.host for step in change.restarted)
            self._display.say(f"The script was restarted on {hosts}; see the history.", "bold red")
        else:
            hosts = ", ".join(f"{step.host} (pid {step.pid})" for step in change.kept)
            self._display.say(f"The others kept their processes: {hosts}.", "green")

    def _wait_for(self, what: str, find: Callable[[], T | None]) -> T:
        def look() -> T | None:
            seen = len(self._journal.steps)
            self._journal.refresh()
            for step in self._journal.steps[seen:]:
                if self._doing[step.host] not in ("killed", "draining", "drained"):
                    self._doing[step.host] = f"training as rank {step.rank} of {step.world_size}"
            self._display.progress(what, self._doing, self._journal.steps)
            return find()

        return self._cluster.wait_for(what, look)

    def _history(self) -> str:
        command = [*FTD, "history", str(self._store / JOB)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if result.returncode != 0:
            raise FtdError(f"`ftd history` failed: {result.stderr.strip()}")
        return result.stdout
