"""The real command in a subprocess, and real daemons on loopback."""

import json
import os
import pty
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ftd.cli.common.client import NoAnswer, ask
from ftd.protocol.control import Status, StatusRequest

ROOT = Path(__file__).parents[2]
HOSTILE = "[bold]x[/nope] \x1b[2J\nforged"
HOSTILE_SHOWN = r"[bold]x[/nope] \x1b[2J\nforged"
# A test run in the background inherits SIGINT as ignored.
HEEDS_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
WAITS_FOR_THE_DISK = "import ftd.durable; ftd.durable.WRITE_TIMEOUT_S = 600\n"


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def status_at(path):
    with suppress(NoAnswer):
        return ask(str(path), StatusRequest(), Status)


def assert_fails(result, *phrases):
    assert result.returncode == 1, result
    assert result.stderr.startswith("ftd: ") and result.stderr.count("\n") == 1, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


class Shell:
    """Runs commands in a folder of their own, which is also their TMPDIR."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"TMPDIR": str(folder), "FTD_SOCKET": str(folder / "default.sock")}
        self.processes = []

    def start(self, *args, setup=None, **options):
        """`setup` is Python that runs in the command's process first."""
        entry = ["-m", "ftd"]
        if setup:
            entry = ["-c", f"{setup}\nimport sys, ftd.cli\nsys.exit(ftd.cli.main())"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [sys.executable, *entry, *map(str, args)],
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": str(ROOT), **self.env},
            text=True,
            **(pipes | options),
        )
        self.processes.append(process)
        return process

    def run(self, *args, **options):
        return finish(self.start(*args, **options))

    def out(self, *args, **options):
        result = self.run(*args, **options)
        assert (result.returncode, result.stderr) == (0, ""), result
        return result.stdout

    def json(self, *args, **options):
        return json.loads(self.out(*args, "--json", **options))

    def on_terminal(self, *args, until=None):
        """`until` is text at which to press Ctrl-C."""
        ours, theirs = pty.openpty()
        self.env = {"TERM": "xterm", "NO_COLOR": ""} | self.env
        process = self.start(*args, stdout=theirs, stderr=theirs, setup=HEEDS_CTRL_C)
        os.close(theirs)
        seen, code = b"", 0
        with suppress(OSError):  # a terminal's way to say that the other end has closed
            while chunk := os.read(ours, 1 << 16):
                seen += chunk
                if until and not code and until.encode() in seen:
                    process.send_signal(signal.SIGINT)
                    code = 130
        os.close(ours)
        assert process.wait(60) == code, seen
        return seen.decode()


def finish(process):
    stdout, stderr = process.communicate(timeout=120)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@contextmanager
def new_shell():
    # Not tmp_path: a socket's path must be short, or ftd falls back to the real /tmp/ftd-UID.
    with tempfile.TemporaryDirectory(prefix="ftd-test-", dir="/tmp") as folder:
        shell = Shell(Path(folder))
        try:
            yield shell
        finally:
            for process in shell.processes:
                with process:
                    process.kill()


class ClusterHost:
    """A daemon with the folder's cluster key. It keeps its port when it is started again."""

    def __init__(self, shell, name, seed=None, socket=None, setup=None):
        self.shell, self.name, self.port = shell, name, 0
        self.socket = socket or shell.folder / f"{name}.sock"
        self._seeds = [f"127.0.0.1:{seed.port}"] if seed else []
        if not (key := shell.folder / "key").exists():
            key.write_text(secrets.token_hex(32))
        self.start(setup)

    def start(self, setup=None):
        config = self.shell.folder / f"{self.name}.toml"
        config.write_text(
            f'node_name = "{self.name}"\n[cluster]\nkey_file = "key"\n'
            f'bind = "127.0.0.1:{self.port}"\nseeds = {json.dumps(self._seeds)}\n'
            "[metrics]\nenabled = false\n"
        )
        command = ["daemon", "--config", config, "--socket", self.socket]
        self.process = self.shell.start(*command, setup=setup)
        self.port = until(lambda: self.sees(self.name)).address[1]

    def sees(self, name, state="alive"):
        assert self.process.poll() is None, self.process.stderr.read()
        hosts = status.hosts if (status := status_at(self.socket)) else ()
        return next((host for host in hosts if (host.name, host.state) == (name, state)), None)

    def drained(self):
        return {d.host: d.reason for d in status_at(self.socket).drains if d.drained}

    def kill(self):
        self.process.kill()
        self.process.wait()


def cluster(shell, size):
    first = ClusterHost(shell, "n1")
    hosts = [first, *(ClusterHost(shell, f"n{index}", first) for index in range(2, size + 1))]
    until(lambda: all(host.sees(other.name) for host in hosts for other in hosts))
    return hosts


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True
