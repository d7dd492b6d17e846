"""One user's real job trains on while another user and strangers send whatever they like."""

import json
import socket
import stat
import subprocess
from contextlib import ExitStack, closing, suppress
from random import Random

import psutil

from ftd.protocol.control import StatusRequest, TrainerHello
from ftd.protocol.framing import frame, prefix
from ftd.protocol.job.progress import Progress
from ftd.protocol.sealing import DatagramSealer, KeyRing
from tests.cli.support import assert_fails, finish, until
from tests.daemon.support import (
    ALICE,
    BOB,
    CLUSTER,
    OPERATORS,
    Service,
    User,
    is_hung_up_on,
    needs_root,
)

pytestmark = needs_root

SCRIPT = """import os, time, torch, torch.distributed as dist
from trainer_hooks import supervise

dist.init_process_group("gloo")
with supervise({"model": torch.nn.Linear(2, 2)}) as run:
    for step in run.steps(10**6):
        time.sleep(0.05)
        if os.path.exists("crash"):
            os.unlink("crash")
            raise ValueError("a secret")
        if os.path.exists("finish"):
            run.stop()
"""


def garbage(seed):
    noise = Random(seed).randbytes(3000)
    greeting = b"ftd-job\x01" + noise[:16]
    return [
        noise,
        prefix(2**32 - 1) + noise,
        prefix(len(noise)) + noise,
        prefix(5000) + noise,
        frame(StatusRequest())[:-1],
        greeting + prefix(1 << 24),
        greeting + prefix(100) + noise,
        b"ftd\x01" + noise,
    ]


def send_and_be_hung_up_on(sock, data):
    with closing(sock):
        with suppress(OSError):
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
        assert is_hung_up_on(sock)


def attack(service, launcher_address, stack):
    for address in (service.gossip_address, service.metrics_address, launcher_address):
        for _ in range(280):
            stack.enter_context(socket.create_connection(address, 30))
        for data in garbage(1):
            send_and_be_hung_up_on(socket.create_connection(address, 30), data)
    for data in garbage(2):
        send_and_be_hung_up_on(service.connections(1, BOB)[0].socket, data)
    for deaf in service.connections(50, BOB):
        stack.enter_context(closing(deaf)).send(StatusRequest())

    address, rng = service.gossip_address, Random(3)
    udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    keyless = DatagramSealer(KeyRing([bytes(32)])).seal(b"hello", address, 0)
    for _ in range(500):
        for data in (keyless, keyless[:30], rng.randbytes(rng.choice([0, 60, 1400, 9000]))):
            udp.sendto(data, address)


def test_a_job_trains_on(shell):
    shell.folder.chmod(0o755)
    service = Service(shell, f"admin_group = {OPERATORS}\n{CLUSTER}")
    alice, bob = User(shell, ALICE), User(shell, BOB)
    (store := shell.folder / "store").mkdir()
    store.chmod(0o1777)
    (script := shell.folder / "train.py").write_text(SCRIPT)
    via = ("--socket", service.socket)
    run = ("run", *via, "--node-name", "n1", "--store", store, "--rdzv-id", "hers", script)
    with (shell.folder / "alice.log").open("w") as log:
        launcher = alice.start(*run, stdout=log, stderr=subprocess.STDOUT)

    def trains_in(generation):
        def step():
            assert launcher.poll() is None, (shell.folder / "alice.log").read_text()
            jobs = service.status().jobs
            assert all(job.generation <= generation for job in jobs)
            return (jobs and jobs[0].generation == generation and jobs[0].step) or 0

        first = until(step)
        until(lambda: step() > first + 5)

    trains_in(1)
    assert "hers" in finish(alice.start("status", *via)).stdout
    shown = finish(bob.start("status", "--json", *via)).stdout
    assert "n1" in shown and "hers" not in shown
    assert_fails(finish(bob.start("drain", "n1", *via)), "only root")
    assert finish(bob.start("stop", "hers", *via)).returncode == 1
    assert_fails(finish(bob.start(*run)), "hers")
    assert stat.S_IMODE((store / "hers" / "key").stat().st_mode) == 0o600
    assert_fails(finish(bob.start("history", store / "hers")), "denied")
    operator = User(shell, BOB, [OPERATORS])
    assert "paused" in finish(operator.start("ejection", "pause", *via)).stdout

    assert psutil.Process(launcher.pid).uids() == (ALICE,) * 3
    (member,) = json.loads(min((store / "hers/ledger").glob("*1.json")).read_text())["body"][
        "members"
    ]
    with ExitStack() as stack:
        (impostor,) = service.connections(1, BOB)
        impostor.socket.sendall(
            frame(TrainerHello(member["nonce"], 1, 0)) + frame(Progress(10**5, stop_at=0))
        )
        assert is_hung_up_on(stack.enter_context(impostor.socket))
        attack(service, tuple(member["address"]), stack)
        trains_in(1)
        assert service.metric("ftd_refused_total", port="gossip") > 100
    assert service.status().jobs[0].step < 10**5 and len(service.status().hosts) == 1
    assert "Traceback" not in service.log and service.log.count("launcher attached") == 1

    (alice.home / "crash").touch()
    trains_in(2)
    (told,) = until(service.incidents)
    assert (told["kind"], told["uid"]) == ("crashed", ALICE) and "a secret" in told["summary"]
    (alice.home / "finish").touch()
    assert launcher.wait(60) == 0


def test_a_launcher_tells_nothing_to_another_users_socket(shell):
    shell.folder.chmod(0o1777)
    path, alice = shell.folder / "squatted.sock", User(shell, ALICE)
    (shell.folder / "train.py").write_text(SCRIPT)
    with socket.socket(socket.AF_UNIX) as squatter:

        def listen():
            squatter.bind(str(path))
            path.chmod(0o666)
            squatter.listen()

        subprocess.run(["/bin/true"], user=BOB, group=BOB, preexec_fn=listen, check=True)
        result = finish(
            alice.start("run", "--no-warm", "--socket", path, shell.folder / "train.py")
        )
        assert result.returncode == 1 and f"is served by user {BOB}" in result.stderr
        with squatter.accept()[0] as caller:
            assert caller.recv(1) == b""
