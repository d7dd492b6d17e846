"""What befalls the service on three hosts, while one job trains on them and never restarts."""

import re
from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.service import monitoring
from tests.service.machines import Fleet
from tests.service.support import run

HOSTS = ("gpu1", "gpu2", "gpu3")
CONFIG = "/etc/ftd/ftd.toml"
CLUSTER = '[cluster]\nseeds = ["10.77.0.1", "10.77.0.2"]\n'
SCRAPE = """
from http.client import HTTPConnection
connection = HTTPConnection("127.0.0.1", {port}, timeout=30)
connection.request("GET", "/metrics")
print(connection.getresponse().read().decode())
"""


@pytest.fixture(scope="module")
def training(built, tmp_path_factory):
    """Set up as docs/install.md says."""
    fleet = Fleet(tmp_path_factory.mktemp("fleet"), built.deb.parent)
    try:
        machines = fleet.boot(HOSTS)
        for machine in machines:
            machine.run("dpkg", "--install", built.deb)
            machine.fit_gpus(2)
        machines[0].run("ftd", "config", "keygen")
        key = machines[0].run("cat", "/etc/ftd/cluster.key").stdout
        for machine in machines:
            install = ["install", "-m", "640", "-g", "ftd", "/dev/stdin", "/etc/ftd/cluster.key"]
            machine.run(*install, input=key)
            machine.write(CONFIG, CLUSTER)
            machine.run("systemctl", "restart", "ftd")
        # A busy test machine may slow any one host, which is not what these tests are about.
        options = ["--nnodes", "3", "--straggler-action", "warn"]
        fleet.configure(*options, arguments=["--persist-every", 20, "--inject", "time.sleep(0.1)"])
        fleet.start(*HOSTS)
        fleet.trains(HOSTS)
        yield fleet
    finally:
        fleet.close()


@pytest.fixture
def fleet(training):
    yield training
    assert len(training.events("started")) == len(HOSTS), training.logs()


def carries_on(fleet):
    """Every daemon knows all hosts and the job, and the job both steps and commits."""

    def is_settled(machine):
        status = machine.status() or {"hosts": [], "jobs": []}
        alive = {host["name"] for host in status["hosts"] if host["state"] == "alive"}
        return alive == set(HOSTS) and [job["phase"] for job in status["jobs"]] == ["running"]

    for machine in fleet.machines.values():
        fleet.wait(lambda m=machine: is_settled(m), f"{machine.name} to know the cluster and job")
    commits = len(fleet.records("committed"))
    fleet.wait(lambda: len(fleet.records("committed")) > commits, "a checkpoint")
    assert fleet.trains(HOSTS) == fleet.events("started")[0]["generation"]


def wait_for_new_daemon(fleet, machine, old):
    def is_replaced():
        return machine.unit("MainPID") not in (old, "0") and machine.unit("ActiveState") == "active"

    fleet.wait(is_replaced, f"systemd to restart the daemon of {machine.name}")


def scrape(machine, port=9746):
    text = machine.output("python3", "-c", SCRAPE.format(port=port))
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_the_job_finds_the_service_by_itself(fleet):
    carries_on(fleet)
    for machine in fleet.machines.values():
        assert "--private" not in machine.output("ps", "-e", "-ww", "-o", "args")
        assert machine.journal("--priority", "err") == ""


def test_the_alerts_and_the_dashboard_use_only_what_daemons_export(fleet):
    exported = defaultdict(set)

    def all_are_known():
        for machine in fleet.machines.values():
            for sample in scrape(machine):
                exported[sample.name] |= sample.labels.keys()
        return not monitoring.unknown_names(exported)

    try:
        fleet.wait(all_are_known, "every metric to have a value")
    finally:
        assert monitoring.unknown_names(exported) == set()


def test_a_reload_applies_a_good_config_and_survives_a_bad_one(fleet):
    machine = fleet.machines["gpu1"]
    daemon = machine.unit("MainPID")
    machine.write(CONFIG, CLUSTER + '[metrics]\nbind = "127.0.0.1:9999"\n')
    machine.run("systemctl", "reload", "ftd")
    fleet.wait(lambda: "reloaded" in machine.journal(), "the reload")
    fleet.wait(lambda: ":9999" in machine.output("ss", "-ltn"), "the new metrics port")

    machine.write(CONFIG, CLUSTER.replace("seeds", "seds"))
    assert machine.run("systemctl", "reload", "ftd", check=False).returncode != 0
    assert re.search("seds.*seeds", machine.journal())
    machine.run("kill", "-HUP", daemon)
    fleet.wait(lambda: "reload failed" in machine.journal("--priority", "err"), "the refusal")
    assert scrape(machine, 9999)

    machine.write(CONFIG, CLUSTER)
    machine.run("systemctl", "reload", "ftd")
    carries_on(fleet)
    assert machine.unit("MainPID") == daemon


def test_a_killed_daemon_comes_back(fleet):
    machine = fleet.machines["gpu1"]  # the coordinator
    daemon = machine.unit("MainPID")
    machine.run("kill", "-KILL", daemon)
    wait_for_new_daemon(fleet, machine, daemon)
    carries_on(fleet)


def test_the_watchdog_ends_a_frozen_daemon_and_no_other(fleet):
    daemons = {name: machine.unit("MainPID") for name, machine in fleet.machines.items()}
    machine, frozen = fleet.machines["gpu2"], daemons.pop("gpu2")
    machine.run("kill", "-STOP", frozen)
    wait_for_new_daemon(fleet, machine, frozen)
    assert re.search("Watchdog timeout.*most recent call first", machine.journal(), re.DOTALL)
    carries_on(fleet)
    assert {name: fleet.machines[name].unit("MainPID") for name in daemons} == daemons


def next_version(deb, folder):
    """Has a changed config, and has lost a module that the old version may yet import."""
    root = folder / "next"
    run("dpkg-deb", "--raw-extract", deb, root)
    (site,) = root.glob("usr/lib/ftd/payload/lib/*/site-packages")
    (site / "ftd/cli/jobs/history.py").unlink()
    for file in (root / "DEBIAN/control", *site.glob("ftd_supervisor-*/METADATA")):
        file.write_text(re.sub("(?m)^Version: .*", "Version: 99.0", file.read_text()))
    (root / "etc/ftd/ftd.toml").write_text("# New defaults\n")
    run("dpkg-deb", "-Znone", "--build", root, folder / "next.deb")
    return folder / "next.deb"


def test_an_upgrade_restarts_the_daemon_and_pulls_no_files_from_under_a_process(fleet, built):
    machine, new = fleet.machines["gpu3"], next_version(built.deb, fleet.folder)

    def python_of(pid):
        return machine.output("ps", "-ww", "-o", "args=", pid).split()[0]

    daemon = machine.unit("MainPID")
    old_python = python_of(daemon)
    late_import = "open('/run/go').read(); import ftd.cli.jobs.history"
    machine.run("mkfifo", "/run/go")
    lingering = fleet.spawn([*machine.enter(), old_python, "-I", "-c", late_import], "lingering")

    machine.run("dpkg", "--unpack", new)
    assert machine.status() and machine.unit("MainPID") == daemon
    machine.run("dpkg", "--force-confold", "--configure", "ftd")
    assert machine.unit("MainPID") != daemon
    versions = [s.labels["version"] for s in scrape(machine) if s.name == "ftd_build_info"]
    assert versions == ["99.0"]
    assert machine.run("cat", CONFIG).stdout == CLUSTER
    carries_on(fleet)

    # A version that cannot read the config leaves the running daemon be.
    daemon = machine.unit("MainPID")
    machine.write(CONFIG, "a_key_of_the_future = 1\n" + CLUSTER)
    assert "refuses the config" in machine.run("dpkg", "--force-confold", "-i", built.deb).stderr
    assert machine.unit("MainPID") == daemon

    machine.run("tee", "/run/go", input="")
    assert lingering.wait(60) == 0, fleet.output("lingering")
    machine.write(CONFIG, CLUSTER)
    machine.run("dpkg-reconfigure", "ftd")
    assert machine.unit("MainPID") != daemon and not machine.exists(old_python)
    carries_on(fleet)


def test_every_daemon_restarts_in_turn_and_the_job_ends_at_the_right_weights(fleet):
    for machine in fleet.machines.values():
        daemon = machine.unit("MainPID")
        machine.run("systemctl", "restart", "ftd")
        assert machine.unit("MainPID") != daemon
    carries_on(fleet)
    fleet.finish()
