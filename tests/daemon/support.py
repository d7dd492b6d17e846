"""A real daemon with a config of the test's, and callers that are other users or launchers."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import closing, suppress
from pathlib import Path

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.control import LauncherHello, Refused, Status, StatusRequest, Welcome
from ftd.protocol.framing import Disconnected
from ftd.protocol.job.facts import HostFacts
from ftd.protocol.job.launcher import Invocation, LedgerSeen, Orders
from ftd.protocol.records import Cause, Generation, JobState, Member, Record, Settings, View
from tests.cli.support import ROOT, status_at, until

ALICE, BOB, OPERATORS = 61001, 61002, 61100
CLUSTER = '[cluster]\nbind = "127.0.0.1:0"\n'
# Appends what an incident command is given to the file that is its argument.
RECORDER = """import json, os, sys
told = {k: v for k, v in os.environ.items() if k.startswith(("FTD_", "NOTIFY"))}
with open(sys.argv[1], "a") as file:
    print(json.dumps({"env": told, **json.load(sys.stdin)}), file=file)
"""

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users takes root")


class Service:
    def __init__(self, shell, settings="", name="n1", **options):
        self.shell, self.name, self._options = shell, name, options
        self.socket, self.config = shell.folder / f"{name}.sock", shell.folder / f"{name}.toml"
        self._log, self._incidents = (shell.folder / f"{name}.{end}" for end in ("log", "told"))
        self._incidents.touch()
        if not (key := shell.folder / "cluster.key").exists():
            key.touch(0o600)
            key.write_text(secrets.token_hex(32))
        self.write(settings)
        self.start()

    def write(self, settings):
        command = [sys.executable, "-S", "-c", RECORDER, str(self._incidents)]
        tables = {
            "[metrics]": 'bind = "127.0.0.1:0"',
            "[health]": "enabled = false",
            "[incidents]": f"command = {json.dumps(command)}",
        }
        rest = [f"{head}\n{body}" for head, body in tables.items() if head not in settings]
        self.config.write_text("\n".join([f'node_name = "{self.name}"', settings, *rest]))

    def start(self):
        with self._log.open("w") as log:
            arguments = ("daemon", "--config", self.config, "--socket", self.socket)
            self.process = self.shell.start(*arguments, stderr=log, **self._options)
        until(self.status)

    def restart(self):
        self.process.kill()
        self.process.wait()
        self.start()

    def reload(self):
        before = len(re.findall('event="?reload', self.log))
        self.process.send_signal(signal.SIGHUP)
        until(lambda: len(re.findall('event="?reload', self.log)) > before)

    @property
    def log(self):
        return self._log.read_text()

    def status(self):
        assert self.process.poll() is None, self.log
        return status_at(self.socket)

    @property
    def gossip_address(self):
        return next(host.address for host in self.status().hosts if host.name == self.name)

    @property
    def seeded(self):
        """The settings of a host that joins this one."""
        return f'{CLUSTER}seeds = ["127.0.0.1:{self.gossip_address[1]}"]\n'

    @property
    def metrics_address(self):
        ports = until(lambda: re.findall(r'"serving metrics".* port=(\d+)', self.log))
        return "127.0.0.1", int(ports[-1])

    def page(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.metrics_address[1]}/metrics", timeout=30) as page:
            return page.read().decode()

    def metric(self, name, /, **labels):
        return value_of(self.page(), name, **labels)

    def incidents(self):
        return [json.loads(line) for line in self._incidents.read_text().split("\n")[:-1]]

    def connections(self, count, uid=None, groups=()):
        """The kernel notes who calls `connect`, so a child does that on the sockets it inherits."""
        sockets = [socket.socket(socket.AF_UNIX) for _ in range(count)]

        def connect():
            for each in sockets:
                each.connect(str(self.socket))

        if uid is None:
            connect()
        else:
            identity = {"user": uid, "group": uid, "extra_groups": groups}
            subprocess.run(["/bin/true"], preexec_fn=connect, check=True, timeout=60, **identity)
        return [BlockingChannel(each) for each in sockets]

    def ask(self, request, expected, uid=None, groups=()):
        with closing(self.connections(1, uid, groups)[0]) as channel:
            with suppress(Disconnected):  # a refusal may not wait for the whole request
                channel.send(request)
            return channel.receive(expected | Refused, 30)

    def seen_by(self, uid, groups=()):
        return self.ask(StatusRequest(), Status, uid, groups)

    def attach(self, hello, uid=None):
        (channel,) = self.connections(1, uid)
        channel.send(hello)
        answer = channel.receive(Welcome | Refused, 30)
        assert isinstance(answer, Welcome), answer
        return channel


def value_of(page, name, /, **labels):
    samples = (s for family in text_string_to_metric_families(page) for s in family.samples)
    found = (s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
    return next(found, None)


def launcher_hello(job="job", host="n1", nonce="nonce", key=b"k" * 32):
    """Of the one host of a job that is training."""
    me = Member(host, nonce, ("127.0.0.1", 1), 1)
    generation = Generation(1, (me,), True, (Cause("formed"),))
    state = JobState(f"id-{secrets.token_hex(4)}", job, "open", generation=1, generation_seq=2)
    return LauncherHello(
        invocation=Invocation(me, Settings(), f"/stores/{job}", 0),
        gossip_key=key,
        view=View(Record(1, 2, "record", nonce, 0, generation, state), generation),
        facts=HostFacts(warm=True, generation=1, trainers="running"),
        orders=Orders(),
    )


def ledger_news(hello, seq, body, author):
    head = replace(hello.view.head, seq=seq, body=body, author=author)
    return LedgerSeen(replace(hello.view, head=head))


def is_hung_up_on(sock):
    sock.settimeout(30)
    try:
        while sock.recv(1 << 16):
            pass
    except ConnectionResetError:
        pass
    except TimeoutError:
        return False
    return True


class User:
    """Runs the real command as somebody who has no account, and a home in the test's folder."""

    def __init__(self, shell, uid, groups=()):
        if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("this machine allows no mount namespace")
        self.shell, self.home = shell, shell.folder / f"home-{uid}"
        self.home.mkdir(0o700, exist_ok=True)
        os.chown(self.home, uid, uid)
        self._prefix = ["unshare", "--mount", "--propagation", "private", sys.executable]
        self._prefix += [Path(__file__).with_name("as_user.py"), uid, ",".join(map(str, groups))]
        self._env = {"HOME": str(self.home), "TMPDIR": str(self.home), "USER": f"user{uid}"}
        self._env |= {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "PATH": os.environ["PATH"]}

    def start(self, *arguments, **options):
        command = [*self._prefix, sys.executable, "-m", "ftd", *arguments]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            list(map(str, command)), cwd=self.home, env=self._env, text=True, **(pipes | options)
        )
        self.shell.processes.append(process)
        return process
