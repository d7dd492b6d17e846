"""A job on hosts whose GPUs fail. Thresholds are the defaults; only the paths are the test's."""

import json

from tests.cli.support import status_at
from tests.e2e.gpu_hosts import start_gpu_hosts
from tests.health.driver import HARDWARE_THERMAL


def level(cluster, name):
    return status_at(cluster.socket(name)).health.level


def causes(cluster, record):
    return [cause for body in cluster.records(record) for cause in body["causes"]]


def test_sick_hosts_leave_and_return_and_the_job_goes_on(cluster):
    cluster.configure("--nnodes", "2:4", arguments=["--snapshot-every", 1000])
    drivers = start_gpu_hosts(cluster, "abcd")
    first = cluster.trains("abcd", steps=12)

    for name in "bc":
        drivers[name].xid(2, 31)  # the application's
        drivers[name].xid(0, 79)  # another job's GPU
        cluster.wait(lambda name=name: level(cluster, name) == "failed", "the verdict")
    assert cluster.trains("abcd", steps=30) == first

    drivers["b"].xid(2, 79)
    generation = cluster.trains("acd", after=first)
    assert cluster.steps_lost(generation) <= 1
    assert "GPU 2 reported Xid 79" in cluster.output("b")
    assert "Xid 79" in cluster.ftd("status", via="a").stdout
    cluster.ftd("undrain", "b", via="a")
    generation = cluster.trains("abcd", after=generation)

    coordinator = cluster.events("started", generation=generation, rank=0)[0]["host"]
    drivers[coordinator].double_bit_error(3)
    generation = cluster.trains(set("abcd") - {coordinator}, after=generation)
    assert cluster.steps_lost(generation) <= 1
    cluster.ftd("undrain", coordinator, via="b")
    generation = cluster.trains("abcd", after=generation)

    known = len(causes(cluster, "generation"))
    for driver in drivers.values():
        driver.set(2, throttle=HARDWARE_THERMAL, clock=600, temperature=89)
    (hot,) = cluster.wait(lambda: causes(cluster, "generation")[known:], "an ejection")
    rest = set("abcd") - {hot["host"]}
    generation = cluster.trains(rest, after=generation)
    assert hot["kind"] == "degraded" and cluster.steps_lost(generation) == 0
    cluster.wait(lambda: all(level(cluster, name) != "healthy" for name in "abcd"), "verdicts")
    cluster.wait(lambda: {c["host"] for c in causes(cluster, "noticed")} >= rest, "the alerts")
    assert cluster.trains(rest, steps=30) == generation
    for driver in drivers.values():
        driver.set(2, throttle=0, clock=1980, temperature=60)
    for name in (*rest, hot["host"]):
        cluster.ftd("undrain", name, via="a")
    generation = cluster.trains("abcd", after=generation)

    drivers["d"].state.hang = 1
    generation = cluster.trains("abc", after=generation)
    cluster.kill("d")
    cluster.finish()
    history = json.dumps(json.loads(cluster.ftd("history", cluster.job, "--json").stdout))
    for evidence in (
        drivers["b"].uuid(2),
        "uncorrected ECC errors rose from 0 to 1",
        "at 600 of 1980 MHz, 89 C",
        "NVML gave no answer in 15 s",
    ):
        assert evidence in history
    assert "Traceback" not in cluster.logs() and "CPU mode" not in cluster.logs()
