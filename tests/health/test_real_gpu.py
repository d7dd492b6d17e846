"""Reads a real card, and compares with what CUDA and nvidia-smi say of it."""

import os
import subprocess

import pytest
import torch

from ftd.health.driver import survey_once
from ftd.health.visible import used_gpus
from tests.health.support import WatchedHost

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


async def test_readings_agree_with_nvidia_smi():
    query = ["nvidia-smi", "--query-gpu=uuid,pci.bus_id,temperature.gpu", "--format=csv,noheader"]
    listing = subprocess.check_output(query, text=True, timeout=120)  # noqa: ASYNC221
    rows = [line.split(", ") for line in listing.splitlines()]
    survey = await survey_once(120)
    assert survey.trouble == "" and survey.driver_version
    for reading, (uuid, bus, temperature) in zip(survey.gpus, rows, strict=True):
        assert reading.gpu.uuid == uuid and reading.gpu.pci in bus.lower()
        assert reading.troubles.keys() <= {"forbidden"}
        assert abs(reading.temperature_c - int(temperature)) < 15
        assert 0 < reading.clock_mhz <= reading.max_clock_mhz
        assert reading.throttle is not None


async def test_the_gpus_of_a_job_are_those_that_cuda_gives_it():
    survey = await survey_once(120, identities_only=True)
    if any(reading.gpu.migs for reading in survey.gpus):
        pytest.skip("CUDA names an instance, and ftd its card")
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    assert {f"GPU-{device.uuid}" for device in devices} <= set(used_gpus(survey, os.environ))


def test_the_doctor_computes_on_each_gpu(shell):
    results = {r["check"]: r["outcome"] for r in shell.json("doctor", "--quick")["results"]}
    for index in range(torch.cuda.device_count()):
        assert results[f"compute cuda:{index}"] == "ok"


def test_a_card_under_load_is_healthy(shell):
    host = WatchedHost(shell, interval=0.5, sustain=10).start()
    matrix = torch.randn(8192, 8192, device="cuda")
    for _ in range(2000):
        (matrix @ matrix).sum().item()
        if any((gpu.utilization or 0) > 0.5 for gpu in host.health.gpus):
            break
    else:
        pytest.fail("no GPU was ever seen at work")
    assert host.health.level == "healthy", host.health
