"""How ftd's core behaves from 125 to 1,250 hosts, on the simulated cluster.

    python benchmarks/scale.py [--hosts 125,500,1250] [--lossy-hosts 125] [--lossy-seconds 600]

Times of recovery are virtual. The coordinator's CPU time is real.
"""

import argparse
import gc
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from report import Report

from ftd.core.gossip.events import ProbeHost
from ftd.core.job.events import Event
from ftd.protocol.framing import decode
from ftd.protocol.job.launcher import LauncherEvent, LauncherOrder, Probed, Received, Send
from ftd.protocol.job.peers import PeerMessage
from ftd.protocol.job.progress import TrainerOrders
from ftd.sim.cluster import Cluster
from ftd.sim.host import Host
from ftd.sim.storm import host_names, inject_loss_and_pauses
from ftd.sim.trainers import Script

GPUS = 8
STEP_S = 1.0
QUIET_S = 4.0
LOSSY_STEP_S = 0.25  # so short that most pauses stall the job, and have hosts probed
LOSS = 0.05
PAUSING = 0.01
LONGEST_PAUSE_S = 1.0
encode = msgspec.msgpack.encode


class Meter:
    """The CPU time of one host's job: its turns, and its messages' way through the launcher.

    Each message is encoded, sealed, opened and decoded as often as in production. Sockets and
    trio's scheduling are left out, and so is gossip.
    """

    def __init__(self, host: Host) -> None:
        assert host.job is not None
        self.turns = self.messages = self.bytes_sent = 0
        self.turns_s = self.messages_s = 0.0
        self._cipher = AESGCM(bytes(32))
        self._handle, self._take_turn = host.job.handle, host.job.take_turn
        host.job.handle, host.job.take_turn = self.handle, self.take_turn

    def handle(self, event: Event, now: float) -> bool:
        if not isinstance(event, LauncherEvent):
            return self._handle(event, now)
        sealed = b""
        if isinstance(event, Received | Probed):
            sent = event.message if isinstance(event, Received) else True
            sealed = self._cipher.encrypt(bytes(12), encode(sent), None)
        began = time.thread_time()
        if sealed:
            kind = PeerMessage if isinstance(event, Received) else bool
            decode(self._cipher.decrypt(bytes(12), sealed, None), kind)
        decode(encode(event), LauncherEvent)
        is_news = self._handle(event, now)
        self.messages_s += time.thread_time() - began
        self.messages += 1
        return is_news

    def take_turn(self, now: float) -> list[Any]:
        began = time.thread_time()
        effects = self._take_turn(now)
        decided = time.thread_time()
        for effect in effects:
            if not isinstance(effect, ProbeHost | TrainerOrders):
                order = decode(encode(effect), LauncherOrder)
                if isinstance(order, Send):
                    sealed = self._cipher.encrypt(bytes(12), encode(order.message), None)
                    self.bytes_sent += len(sealed)
        self.turns_s += decided - began
        self.messages_s += time.thread_time() - decided
        self.turns += 1
        self.messages += len(effects)
        return effects


class Recovery(NamedTuple):
    agreed_s: float
    requests: int
    gossip_rate: float
    cpu_s: float
    detail: str


def training(hosts: int, step_s: float, seed: int) -> Cluster:
    script = Script(step_s=step_s, snapshot_every=10)
    nnodes = (hosts // 2, hosts)
    return Cluster.training(host_names(hosts), nnodes, 3, script=script, nproc=GPUS, seed=seed)


def gossip_rate(cluster: Cluster, during: Callable[[], object]) -> float:
    """Returns the bytes that a host sends in a second, while `during` runs."""
    pool, began = list(cluster.gossipers.values()), cluster.now
    before = sum(gossiper.bytes_sent for gossiper in pool)
    during()
    sent = sum(gossiper.bytes_sent for gossiper in pool) - before
    return sent / len(pool) / (cluster.now - began)


def recover(cluster: Cluster, place: int) -> Recovery:
    """Measures the recovery from a silent death just after a step, when it is noticed latest."""
    step = cluster.step
    cluster.run_until(lambda: cluster.step > step, within=10)
    cluster.run(0.01)
    survivors = [cluster[name] for name in cluster.members]
    survivors.pop(place).vanish()
    began, requests = cluster.now, cluster.store_requests.total()
    number, meter = cluster.state.generation + 1, Meter(survivors[0])

    def agree() -> None:
        for host in survivors:
            cluster.run_until(lambda: host.orders.generation == number, within=30)  # noqa: B023

    rate = gossip_rate(cluster, agree)
    recovery = Recovery(
        agreed_s=cluster.now - began,
        requests=cluster.store_requests.total() - requests,
        gossip_rate=rate,
        cpu_s=meter.turns_s + meter.messages_s,
        detail=f"{meter.turns} turns {meter.turns_s:.2f}, {meter.messages} messages "
        f"{meter.messages_s:.2f}, {meter.bytes_sent / 1e6:.1f} MB sent",
    )
    del survivors[0].job.handle, survivors[0].job.take_turn
    cluster.trains_on([host.name for host in survivors], within=10)
    return recovery


def measure_recovery(report: Report, hosts: int, seed: int, base: dict[str, float]) -> None:
    """Adds the rows for one size. `base` has the costs for each host at the first size."""

    def add(measure: str, figure: str, target: str, is_met: bool) -> None:
        report.add(f"{hosts}", measure, figure, report.verdict(target, is_met))

    cluster = training(hosts, STEP_S, seed)
    cluster.run(QUIET_S / 2)  # the rumours of the start have then died down
    rate = gossip_rate(cluster, lambda: cluster.run(QUIET_S))
    flat = rate <= 1.25 * base.setdefault("gossip", rate)
    add("Gossip, bytes a second a host", f"{rate:.0f}", "flat", flat)
    for who, place in (("member", hosts // 2), ("coordinator", 0)):
        agreed_s, requests, rate, cpu_s, detail = recover(cluster, place)
        each = requests / hosts
        linear = each <= 1.25 * base.setdefault(who, each)
        add(f"Dead {who}: agreed generation, virtual s", f"{agreed_s:.2f}", "5", agreed_s < 5)
        add(f"Dead {who}: store requests", f"{requests} ({each:.2f} a host)", "linear", linear)
        add(f"Dead {who}: coordinator's CPU s", f"{cpu_s:.2f} ({detail})", "1", cpu_s < 1)
        report.add(f"{hosts}", f"Dead {who}: gossip meanwhile", f"{rate:.0f}", "")
        cluster.run(1)


def measure_under_loss(report: Report, hosts: int, seconds: int, seed: int) -> None:
    """Adds a row that says whether packet loss and short pauses cost the job a restart."""
    cluster = training(hosts, LOSSY_STEP_S, seed)
    first_step, pauses = (
        cluster.step,
        inject_loss_and_pauses(cluster, seconds, LOSS, PAUSING, LONGEST_PAUSE_S),
    )
    restarts = len(cluster.attempts) - 1
    report.add(
        f"{hosts}",
        f"{seconds} s of {LOSS:.0%} loss, with {PAUSING:.0%} of hosts pausing each second",
        f"{len(cluster.causes)} ejections, {restarts} restarts; {pauses} pauses, "
        f"{cluster.step - first_step} steps",
        report.verdict("none", not cluster.causes and not restarts),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])

    def sizes(text: str) -> list[int]:
        return sorted(int(size) for size in text.split(",") if size)

    parser.add_argument("--hosts", type=sizes, default=[125, 500, 1250], metavar="N,N")
    parser.add_argument("--lossy-hosts", type=sizes, default=[125], metavar="N,N")
    parser.add_argument("--lossy-seconds", type=int, default=600, metavar="S")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.hosts + options.lossy_hosts, default=8) < 8 or options.lossy_seconds < 1:
        parser.error("give at least 8 hosts, and at least 1 second")
    # A collection would walk every host's objects, and charge that to whichever was running.
    gc.disable()
    report = Report("Hosts", "Measure", "Result", "Target")
    base: dict[str, float] = {}
    for hosts in options.hosts:
        measure_recovery(report, hosts, options.seed, base)
    gc.enable()
    gc.set_threshold(100_000)
    for hosts in options.lossy_hosts:
        measure_under_loss(report, hosts, options.lossy_seconds, options.seed)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
