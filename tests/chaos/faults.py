"""The faults. Each is a generator that strikes, yields, and then ends what it did.

One that cannot strike returns without yielding.
"""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.chaos.hosts import NAMES
from tests.e2e.cluster import is_running
from tests.e2e.signalling import send

FEWEST_HOSTS = 4  # below this, a preempted host is replaced


def kill_host(hosts, dice, name):
    hosts.switch_off(name)
    yield
    hosts.await_exit(name)
    hosts.start(name)


def power_off(hosts, dice, name):
    """Unlike a killed host's, its connections are not reset."""
    hosts.network.cut_off(name)
    hosts.switch_off(name)
    yield
    hosts.await_exit(name)
    linger(dice)
    hosts.network.cut_off(name, bridge="here")
    hosts.start(name)


def kill_launcher(hosts, dice, name):
    hosts.launchers[name].kill()
    yield
    hosts.await_exit(name)
    hosts.start(name)


def kill_trainer(hosts, dice, name):
    with suppress(psutil.NoSuchProcess):
        trainer = psutil.Process(hosts.journal.read().trainers[name])
        if is_running(trainer) and trainer in hosts.network.processes(name):
            trainer.kill()
            yield


def restart_daemon(hosts, dice, name):
    if daemon := hosts.child(name, "daemon"):
        daemon.kill()
        yield
        hosts.wait(lambda: not hosts.ftd("status", via=name, check=False).returncode, "a daemon")


def freeze(hosts, dice, name):
    stopped = hosts.stop(name)
    yield
    linger(dice)
    send(stopped, signal.SIGCONT)


def slow_host(hosts, dice, name):
    stopped = hosts.stop(name)
    yield
    for _ in range(dice.randint(3, 8)):
        time.sleep(dice.uniform(0.1, 0.8))
        send(stopped, signal.SIGCONT)
        time.sleep(0.1)
        stopped = hosts.stop(name)
    send(stopped, signal.SIGCONT)


def slow_link(hosts, dice, name):
    hosts.network.throttle(name, kbit_s=dice.choice([30, 100, 300]))
    yield
    linger(dice)
    hosts.network.unthrottle(name)


def partition(hosts, dice, *names):
    hosts.network.cut_off(*names)
    yield
    linger(dice)
    hosts.network.cut_off(*names, bridge="here")


def drain(hosts, dice, name):
    yield
    timeout = 100 + hosts.pace.slack_s  # it waits for a start-up to end
    hosts.ftd("drain", name, "--timeout", timeout, via=name, patience=timeout + 20)
    hosts.ftd("undrain", name, via=name)


def preempt(hosts, dice, name):
    hosts.launchers[name].terminate()
    yield
    hosts.await_exit(name)
    if len(hosts.launchers) < FEWEST_HOSTS:
        hosts.start(name)


def add_host(hosts, dice, name):
    hosts.start(name)
    yield


def interrupt_store(hosts, dice, *names):
    """For these hosts, or else for all."""
    way = dice.choice(["stall", "refuse", "throttle", "lose_reply"])
    proxies = [hosts.proxies[name] for name in names or NAMES]
    for proxy in proxies:
        getattr(proxy, way)()
    yield
    linger(dice)
    for proxy in proxies:
        proxy.heal()


def linger(dice):
    """Some faults end before anybody is ejected, some in the recovery, and some after it."""
    time.sleep(dice.uniform(0.5, 6))


class Kind(NamedTuple):
    strike: Callable
    victims: int = 1
    fatal: bool = False  # to a launcher or a daemon
    starts_host: bool = False  # which takes seconds of CPU time
    on_store: bool = False
    is_sudden: bool = True  # it stops its victims at once, so it can be aimed at a moment


KINDS = {
    "kill a host": Kind(kill_host, fatal=True, starts_host=True),
    "cut a host's power": Kind(power_off, fatal=True, starts_host=True),
    "kill a launcher": Kind(kill_launcher, fatal=True, starts_host=True),
    "kill a trainer": Kind(kill_trainer),
    "restart a daemon": Kind(restart_daemon, fatal=True),
    "freeze a host": Kind(freeze),
    "slow a host": Kind(slow_host),
    "slow a link": Kind(slow_link, is_sudden=False),
    "cut off one host": Kind(partition),
    "cut off two hosts": Kind(partition, victims=2),
    "drain a host": Kind(drain, is_sudden=False),
    "preempt a host": Kind(preempt, fatal=True, starts_host=True),
    "add a host": Kind(add_host, starts_host=True, is_sudden=False),
    "interrupt the store": Kind(interrupt_store, victims=0, on_store=True, is_sudden=False),
    "cut a host from the store": Kind(interrupt_store, on_store=True, is_sudden=False),
}
