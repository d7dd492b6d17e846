"""`ftd demo` as a new user meets it, and proof that its verdict can go against it."""

import argparse
import math
import os
import re
import shutil
import signal
import subprocess
import time
import uuid
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
import torch

from ftd.cli import demo
from ftd.demo.comparison import largest_difference
from ftd.demo.devices import Devices
from ftd.demo.hosts import FTD
from ftd.demo.journal import Journal, Step
from ftd.demo.scenario import DemoScenario
from ftd.errors import FtdError
from tests.e2e.cluster import FROM_SOURCE
from tests.report.support import Page


def descendants(mark):
    """Found by an inherited variable, as orphans no longer have the demo for an ancestor."""
    processes = psutil.process_iter(["environ"])
    return [p for p in processes if (p.info["environ"] or {}).get("DEMO_TEST_MARK") == mark]


def wait_until(condition, timeout_s):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextmanager
def running_demo(store, *options):
    """Fails unless the demo leaves no process behind."""
    mark = uuid.uuid4().hex
    process = subprocess.Popen(
        [*FTD, "demo", "--keep", store, "--report", store / "report.html", *options],
        env={**os.environ, **FROM_SOURCE, "DEMO_TEST_MARK": mark},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        yield process
        wait_until(lambda: not descendants(mark), 20)
    finally:
        for leftover in descendants(mark):
            with suppress(psutil.NoSuchProcess):
                leftover.kill()
        process.wait()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    store = tmp_path_factory.mktemp("demo")
    with running_demo(store) as process:
        output, _ = process.communicate(timeout=500)
    assert process.returncode == 0, output
    journal = Journal(store / "output/steps.jsonl")
    journal.refresh()
    return argparse.Namespace(store=store, output=output, steps=journal.steps)


def test_demo_survives_a_kill_a_drain_and_a_join(finished):
    sizes = "".join(str(step.world_size) for step in finished.steps)
    assert re.search("4+3+2+3+$", sizes)
    assert "The weights match" in finished.output
    assert finished.output.count("The others kept their processes") == 3
    assert len({(step.host, step.pid) for step in finished.steps}) == 5
    assert "\x1b" not in finished.output
    assert list(finished.store.glob("demo/checkpoints/*/manifest.json"))

    history = finished.output.partition("`ftd history` says:")[2]
    for host in re.findall(r"(?:Killing|Draining|Adding) (host-\d)", finished.output):
        assert host in history
    first_loss, last_loss = re.search(r"from ([\d.]+) to ([\d.]+)\.", history).groups()
    assert float(last_loss) < float(first_loss) - 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_demo_on_a_gpu_ends_at_the_weights_of_an_undisturbed_run(tmp_path):
    with running_demo(tmp_path, "--device", "cuda") as process:
        output, _ = process.communicate(timeout=500)
    assert process.returncode == 0, output
    assert Devices(torch.cuda.device_count()).description in output
    assert "The weights match" in output


def test_demo_says_why_it_cannot_use_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(FtdError, match=r"cannot use a GPU: .*(CUDA|NVIDIA).*leave out --device"):
        demo.execute(argparse.Namespace(keep=tmp_path, report=None, device="cuda"))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("gpus", "backend", "devices"),
    [(0, "gloo", {"cpu"}), (3, "gloo", {"cuda:0"}), (4, "nccl", {f"cuda:{n}" for n in range(4)})],
)
def test_hosts_use_nccl_only_with_a_card_each(gpus, backend, devices):
    options = [Devices(gpus).options(seat) for seat in range(4)]
    assert {(each[1], each[3]) for each in options} == {(device, backend) for device in devices}


def test_demo_writes_a_report_that_agrees_with_the_trainers(finished):
    page = Page((finished.store / "report.html").read_text())
    assert page.texts("strong")[0] == str(finished.steps[-1].number)
    assert page.lanes == [f"host-{index}" for index in range(1, 6)]
    assert {"lost", "drained", "joined"} <= set(page.texts("badge"))


def test_demo_fails_if_the_job_took_one_step_too_many(finished, monkeypatch, capsys):
    def play_with_a_repeated_step(scenario):
        shutil.copy(finished.store / "output/weights.npz", scenario.weights)
        return finished.steps[-1].number - 1

    monkeypatch.setattr(DemoScenario, "play", play_with_a_repeated_step)
    assert demo.execute(argparse.Namespace(keep=None, report=None)) == 1
    assert "The weights differ" in capsys.readouterr().out


@pytest.mark.parametrize(("pid", "code"), [(2, 0), (3, 1)])
def test_demo_fails_if_a_survivor_has_another_process(monkeypatch, capsys, pid, code):
    def play_a_change(scenario):
        world = [Step(1, 0.0, "a", 1, 0, 2, 0.0), Step(1, 0.0, "b", 2, 1, 2, 0.0)]
        scenario._journal.steps = [*world, Step(2, 1.0, "b", pid, 0, 1, 0.0)]
        scenario._report_change(world)

    monkeypatch.setattr(DemoScenario, "play", play_a_change)
    monkeypatch.setattr("ftd.demo.comparison.matches_undisturbed_run", lambda *_: True)
    assert demo.execute(argparse.Namespace(keep=None, report=None)) == code
    assert ("The script was restarted on b" in capsys.readouterr().out) == bool(code)


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ({"a": [0.0], "b": [1.0, 2.0]}, 0),
        ({"a": [0.0], "b": [1.0, 2.5]}, 0.5),
        ({"a": [0.0], "b": [1.0, math.nan]}, math.inf),
        ({"a": [0.0], "b": [[1.0, 2.0]]}, math.inf),
        ({"a": [0.0]}, math.inf),
    ],
)
def test_no_kind_of_difference_goes_unnoticed(tmp_path, other, difference):
    np.savez(tmp_path / "ours", a=[0.0], b=[1.0, 2.0])
    np.savez(tmp_path / "theirs", **other)
    assert largest_difference(tmp_path / "ours.npz", tmp_path / "theirs.npz") == difference


def test_ctrl_c_during_training_leaves_no_process(tmp_path):
    journal = tmp_path / "output/steps.jsonl"
    with running_demo(tmp_path) as process:
        wait_until(lambda: journal.exists() and journal.stat().st_size > 0, 180)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Traceback" not in output


def test_demo_does_not_mix_with_what_a_directory_holds(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FtdError, match="not empty"):
        demo.execute(argparse.Namespace(keep=tmp_path))
    with pytest.raises(FtdError, match="Cannot keep the store"):
        demo.execute(argparse.Namespace(keep=tmp_path / "notes.txt"))
    with pytest.raises(FtdError, match="Cannot write"):
        demo.execute(argparse.Namespace(keep=None, report=tmp_path / "no/report.html"))


def test_demo_says_how_to_get_torch(monkeypatch):
    monkeypatch.setattr(demo, "find_spec", lambda name: None if name == "torch" else object())
    with pytest.raises(FtdError, match=r"cannot find torch\..*\[torch\]"):
        demo.execute(argparse.Namespace(keep=None, report=None))
