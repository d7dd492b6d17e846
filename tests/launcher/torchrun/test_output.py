"""Teed output, error files and timers."""

import json
import os
import sys

import pytest

from ftd.launcher.options import LogOptions
from ftd.launcher.torchrun import tee
from ftd.launcher.torchrun.error_files import read_error_file
from ftd.launcher.torchrun.logs import Logs
from tests.launcher.torchrun.support import FTD_RUN, write

RANKS = [{"RANK": "6"}]


def test_lines_stay_whole_and_every_generation_is_shown_to_its_end(tmp_path, capfdbinary):
    options = LogOptions(str(tmp_path), (0,), (1,), prefix="${host}/${rank} ")
    long = b"x" * (3 * tee.CHUNK_BYTES)
    with Logs(options, "job", "n1", "default", print) as logs:
        for generation, text in ((1, b"caf\xe9\r\n10%\r20%\rcut sho"), (4, long + b"\nend\n")):
            with open(logs.begin(generation, RANKS).stdouts[0], "ab") as log:
                log.write(text)
    lines = [
        line for line in capfdbinary.readouterr().out.split(b"\n") if line.startswith(b"n1/6 ")
    ]
    assert [line[5:] for line in lines] == [b"caf\xe9", b"10%", b"20%", b"cut sho", long, b"end"]
    assert sorted(p.name for p in tmp_path.glob("job_*/*")) == ["attempt_0", "attempt_1"]


def test_a_console_that_nobody_reads_does_not_keep_the_launcher(tmp_path, monkeypatch):
    monkeypatch.setattr(tee, "STUCK_S", 0.2)
    (tmp_path / "log").write_bytes(b"line\n" * 100_000)
    unread, console = os.pipe()
    tailer = tee.Tailer()
    tailer.follow([tee.Tail(str(tmp_path / "log"), ">", console, "", ())])
    tailer.finish()
    assert os.read(unread, 6) == b">line\n"
    os.close(unread)
    tailer.finish()
    os.close(console)


def test_logs_that_cannot_be_written_do_not_stop_training(tmp_path):
    said = []
    with Logs(LogOptions(str(tmp_path), (3,), (0,)), "job", "n1", "default", said.append) as logs:
        (next(tmp_path.iterdir()) / "attempt_0").touch()
        assert logs.begin(1, RANKS).stdouts == {}
        assert logs.begin(2, RANKS).stdouts
    assert "generation 1 writes to the console" in said[0]


def recorded(message):
    return {
        "message": {"message": message, "extraInfo": {"py_callstack": "stack", "timestamp": "5"}}
    }


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (recorded("KeyError: 'x'\nmore"), ("exception", "KeyError: 'x'", "stack")),
        (recorded("DistStoreError: gone"), ("follow_on", "DistStoreError: gone", "stack")),
        ({"message": "out of tea", "timestamp": 5}, ("exception", "out of tea", "")),
        ({"message": {"message": 3, "extraInfo": {}}}, None),
        ([], None),
        ('{"message": {"mess', None),
    ],
)
def test_error_files_of_either_shape_are_read_and_others_passed_over(tmp_path, document, expected):
    path = tmp_path / "error.json"
    path.write_text(document if isinstance(document, str) else json.dumps(document))
    found = read_error_file(str(path))
    assert (found and (found.raised.kind, found.raised.summary, found.raised.traceback)) == expected


TIMED_THEN_RECORDED = """
import os, signal, time
from torch.distributed.elastic import timer
from torch.distributed.elastic.multiprocessing.errors import record

@record
def main():
    if os.environ["FTD_GENERATION"] == "1":
        path = os.environ["TORCHELASTIC_TIMER_FILE"]
        timer.configure(timer.FileTimerClient(path, signal.SIGKILL))
        with timer.expires(after=0.1):
            time.sleep(100)
    raise ValueError("bad batch")

main()
"""


def test_a_program_is_killed_by_its_timer_and_then_explained_by_its_error_file(cluster):
    write(cluster.folder, {"train.py": TIMED_THEN_RECORDED})
    cluster.env["TORCHELASTIC_ENABLE_FILE_TIMER"] = "1"
    options = ["--max-restarts", "1", "--redirects", "2", "--no-python"]
    assert cluster.spawn([*FTD_RUN, *options, sys.executable, "train.py"], "a").wait(120) == 1
    output = cluster.output("a")
    assert "killed by SIGKILL" in output
    assert "failed: ValueError: bad batch" in output and 'raise ValueError("bad batch")' in output
