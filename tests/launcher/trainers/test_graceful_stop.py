"""Which open files hold back the signal to a script without hooks, and for how long."""

import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
import trio

from ftd.launcher.trainers import own_saves
from ftd.launcher.trainers.graceful_stop import GracefulStop


@contextmanager
def running(source, folder):
    """Gives the process, its GracefulStop and what that says, once the script prints a line."""
    command = [sys.executable, "-uc", f"import os, signal, sys, time\n{source}\ntime.sleep(600)"]
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, start_new_session=True)
    said = []
    try:
        process.stdout.readline()
        yield process, GracefulStop(lambda: [process], said.append), said
    finally:
        if process.poll() is None:
            process.kill()
        process.communicate()


async def stop(process, stopper, seconds):
    async with trio.open_nursery() as nursery:

        async def reap():
            while process.poll() is None:  # noqa: ASYNC110 (it has no event)
                await trio.sleep(0.01)

        nursery.start_soon(reap)
        await stopper.stop(signal.SIGTERM, seconds)
        nursery.cancel_scope.cancel()


LOGS = """
files = [open("train.log", "w"), open("history", "ab"), open("losses", "w"), open("a.wandb", "wb")]
print("1.0", file=files[2], flush=True)
read, unnamed = open(sys.executable, "rb"), __import__("tempfile").TemporaryFile()
print()
"""


async def test_logs_and_the_like_are_not_waited_for(tmp_path):
    with running(LOGS, tmp_path) as (process, stopper, said):
        await stop(process, stopper, 20)
        assert (process.returncode, said) == (-signal.SIGTERM, [])


async def test_a_file_that_is_kept_open_for_the_run_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(own_saves, "TRACK_EVERY_S", 0.1)
    monkeypatch.setattr(own_saves, "OPEN_S", 0.1)
    with running("kept = open('table.h5', 'wb'); print()", tmp_path) as (process, stopper, said):
        await stopper.saves.track_open_files(iter([True, True, False]).__next__)
        await stop(process, stopper, 20)
        assert (process.returncode, said) == (-signal.SIGTERM, [])


async def test_a_childs_save_that_never_ends_is_named_and_given_up(tmp_path):
    source = "if not os.fork(): file = open('model.pt', 'wb'); print()\n"
    with running(source, tmp_path) as (process, stopper, said):
        (child,) = process.children()
        try:
            await stop(process, stopper, 1)
        finally:
            child.kill()
    assert f"gave up on {tmp_path}/model.pt" in said[1]


async def test_a_handler_is_left_time_to_save(tmp_path):
    source = "signal.signal(15, lambda *_: sys.exit(7)); file = open('cache.bin', 'wb'); print()"
    with running(source, tmp_path) as (process, stopper, said):
        await stop(process, stopper, 3)
        assert process.returncode == 7
    assert not any("outlasted" in line for line in said)


ALWAYS_SAVING = """
print()
while True:
    with open("model.pt", "wb") as file:
        time.sleep(0.2)
        file.write(bytes(100))
    time.sleep(0.5)
"""


@pytest.mark.long
async def test_a_script_that_saves_all_the_time_is_stopped_between_two_saves(tmp_path):
    with running(ALWAYS_SAVING, tmp_path) as (process, stopper, _):
        await stop(process, stopper, 5)
        assert process.returncode == -signal.SIGTERM
    assert (tmp_path / "model.pt").stat().st_size == 100
