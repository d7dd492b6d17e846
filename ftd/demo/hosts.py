"""Process trees that stand in for hosts on one machine, and ways to freeze and kill them."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from ftd import text
from ftd.errors import FtdError

FTD = (sys.executable, "-m", "ftd")
LOOPBACK = "127.0.0.1"
POLL_S = 0.02
_PR_SET_PDEATHSIG = 1
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Left by an enclosing job, these would make a host think that it is part of that one.
_FOREIGN_VARIABLES = ("PET_", "FTD_", "TORCHELASTIC_", "MASTER_", "RANK", "WORLD_SIZE")

T = TypeVar("T")


class ProcessTree:
    """One command and all its descendants."""

    def __init__(self, name: str, command: Sequence[str], env: Mapping[str, str], log: Path):
        self.name, self.log = name, log
        self.is_down = False  # on purpose
        prctl = ctypes.CDLL(None).prctl
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                # So that the host ends even if its owner is killed with no chance to clean up.
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )

    def tree(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def freeze(self) -> set[psutil.Process]:
        """Stops every process with SIGSTOP, and returns them."""
        self.is_down = True
        stopped: set[psutil.Process] = set()
        # A process may fork between being listed and being stopped.
        while running := [process for process in self.tree() if process not in stopped]:
            for process in running:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            stopped.update(running)
        return stopped

    def kill(self) -> None:
        """Kills all as a power cut would: no process gets to react to the death of another."""
        for process in self.freeze():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def log_tail(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()
        return text.lines("\n".join(f"  {self.name}: {line}" for line in lines[-12:]))


class LocalCluster:
    """Starts commands by name, each with its own log. Get one from `local_cluster`."""

    def __init__(self, logs: Path, sockets: Path, env: Mapping[str, str]) -> None:
        self.hosts: dict[str, ProcessTree] = {}
        self._logs, self._sockets, self._env = logs, sockets, env

    def socket(self, name: str) -> str:
        return str(self._sockets / f"{name}.sock")

    def start(self, name: str, command: Sequence[object]) -> ProcessTree:
        assert name not in self.hosts
        with _ending_signals_deferred():
            log = self._logs / f"{name}.log"
            self.hosts[name] = ProcessTree(name, [str(word) for word in command], self._env, log)
        return self.hosts[name]

    def start_ftd(self, name: str, *arguments: object) -> ProcessTree:
        identity = ["--node-name", name, "--local-addr", LOOPBACK, "--socket", self.socket(name)]
        return self.start(name, [*FTD, "run", *identity, *arguments])

    def drain(self, name: str) -> ProcessTree:
        """Starts `ftd drain`, which exits once the host is safe to switch off."""
        return self.start(f"drain-{name}", [*FTD, "drain", name, "--socket", self.socket(name)])

    def wait_for(self, what: str, find: Callable[[], T | None], timeout_s: float = 180) -> T:
        """Polls until `find` returns something true. Gives up early if a host fails unasked."""
        deadline = time.monotonic() + timeout_s
        while not (found := find()):
            for host in self.hosts.values():
                if not host.is_down and (code := host.process.poll()):
                    problem = f"{host.name} exited with {code} while waiting for {what}."
                    raise FtdError(f"{problem}\n{host.log_tail()}")
            if time.monotonic() > deadline:
                logs = "\n".join(host.log_tail() for host in self.hosts.values())
                raise FtdError(f"Gave up waiting for {what} after {timeout_s:g} s.\n{logs}")
            time.sleep(POLL_S)
        return found

    def have_finished(self) -> bool:
        return all(host.is_down or host.process.poll() == 0 for host in self.hosts.values())

    def close(self) -> None:
        with _ending_signals_deferred():
            for host in self.hosts.values():
                host.kill()


@contextmanager
def local_cluster(logs: Path, **variables: str) -> Iterator[LocalCluster]:
    """Gives a cluster whose commands get these variables, and kills them all after the block."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN_VARIABLES)}
    env |= {"GLOO_SOCKET_IFNAME": "lo", **variables}
    logs.mkdir(parents=True, exist_ok=True)
    with (
        # Not beside the logs, whose path may be too long for a socket's.
        tempfile.TemporaryDirectory(prefix="ftd-", ignore_cleanup_errors=True) as sockets,
        _ending_signals_handled_by(signal.default_int_handler),
        closing(LocalCluster(logs, Path(sockets), env)) as cluster,
    ):
        yield cluster


@contextmanager
def _ending_signals_handled_by(handler: Callable[..., object]) -> Iterator[None]:
    heeded = [number for number in _ENDING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def _ending_signals_deferred() -> Iterator[None]:
    """Delays signals to the end of the block, or a Ctrl-C could leave a host unlisted or frozen."""
    received: list[int] = []
    with _ending_signals_handled_by(lambda number, _: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])
