"""What the unit's hardening takes away, and what it has to leave."""

import json
import re

import pytest

from tests.service.support import CHECKOUT

# Runs in the daemon's place. Each result is "ok" or the error's name.
PROBE = """
import errno, json, os, socket

def attempt(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"

results = {
    "gpu": attempt(os.open, "/dev/nvidia0", os.O_RDWR),
    "driver's files": attempt(os.listdir, "/proc/driver"),
    "infiniband": attempt(open, "/sys/class/infiniband/mlx5_0/ports/1/state"),
    "kernel log": attempt(os.open, "/dev/kmsg", os.O_RDONLY),
    "interfaces": attempt(socket.if_nameindex),
    "own state": attempt(open, "/var/lib/ftd/new", "w"),
    "writing elsewhere": attempt(open, "/srv/open/new", "w"),
    "homes": attempt(open, "/home/somebody/notes"),
    "becoming root": attempt(os.setuid, 0),
}
with open("/run/ftd/results", "w") as file:
    json.dump(results, file)
"""
EXPECTED = {
    "gpu": "ENXIO",  # past every check, to where a driver would be
    "driver's files": "ok",
    "infiniband": "ok",
    "kernel log": "ok",
    "interfaces": "ok",
    "own state": "ok",
    "writing elsewhere": "EROFS",
    "homes": "EACCES",
    "becoming root": "EPERM",
}


@pytest.fixture
def machine(fleet):
    (machine,) = fleet.boot(["gpu1"])
    machine.write("/etc/systemd/system/ftd.service", (CHECKOUT / "systemd/ftd.service").read_text())
    machine.run("systemd-sysusers", CHECKOUT / "systemd/ftd.sysusers")
    machine.write("/usr/bin/ftd", f"#!/usr/bin/python3\n{PROBE}", mode="755")
    return machine


def test_systemd_finds_no_fault_and_little_exposure(machine):
    verified = machine.run("systemd-analyze", "verify", "--recursive-errors=no", "ftd.service")
    assert verified.stdout + verified.stderr == ""
    review = machine.output("systemd-analyze", "security", "--offline=true", "ftd.service")
    assert float(re.search(r"Overall exposure level for ftd.service: ([\d.]+)", review)[1]) <= 4.0


def test_the_sandbox_leaves_the_hardware_in_reach(machine):
    # Major 60 is kept for experiments, so no real driver answers. Not every user may open it.
    machine.run("mknod", "-m", "660", "/dev/nvidia0", "c", "60", "0")
    machine.run("chgrp", "video", "/dev/nvidia0")
    machine.run("mknod", "-m", "444", "/dev/kmsg", "c", "1", "11")
    machine.write("/sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n")
    machine.write("/home/somebody/notes", "for all to read")
    machine.run("install", "-d", "-m", "777", "/srv/open")

    def probe(setting=""):
        as_one_shot = f"[Service]\nType=oneshot\nRestart=no\n{setting}\n"
        machine.write("/etc/systemd/system/ftd.service.d/probe.conf", as_one_shot)
        machine.run("systemctl", "daemon-reload")
        started = machine.run("systemctl", "start", "ftd", check=False)
        assert started.returncode == 0, machine.journal()
        return json.loads(machine.output("cat", "/run/ftd/results"))

    assert probe() == EXPECTED
    for tempting, casualty in [
        ("PrivateDevices=yes", "gpu"),
        ("DevicePolicy=closed", "gpu"),
        ("ProcSubset=pid", "driver's files"),
        ("ProtectKernelLogs=yes", "kernel log"),
    ]:
        assert probe(tempting)[casualty] != EXPECTED[casualty], tempting
