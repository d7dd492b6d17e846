"""A job whose output has lost its reader."""

import os
import signal
import subprocess

import pytest

from tests.e2e.cluster import FTD
from tests.e2e.signalling import causes

CHATTY = "print(f'step {step}'); print('a warning', file=__import__('sys').stderr)"

SAVES_ALOUD = """
import pathlib, signal, sys, time

def save(number, frame):
    print("saving")
    pathlib.Path(sys.argv[1], "saved").touch()
    sys.exit()

signal.signal(signal.SIGTERM, save)
pathlib.Path(sys.argv[1], "ready").write_text(f"{sys.stdout.isatty()} {type(sys.stdout).__name__}")
time.sleep(600)
"""


def start(cluster, console):
    """Like `cluster.start`, with both streams on this descriptor."""
    cluster.env.pop("PYTHONUNBUFFERED", None)
    redirect = f'exec "$@" >&{console} 2>&1'
    command = [
        *("bash", "-c", redirect, "-", *FTD, "run", "--rdzv-id", "job", "--store", cluster.store),
        *("--node-name", "a", "--local-addr", "127.0.0.1", "--socket", cluster.socket("a")),
        *(*cluster.options, str(cluster.script), str(cluster.folder), *cluster.arguments),
    ]
    cluster.launchers["a"] = cluster.spawn(command, "a", pass_fds=[console])
    os.close(console)


@pytest.mark.parametrize("options", [(), ("--tee", 1), ("--label-output",)])
def test_a_planned_stop_loses_no_step_though_the_reader_dies_first(cluster, options):
    arguments = ["--no-rescue", "--snapshot-every", 10**6, "--inject", CHATTY]
    cluster.configure("--max-restarts", 0, *options, arguments=arguments)
    source, console = os.pipe()
    with subprocess.Popen(["cat"], stdin=source, stdout=subprocess.DEVNULL) as reader:
        os.close(source)
        try:
            start(cluster, console)
            generation = cluster.trains("a")
        finally:
            reader.terminate()
    assert cluster.trains("a", steps=3) == generation
    cluster.signal("a", signal.SIGTERM)
    assert cluster.exit_codes() == {"a": 75}
    finished = cluster.events("stepped")[-1]["step"] + 1
    assert [commit["snapshot"]["step"] for commit in cluster.records("committed")] == [finished]
    assert causes(cluster) == [("signalled", "a")]


def test_a_script_without_hooks_saves_though_its_terminal_has_hung_up(cluster):
    cluster.configure(source=SAVES_ALOUD)
    terminal, console = os.openpty()
    start(cluster, console)
    ready = cluster.folder / "ready"
    assert cluster.wait(lambda: ready.exists() and ready.read_text(), "it") == "True TextIOWrapper"
    os.close(terminal)
    cluster.launchers["a"].terminate()
    assert cluster.exit_codes() == {"a": 75}
    assert (cluster.folder / "saved").exists()
