"""A job's hosts, each in a network namespace with its own way to the store."""

import json
import signal
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from tests.cli.support import status_at
from tests.e2e.cluster import Cluster
from tests.e2e.network import Network
from tests.e2e.signalling import send
from tests.s3_server import FaultyProxy, serving

NAMES = "abcde"
PERSIST_EVERY = 15
PATIENCE_S = 300  # several hosts may have to start at once, on a busy machine
STORE_PORT = 9000  # on each host's own loopback


class Pace(NamedTuple):
    """How the script differs from one that starts at once and keeps in step. See e2e/train.py."""

    setup: float = 2
    uneven: float = 0.05
    late: float = 3
    late_every: int = 2 * PERSIST_EVERY

    @property
    def arguments(self):
        return [f"--{name.replace('_', '-')}={value}" for name, value in self._asdict().items()]

    @property
    def slack_s(self):
        """What a wait must allow besides: each fault of a wave may cause two more start-ups."""
        return 10 * (self.setup + self.late)


class Hosts(Cluster):
    def __init__(self, folder, server, pace):
        super().__init__(folder)
        self.server, self.pace, self.proxies = server, pace, {}
        self.journal, self.appends = Journal(folder / "events.jsonl"), Appends()

    def logs(self):
        return f" (the logs are in {self.folder})"

    def wait(self, condition, what, patience=None, poll_s=0.1):
        return super().wait(condition, what, patience or PATIENCE_S + self.pace.slack_s, poll_s)

    def sits_out(self, name):
        """Whether the job holds failures against the host, and makes it wait."""
        status = status_at(self.socket(name))
        return bool(status) and any("failures kept beginning" in job.note for job in status.jobs)

    def stop(self, name):
        """Stops every process of the host, also one that was just being forked."""
        stopped = set()
        while new := set(self.network.processes(name)) - stopped:
            send(new, signal.SIGSTOP)
            stopped |= new
        return stopped

    def switch_off(self, name):
        send(self.stop(name), signal.SIGKILL)

    def await_exit(self, name, patience=30):
        """Whichever way a launcher ends, nothing of its host may outlive it."""
        launcher = self.launchers.pop(name)
        self.wait(lambda: launcher.poll() is not None, f"the launcher of {name} to exit")
        self.wait(
            lambda: not self.network.processes(name), f"the processes of {name} to end", patience
        )


class Appends:
    """Can hold a generation's record on its way to the store, for a fault to fall just then."""

    def __init__(self):
        self.held = []  # the hosts that are writing one
        self._released = threading.Event()
        self._released.set()

    @contextmanager
    def holding(self, is_wanted):
        if is_wanted:
            self._released.clear()
        try:
            yield
        finally:
            self._released.set()

    def let_pass(self, name, request):
        is_record = request.command == "PUT" and "/ledger/" in request.path
        if is_record and b'"generation",' in request.body and not self._released.is_set():
            self.held.append(name)
            self._released.wait()
            self.held.remove(name)


class _Proxy(FaultyProxy):
    def __init__(self, hosts, name):
        super().__init__(hosts.server, STORE_PORT)
        self._let_pass = partial(hosts.appends.let_pass, name)

    def serve(self, relay):
        self._let_pass(relay)
        super().serve(relay)


@contextmanager
def open_hosts(folder, server, pace):
    with ExitStack() as stack:
        hosts = Hosts(folder, server, pace)
        network = hosts.network = Network()
        stack.callback(network.close)
        stack.callback(hosts.close)
        network.build(NAMES)
        for name in NAMES:
            proxy = network.call_inside(name, partial(_Proxy, hosts, name))
            hosts.proxies[name] = stack.enter_context(serving(proxy, poll_s=0.2))
            stack.callback(hosts.switch_off, name)
        hosts.use_s3(server, through=proxy)
        yield hosts


class Journal:
    """What the trainers have logged, summed up as it grows. Any thread may ask."""

    def __init__(self, path):
        self._path, self._offset, self._lock = path, 0, threading.Lock()
        self.trainers = {}  # the newest process of each host
        self.started = {}  # when each generation's first trainer did
        self.spans = {}  # the times of each generation's first and last step
        self.steppers = {}  # the hosts that have finished a step, by generation
        self.first_rank = None  # its host
        # By host, when it began what it is still doing.
        self.setting_up, self.joining, self.spoilt = {}, {}, {}
        self._set_up_in = {}  # the generation that each host's newest process was told at first
        self.last = {"generation": 0, "step": -1, "world": 0}
        self.furthest = -1

    def read(self):
        with self._lock, suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            lines, end, _ = file.read().rpartition(b"\n")
            self._offset += len(lines) + len(end)
            for event in map(json.loads, lines.splitlines()):
                self._note(event)
        return self

    def _note(self, event):
        generation, host = event["generation"], event["host"]
        for doings in (self.setting_up, self.joining, self.spoilt):
            if event["event"] != "batch":
                doings.pop(host, None)
        if event["event"] == "started":
            self.trainers[host], self._set_up_in[host] = event["pid"], generation
            self.started.setdefault(generation, event["time"])
            self.setting_up[host] = event["time"]
        elif event["event"] == "restored":
            if "time" in event and generation != self._set_up_in[host]:
                self.joining[host] = event["time"]
            if event["rank"] == 0:
                self.first_rank = host
        elif event["event"] == "spoilt":
            self.spoilt[host] = event["time"]
        elif event["event"] == "stepped":
            self.spans.setdefault(generation, [event["time"]] * 2)[1] = event["time"]
            self.steppers.setdefault(generation, set()).add(event["host"])
            self.furthest = max(self.furthest, event["step"])
            if generation >= self.last["generation"]:
                self.last = event

    @property
    def members(self):
        return set(self.steppers.get(self.last["generation"], ()))
