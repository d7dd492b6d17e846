"""Status and drains against scripted daemons, which can hold a job in any state."""

import json
import os
import socketserver
import threading
import time
from contextlib import ExitStack, suppress

import pytest
from msgspec.structs import replace

from ftd.protocol.blocking import BlockingChannel
from ftd.protocol.control import (
    DrainAccepted,
    DrainRequest,
    Hello,
    JobStatus,
    MemberStatus,
    Refused,
    Status,
)
from ftd.protocol.framing import Disconnected
from ftd.protocol.gossip import Drain, Host, HostInfo
from ftd.protocol.health import GpuStatus, HostHealth
from ftd.protocol.job.peers import SHORT_OF_HOSTS
from ftd.protocol.records import Cause
from tests.cli.support import HOSTILE, HOSTILE_SHOWN, assert_fails, finish, until

SHORTFALL = "waiting for hosts: 1 of at least 2 hosts are here"


def host(name, state="alive", **info):
    return Host(name, ("127.0.0.1", 1), state, 1, HostInfo(**info))


def job(**changes):
    usual = JobStatus(
        name="lm",
        id="id-1",
        location="/store/lm",
        host="n1",
        role="coordinator",
        phase="running",
        generation=3,
        members=(MemberStatus("n1", (0, 1)), MemberStatus("n2", (2, 3))),
        world_size=4,
        step=120,
        step_s=0.25,
        snapshot_step=118,
        checkpoint_step=100,
        checkpoint_time=time.time() - 3 * 3600,
        checkpoint_finite=True,
        note="",
    )
    return replace(usual, **changes)


class Scripted(socketserver.UnixStreamServer):
    def __init__(self, path, hosts, jobs):
        super().__init__(str(path), None)
        self.status = Status(None, tuple(hosts), (), tuple(jobs))
        self.orders, self.polls, self.refusal = [], 0, None
        self.refuses_after = 0

    def finish_request(self, request, _):
        channel = BlockingChannel(request)
        with suppress(Disconnected):
            channel.send(self._answer(channel.receive(Hello, 30)))

    def _answer(self, hello):
        if self.refusal and len(self.orders) >= self.refuses_after:
            return self.refusal
        if not isinstance(hello, DrainRequest):
            self.polls += 1
            return self.status
        drain = Drain(hello.host, hello.drained, hello.reason, 7 + len(self.orders), "n1")
        others = [other for other in self.status.drains if other.host != drain.host]
        self.status = replace(self.status, drains=(*others, drain))
        self.orders.append(hello)
        return DrainAccepted(drain)

    def become(self, **changes):
        self.status = replace(self.status, **changes)

    def keeps_waiting(self, process):
        enough = self.polls + 3
        until(lambda: self.polls >= enough or process.poll() is not None)
        return process.poll() is None


@pytest.fixture
def daemon(shell):
    """Starts one at FTD_SOCKET, or a private one by name."""
    private = shell.folder / f"ftd-{os.geteuid()}"
    private.mkdir(mode=0o700)

    def start(hosts, jobs=(), name=None):
        path = private / f"{name}.sock" if name else shell.folder / "default.sock"
        server = stack.enter_context(Scripted(path, hosts, jobs))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def searching(shell):
    """Options with which a command looks for daemons, and finds only this test's."""
    shell.env["FTD_SOCKET"] = ""
    system = str(shell.folder / "default.sock")
    return {"setup": f"import ftd.protocol.control as c; c.SYSTEM_SOCKET = {system!r}"}


def test_status_puts_problems_first(shell, daemon):
    hosts = [host("n10"), host("n2"), host("n3", note="slow"), host("n4"), host("n5", "dead")]
    daemon(hosts, [job()]).become(drains=(Drain("n4", True, "fan", 7, "n1"),))
    assert shell.out("status").splitlines() == [
        "HOST  STATE  DRAIN          NOTE",
        "n5    dead   -",
        "n4    alive  draining: fan",
        "n3    alive  -              slow",
        "n2    alive  -",
        "n10   alive  -",
        "",
        "job lm: running, generation 3, 4 ranks",
        "  store       /store/lm",
        "  ranks       0-1 on n1, 2-3 on n2",
        "  step        120, 0.25 s each",
        "  snapshot    step 118, in memory",
        "  checkpoint  step 100, 3 h ago",
    ]


def test_status_as_json_gives_every_field_of_a_drain(shell, daemon):
    daemon([host("n4")], []).become(drains=(Drain("n4", True, "fan", 7, "n1"),))
    [drain] = json.loads(shell.out("status", "--json"))["drains"]
    assert (drain["host"], drain["force"]) == ("n4", False)


def test_status_is_loud_about_checkpoints_and_keeps_users_text_as_text(shell, daemon):
    unsaved = job(id="id-2", name=HOSTILE, checkpoint_step=None, checkpoint_time=None)
    daemon([host(HOSTILE, note=HOSTILE)], [job(checkpoint_finite=False), unsaved])
    shell.env["FORCE_COLOR"] = "1"
    piped, seen = shell.out("status"), shell.on_terminal("status")
    assert "\x1b" not in piped and "\x1b[2J" not in seen
    assert piped.count(HOSTILE_SHOWN) == seen.count(HOSTILE_SHOWN) == 3
    assert "NON-FINITE" in piped and "\x1b[1;31m  checkpoint  NONE" in seen


def test_status_gives_verdicts_and_alerts_with_their_evidence(shell, daemon):
    hosts = [host("n1", gpus=2, health="failed", problem="GPU 1: Xid 79"), host("n2", gpus=2)]
    slow = Cause("sluggish", "n2", (3,), "late", evidence=("310 ms against 200 ms",))
    pace = {"slowest_rank": 3, "slowest_host": "n2", "slowest_ratio": 1.55, "goodput": 0.9731}
    gpus = GpuStatus("GPU-a", 0, "H100", temperature_c=61), GpuStatus("GPU-b", 1, "H100", "failed")
    daemon(hosts, [job(alerts=(slow,), min_hosts=2, spares=1, **pace)]).become(
        cluster_name="n1",
        health=HostHealth("failed", "GPU 1: Xid 79", (HOSTILE,), ("no kernel log",), gpus),
        ejection_paused="hot room",
    )
    assert shell.out("status").splitlines()[:-2] == [
        "automatic ejection is paused: hot room; `ftd ejection resume` ends that",
        "",
        "HOST  STATE  GPUS  HEALTH                 DRAIN  NOTE",
        "n1    alive  2     failed: GPU 1: Xid 79  -",
        "n2    alive  2     healthy                -",
        "",
        "host n1: failed: GPU 1: Xid 79",
        f"  evidence    {HOSTILE_SHOWN}",
        "  warning     no kernel log",
        "  GPU  NAME  TEMP  BUSY  CLOCK  ECC  HEALTH",
        "  1    H100  -     -     -      -/-  failed",
        "  0    H100  61 C  -     -      -/-  healthy",
        "",
        "job lm: running, generation 3, 4 ranks",
        "  alert       host n2 (rank 3) sluggish: late",
        "                310 ms against 200 ms",
        "  store       /store/lm",
        "  ranks       0-1 on n1, 2-3 on n2",
        "  hosts       2, of at least 2, 1 spare",
        "  step        120, 0.25 s each",
        "  slowest     rank 3 on n2, 1.55 times the others' time",
        "  goodput     97.3%",
    ]
    assert shell.json("status")["hosts"][0]["health"]["gpus"][1]["uuid"] == "GPU-b"


def test_status_of_a_thousand_hosts_fits_a_screen_and_no_flood_hides_a_problem(shell, daemon):
    names = [f"gpu{index:04d}" for index in range(1000)]
    hosts = {name: host(name, gpus=8) for name in names}
    for index, name in enumerate(names[100:300]):
        hosts[name] = host(name, gpus=8, health="degraded", problem=f"hot for {index} s")
    hosts |= {name: host(name, "dead", gpus=8) for name in names[900:932]}
    members = tuple(MemberStatus(name, (rank,)) for rank, name in enumerate(names[300:900]))
    server = daemon(hosts.values(), [job(members=members, world_size=600)])
    server.become(drains=(Drain("gpu0999", True, "fan", 0, "n1"),))
    lines = shell.out("status").splitlines()
    assert lines[0] == "1000 hosts with 8000 GPUs: 32 dead, 200 degraded, 1 drained, 767 ok"
    assert lines[2].split()[:2] == ["gpu[0900-0931]", "dead"]
    assert [line.split("  ")[0] for line in lines[11:14]] == [
        "and 192 more degraded",
        "gpu0999",
        "gpu[0000-0099,0300-0899,0932-0998]",
    ]
    assert "  ranks       0-599 on gpu[0300-0899]; rank 0 on gpu0300" in lines
    assert len(lines) <= 24 and max(map(len, lines)) <= 100
    everything = shell.out("status", "--all")
    assert all(f"\n{name} " in everything for name in names) and "599 on gpu0899" in everything


def test_a_watch_follows_the_job_and_outlasts_the_daemon(shell, daemon):
    def read_until(process, words):
        return next(line for line in process.stdout if words in line)

    watch = shell.start("status", "--watch", "100ms")
    read_until(watch, "no daemon answers")
    server = daemon([host("n1")], [job()])
    read_until(watch, "120, 0.25 s each")
    stream = shell.start("status", "--watch", "100ms", "--json")
    server.become(jobs=(job(step=121, note=HOSTILE),))
    assert json.loads(read_until(stream, '"step": 121'))["jobs"][0]["note"] == HOSTILE
    seen = shell.on_terminal("status", "--watch", until="121, 0.25 s each")
    assert HOSTILE_SHOWN in seen and seen.index("\x1b[?1049h") < seen.index("\x1b[?1049l")


def test_no_color_is_heeded_on_a_terminal(shell, daemon):
    daemon([host("n1", "dead")])
    shell.env["NO_COLOR"] = "1"
    seen = shell.on_terminal("status")
    assert "dead" in seen and "\x1b" not in seen


def test_json_has_the_fields_that_are_at_their_defaults(shell, daemon):
    daemon([host("n1")], [job(step=None)])
    status = shell.json("status")
    assert status["hosts"][0]["info"].items() >= {"note": "", "busy": False, "cleared": 0}.items()
    assert list(status["hosts"][0]["info"]) == list(HostInfo.__struct_fields__)
    assert (status["hosts"][0]["accuser"], status["hosts"][0]["drained"]) == ("", False)
    assert list(status["jobs"][0]) == list(JobStatus.__struct_fields__)


def test_status_merges_the_daemons_that_it_finds(shell, daemon, searching):
    assert_fails(shell.run("status", **searching), "no daemon is running", "--socket")
    daemon([host("gpu1")])
    daemon([host("n1"), host("n2", "suspect")], [job(step=120)], name="a")
    daemon([host("n1"), host("n2")], [job(host="n2", role="member", step=119)], name="b")
    stale = daemon([host("n3")], name="c")
    stale.shutdown()
    stale.server_close()
    status = shell.json("status", **searching)
    assert [(h["name"], h["state"]) for h in status["hosts"]] == [
        (name, "alive") for name in ("gpu1", "n1", "n2")
    ]
    assert [j["step"] for j in status["jobs"]] == [120]


def test_one_bad_daemon_does_not_hide_the_others_but_stops_a_drain(shell, daemon, searching):
    good = daemon([host("n1")], name="a")
    daemon([], name="b").refusal = Refused("another version")
    result = shell.run("status", **searching)
    assert (result.returncode, result.stderr) == (0, "ftd: another version\n")
    assert "n1" in result.stdout
    assert_fails(shell.run("drain", "n1", **searching), "another version")
    assert not good.orders


def test_a_drain_reaches_each_job_once_through_a_host_that_stays(shell, daemon, searching):
    pair = [host("n1"), host("n2")]
    servers = [
        daemon([host("gpu1")]),
        daemon(pair, [job(host="n2")], name="a"),
        daemon(pair, [job(host="n1")], name="b"),
        daemon(pair, [job(host="n2", id="another")], name="c"),
    ]
    shell.out("drain", "n2", "--no-wait", **searching)
    assert [len(server.orders) for server in servers] == [0, 0, 1, 1]


def test_a_drain_waits_for_its_own_version_and_tells_of_a_stopped_job(shell, daemon):
    server = daemon([host("n1"), host("n2", busy=True, cleared=6)], [job()])
    waiting = shell.start("drain", "n2")
    assert server.keeps_waiting(waiting)
    stopped = job(phase="forming", members=(MemberStatus("n1", ()),), note=SHORTFALL)
    server.become(hosts=(host("n2", cleared=8),), jobs=(stopped,))
    assert server.keeps_waiting(waiting)
    server.become(hosts=(host("n2", cleared=7),))
    assert finish(waiting).stdout.splitlines() == [
        "draining n2",
        f"job lm is now below its minimum ({SHORTFALL})",
        "n2 is drained, and safe to switch off",
    ]


def test_a_drain_tells_of_a_job_that_only_gossip_shows(shell, daemon):
    server = daemon([host("n1"), host("n2", busy=True), host("n3", note=SHORT_OF_HOSTS)])
    assert "n2 serves a job that is not in sight" in shell.out("drain", "n2", "--no-wait")
    waiting = shell.start("drain", "n2")
    until(lambda: len(server.orders) == 2)
    others = host("n1", note=SHORT_OF_HOSTS), server.status.hosts[2]
    server.become(hosts=(*others, host("n2", cleared=8)))
    told = finish(waiting).stdout.splitlines()[1:-1]
    assert told == [f"a job on n1 is now below its minimum ({SHORT_OF_HOSTS})"]


def test_a_busy_host_whose_daemon_restarts_is_waited_for(shell, daemon):
    server = daemon([host("n2", "left", busy=True)])
    waiting = shell.start("drain", "n2")
    assert server.keeps_waiting(waiting)
    server.become(hosts=(host("n2", cleared=7),))
    assert "safe to switch off" in finish(waiting).stdout


def test_a_dead_host_that_still_has_ranks_is_waited_for(shell, daemon):
    server = daemon([host("n2", "dead")], [job()])
    waiting = shell.start("drain", "n2")
    assert server.keeps_waiting(waiting)
    server.become(jobs=(job(members=(MemberStatus("n1", (0, 1)),)),))
    assert "n2 is dead, so it cannot confirm" in finish(waiting).stdout


def test_an_order_that_the_daemon_forgot_is_given_again(shell, daemon):
    server = daemon([host("n2")])
    waiting = shell.start("drain", "n2")
    until(lambda: server.orders)
    server.become(drains=())
    until(lambda: len(server.orders) == 2)
    server.become(hosts=(host("n2", cleared=8),))
    assert "safe to switch off" in finish(waiting).stdout


def test_a_list_is_drained_whole_or_not_at_all(shell, daemon):
    server = daemon([*(host(f"gpu{index:02d}") for index in range(1, 13)), host("odd,[1]")])
    typo = shell.run("drain", "gpu[01-03]", "gpu04,gqu12")
    assert_fails(typo, "no host is named gqu12; did you mean gpu12? No order was given.")
    assert_fails(shell.run("undrain", "gpu01", "gpu[03-02]"), "[03-02] runs backwards")
    assert not server.orders
    said = shell.out("drain", "gpu[01-03],gpu12", "gpu02", "odd,[1]", "--force", "--no-wait")
    assert said == "draining gpu[01-03,12],odd,[1] by force\n"
    assert [(order.host, order.force) for order in server.orders] == [
        (name, True) for name in ("gpu01", "gpu02", "gpu03", "gpu12", "odd,[1]")
    ]
    server.refusal, server.refuses_after = Refused("the table is full"), 7
    assert_fails(shell.run("drain", "gpu[05-08]"), "full; the order stands for gpu[05-06] only")


def test_a_drain_of_several_tells_its_progress_and_calls_safe_only_those_that_are(shell, daemon):
    busy, dead = host("n2", busy=True), host("n5", "dead")
    hosts = [busy, host("n3", cleared=8), host("n4", cleared=9), dead]
    server = daemon(hosts, [job(phase="flushing")])
    result = shell.run("drain", "n[2-5]", "--timeout", "0s")
    why = "n2 is needed by job lm, which is flushing at step 120"
    assert_fails(result, f"n2 is not yet safe to switch off after 0 s ({why})")
    assert result.stdout.splitlines()[1:] == [
        "n[3-4] are drained, and safe to switch off",
        "n5 is dead, so it cannot confirm; it stays drained on return",
    ]
    waiting = shell.start("drain", "n2", "n5", "--timeout", "5m")
    assert waiting.stdout.readline() == "draining n[2,5]\n"
    progress = waiting.stdout.readline()
    assert progress.startswith("1 of 2 done after ") and progress.endswith(f" s: {why}\n")
    server.become(hosts=(host("n2", cleared=11), dead), jobs=())
    assert "n2 is drained, and safe to switch off" in finish(waiting).stdout


@pytest.mark.parametrize(
    ("hosts", "min_hosts", "spares", "warning"),
    [
        ("n2", 1, 0, None),
        ("n3", 2, 0, None),
        ("n2", 2, 1, None),
        ("n2", 2, 0, "minimum of 2 hosts, to 1; it will wait for hosts"),
        ("n[1-2]", 2, 1, "minimum of 2 hosts, to 0 and 1 spare; it will wait for hosts"),
        ("n2", 2, None, "to 1; it will wait for hosts, unless spares step in"),
        ("n[2-3]", 2, 1, "to 1; it will wait for hosts, unless spares step in"),
    ],
)
def test_a_drain_below_the_minimum_says_so_and_goes_on(
    shell, daemon, hosts, min_hosts, spares, warning
):
    server = daemon([host("n1"), host("n2"), host("n3")], [job(min_hosts=min_hosts, spares=spares)])
    said = shell.out("drain", hosts, "--no-wait").splitlines()[1:]
    assert [line.endswith(warning) for line in said] == ([True] if warning else [])
    assert server.orders


def test_undrain_does_not_promise_a_host_that_is_unwell_or_away(shell, daemon):
    unwell = host("n3", cleared=9, health="failed", problem="Xid 79")
    daemon([host("n1", cleared=7), host("n2", cleared=8), unwell, host("n4", "left")])
    assert shell.out("undrain", "n[1-4]").splitlines() == [
        "n[1-2] are undrained, and jobs may use them",
        "n3 is undrained, but still failed: Xid 79",
        "n4 has left; it is undrained once in touch",
    ]
