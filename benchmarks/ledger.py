"""How long the commands that read a ledger take on a long one, in a directory.

    python benchmarks/ledger.py [--records 100000] [--runs 3] [--folder DIR]

Each time is that of a whole process, with the files in the page cache. Its floor is a process that
imports the same code and makes the system calls that the answer cannot do without.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ledger_writer import long_job
from report import Report

from ftd.cli.jobs.history import RECORDS_TOLD
from ftd.protocol.records import Ended

FTD = [sys.executable, "-m", "ftd"]
# Lists the ledger, which alone shows its end past any gap, and reads so many records.
FLOOR = """
import os, sys, ftd.cli.common.open_job
os.chdir(sys.argv[1] + "/ledger")
for name in os.listdir()[: int(sys.argv[2])]:
    with open(name, "rb", buffering=0) as file:
        file.read()
"""
# Linux starts a child's peak at its parent's size, so the parent has to be small.
USAGE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""
# Each with --keep-every, and how many commits pass between two crashes.
JOBS = {
    "a milestone in 100 commits, a crash in 30": (100, 30),
    "no milestones, a crash for each commit": (None, 1),
}


def seconds(command: list[str], runs: int) -> float:
    def once() -> float:
        began = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(runs))


def measure(report: Report, job: str, title: str, kept: int, args: argparse.Namespace) -> None:
    for words, needed, limit in [
        (["checkpoint", "list"], kept, 1),
        (["history"], RECORDS_TOLD, 5),
        (["history", "--records", "all"], args.records, None),
        (["report", "-o", "-"], args.records, None),
    ]:
        command = [*FTD, *words, job]
        taken = seconds(command, args.runs)
        floor = seconds([sys.executable, "-c", FLOOR, job, str(needed)], args.runs)
        used = subprocess.check_output([sys.executable, "-c", USAGE, *command])
        cpu, peak = map(float, used.split())
        target = report.verdict(f"under {limit} s", taken < limit) if limit else ""
        cells = f"{taken:.2f} s", f"{floor:.2f} s", f"{cpu:.2f} s", f"{peak:.0f} MiB", target
        report.add(title, f"`{' '.join(words)}`", *cells)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", help="on the file system to measure")
    args = parser.parse_args()
    report = Report("Ledger", "Command", "Time", "Floor", "CPU", "Peak memory", "Target")
    for title, (keep_every, crash_every) in JOBS.items():
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            job = os.path.join(folder, "job")
            writer = long_job(Path(job), args.records, keep_every, crash_every)
            writer.add(Ended("finished", ""))
            listed = json.loads(
                subprocess.check_output([*FTD, "checkpoint", "list", job, "--json"])
            )
            assert [(entry["folder"], entry["in_lineage"]) for entry in listed] == writer.catalog()
            measure(report, job, f"{title}; {len(listed)} checkpoints", len(listed), args)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
