"""The .deb, on one host."""

import os
import re
import sys

import pytest

from tests.service.support import CHECKOUT, run

AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def test_it_has_no_torch_and_no_trace_of_where_it_was_built(built, tmp_path):
    run("dpkg-deb", "--raw-extract", built.deb, tmp_path)
    bundled = (tmp_path / "usr/share/doc/ftd/bundled.txt").read_text()
    assert re.search(r"^trio==", bundled, re.M) and not re.search(r"^torch", bundled, re.M)
    places = {f"{CHECKOUT}/ftd", sys.base_prefix + "/bin", "/root/usr/lib/ftd"} - {"/usr/bin"}
    found = run("grep", "-rlF", *(f"-e{place}" for place in places), tmp_path, check=False)
    assert found.stdout == ""
    outward = {os.readlink(path) for path in tmp_path.rglob("*") if path.is_symlink()} - {"lib"}
    (python,) = outward
    depends = run("dpkg-deb", "--field", built.deb, "Depends").stdout
    assert python.removeprefix("/usr/bin/") in depends.split(", ")
    assert (tmp_path / "DEBIAN/conffiles").read_text() == "/etc/ftd/ftd.toml\n"


def test_it_serves_once_installed_and_leaves_only_the_key_once_purged(built, fleet):
    (machine,) = fleet.boot(["gpu1"])
    # Inner folders first: .venv is no longer there to hide once the checkout is hidden.
    for folder in sorted({sys.prefix, sys.base_prefix, str(CHECKOUT)} - {"/usr"}, reverse=True):
        machine.run("mount", "-t", "tmpfs", "hidden", folder)
    machine.run("sh", "-c", f"umask 077; dpkg --install {built.deb}")
    assert machine.output("systemctl", "is-enabled", "ftd") == "enabled"
    assert machine.unit("ActiveState") == "active", machine.journal()
    assert machine.output("ps", "-o", "user=", machine.unit("MainPID")) == "ftd"
    assert machine.output("dpkg", "--verify", "ftd") == ""
    verified = machine.run("systemd-analyze", "verify", "--recursive-errors=no", "ftd.service")
    assert verified.stdout + verified.stderr == ""

    assert "no jobs" in machine.output(*AS_NOBODY, "ftd", "status")
    assert "--nnodes" in machine.output(*AS_NOBODY, "ftd", "run", "--help")
    refused = machine.run(*AS_NOBODY, "ftd", "run", "train.py", check=False)
    assert refused.returncode == 1
    assert machine.exists(re.search(r'pip install "(.*\.whl)\[torch\]"', refused.stderr)[1])
    completions = "source /usr/share/bash-completion/completions/ftd; complete -p ftd"
    assert machine.output("bash", "-c", completions).endswith(" ftd")
    assert machine.output("head", "-1", "/usr/share/zsh/vendor-completions/_ftd") == "#compdef ftd"

    machine.run("systemctl", "disable", "--now", "ftd")
    machine.run("dpkg", "--install", built.deb)
    assert (machine.unit("UnitFileState"), machine.unit("ActiveState")) == ("disabled", "inactive")
    machine.run("systemctl", "enable", "--now", "ftd")

    machine.run("ftd", "config", "keygen")
    daemon = machine.unit("MainPID")
    machine.run("dpkg", "--remove", "ftd")
    assert not machine.exists(f"/proc/{daemon}") and not machine.exists("/usr/lib/ftd")
    assert machine.exists("/etc/ftd/ftd.toml")
    machine.run("dpkg", "--purge", "ftd")
    assert machine.output("find", "/etc/ftd", "/etc/systemd/system", "!", "-type", "d") == (
        "/etc/ftd/cluster.key"
    )
    assert not machine.exists("/var/lib/ftd")


def test_the_sandboxed_daemon_watches_the_hardware_and_tells_of_a_fault(built, fleet):
    (machine,) = fleet.boot(["gpu1"])
    machine.run("dpkg", "--install", built.deb)
    machine.fit_gpus(8)
    machine.run("mknod", "-m", "444", "/dev/kmsg", "c", "1", "11")
    port = "/sys/class/infiniband/mlx5_0/ports/1/state"
    machine.write(port, "4: ACTIVE\n")
    config = """
        health = { interval = 0.2, sustain = 0.2, expected_ports = ["mlx5_0:1"] }
        incidents.command = ["sh", "-c", "cat >> /var/lib/ftd/told"]
    """
    machine.write("/etc/ftd/ftd.toml", config)
    machine.run("systemctl", "restart", "ftd")

    fleet.wait(lambda: len(machine.status()["health"]["gpus"]) == 8, "the GPUs")
    health = machine.status()["health"]
    assert (health["level"], health["warnings"]) == ("healthy", [])
    assert "/dev/kmsg" in machine.output("ls", "-l", f"/proc/{machine.unit('MainPID')}/fd")

    machine.write(port, "1: DOWN\n")
    told = ["grep", "mlx5_0:1 is down", "/var/lib/ftd/told"]
    fleet.wait(lambda: machine.output(*told, check=False), "the incident command")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--python", "/nowhere/python3"], "install python3"),
        (["--python", "/bin/sh"], "other hosts would not have"),
        (["--revision", "two"], "--revision takes"),
        (["--output"], "needs a value"),
        (["--rpm"], "usage:"),
    ],
)
def test_the_build_says_what_is_wrong_with_its_options(built, arguments, advice):
    done = run(CHECKOUT / "packaging/build", *arguments, check=False)
    assert done.returncode != 0 and advice in done.stderr
