"""Hosts that each have their own systemd, files, accounts, host name and network."""

import json
import os
import secrets
import shutil
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.e2e.cluster import FTD, Cluster
from tests.e2e.network import Network
from tests.health import driver
from tests.service.support import CHECKOUT, require, run
from tests.versions import PACKAGE_FOLDERS

BOOT = Path(__file__).with_name("boot")
PATH = "/usr/sbin:/usr/bin"
ROOT_FILE_SYSTEM = "ftd-test / overlay "


def own_cgroup():
    mounts = (p.mountpoint for p in psutil.disk_partitions(all=True) if p.fstype == "cgroup2")
    mount = require(next(mounts, None), "a cgroup2 file system")
    return Path(mount + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


class Machine:
    def __init__(self, fleet, name, stack):
        self.name, self._fleet = name, fleet
        self._cgroup = own_cgroup() / f"ftd-test-{secrets.token_hex(4)}"
        self._cgroup.mkdir()
        stack.callback(self._remove_cgroup)
        scratch = fleet.folder / f"{name}.root"
        scratch.mkdir()
        folders = [fleet.folder, fleet.packages, CHECKOUT]
        # The machine has /usr already, and dpkg must be able to write there.
        folders += [path for path in (sys.base_prefix, sys.prefix) if path != "/usr"]
        folders += [path for path in PACKAGE_FOLDERS if not path.startswith(sys.prefix)]
        # Not `ip netns exec`, which hides the cgroups.
        network = f"--net=/run/netns/{fleet.network.enter(name)[-1]}"
        command = ["nsenter", network, BOOT, self._cgroup, scratch, name, *folders]
        self._boot = fleet.spawn(command, f"{name}-boot")
        stack.callback(self._boot.wait, 30)
        stack.callback(self._switch_off)
        self._init = fleet.wait(self._find_systemd, f"{name} to boot")
        fleet.wait(self._is_up, f"systemd on {name}")

    def _find_systemd(self):
        assert self._boot.poll() is None, self._fleet.logs()
        with suppress(psutil.NoSuchProcess):
            return next((p for p in self._boot.children() if p.name() == "systemd"), None)

    def _is_up(self):
        return self.run("systemctl", "is-system-running", check=False).stdout == "running\n"

    def _switch_off(self):
        if self._boot.poll() is None:
            self._boot.kill()

    def _remove_cgroup(self):
        events = self._cgroup / "cgroup.events"
        self._fleet.wait(lambda: "populated 0" in events.read_text(), f"{self.name} to be off")
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)

    def enter(self):
        # What follows may be dpkg or rm, which must never see the real root.
        assert ROOT_FILE_SYSTEM in Path(f"/proc/{self._init.pid}/mounts").read_text()
        return ["nsenter", "--target", str(self._init.pid), "-m", "-p", "-n", "-i", "-u", "-C"]

    def run(self, *command, **options):
        return run(*self.enter(), "env", "-i", f"PATH={PATH}", *command, **options)

    def output(self, *command, **options):
        return self.run(*command, **options).stdout.strip()

    def write(self, path, text, mode="644"):
        self.run("install", "-D", "-m", mode, "/dev/stdin", path, input=text)

    def exists(self, path):
        return self.run("test", "-e", path, check=False).returncode == 0

    def fit_gpus(self, count):
        """Healthy ones, which the installed service sees from its next start."""
        folder = self._fleet.folder / f"{self.name}.driver"
        folder.mkdir()
        library, state = driver.build(folder), folder / "gpus"
        driver.Driver(library, state, gpus=count)
        self.run("install", library, "/usr/lib")
        self.run("install", "-o", "ftd", state, "/var/lib/ftd/gpus")
        drop_in = "[Service]\nEnvironment=STAND_IN_DRIVER=/var/lib/ftd/gpus\n"
        self.write("/etc/systemd/system/ftd.service.d/gpus.conf", drop_in)
        self.run("systemctl", "daemon-reload")

    def unit(self, name):
        return self.output("systemctl", "show", "--value", "--property", name, "ftd")

    def journal(self, *options):
        self.run("journalctl", "--sync")
        return self.output("journalctl", "--unit", "ftd", "--output", "cat", *options)

    def status(self):
        """None while the daemon does not answer."""
        done = self.run("ftd", "status", "--json", check=False)
        return json.loads(done.stdout) if done.stdout else None


class Fleet(Cluster):
    """A job whose launchers find their daemon and their name as a user's would: unaided."""

    def __init__(self, folder, packages):
        require(os.geteuid() == 0, "root, to run systemd in namespaces")
        for program in ("systemctl", "dpkg", "ip", "nsenter", "kill", "gcc"):
            require(shutil.which(program), program)
        super().__init__(folder)
        self.env["TMPDIR"] = "/tmp"
        self.packages, self.machines = packages, {}
        self._stack = ExitStack()

    def boot(self, names):
        self.network = Network()
        self._stack.callback(self.network.close)
        self.network.build(names)
        for name in names:
            self.machines[name] = Machine(self, name, self._stack)
        return list(self.machines.values())

    def start(self, *names):
        for name in names:
            job = ["--rdzv-id", "job", "--store", self.store, *self.options]
            script = [self.script, self.folder, *self.arguments]
            command = [*self.machines[name].enter(), *FTD, "run", *job, *script]
            self.launchers[name] = self.spawn(command, name)

    def logs(self):
        journals = (f"\n--- journal of {m.name}\n{m.journal()}" for m in self.machines.values())
        return super().logs() + "".join(journals)

    def close(self):
        self.machines.clear()
        with self._stack:
            super().close()
