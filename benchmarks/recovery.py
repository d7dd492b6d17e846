"""Seconds from a fault to the next finished step: ftd on its defaults, beside tuned rivals.

Four local hosts of one trainer (--nnodes 2:4) run a small data-parallel model at 50 ms a step.
torchrun's script saves every 50 steps, and each fault comes halfway between two saves. A join or
drain is timed as the longest gap between two steps. Results go to a JSON file as they come.
Exits 1 if a target is missed or a cell is short of trials.
"""

import argparse
import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from recovery_chart import draw
from recovery_faults import FAULTS, SYSTEMS, suffer
from recovery_jobs import install_torchft, new_job
from recovery_studies import STUDIES
from recovery_tables import print_tables
from report import describe_machine

from ftd.errors import FtdError

ROOT = Path(__file__).parents[1]
RESULTS_FORMAT = 1
ATTEMPTS = 2  # at starting a job for one trial


class OutOfTime(Exception):
    pass


class Results:
    """Each cell, such as "ftd/host", is a list of trials."""

    def __init__(self, path: Path, resume: bool) -> None:
        self._path = path
        self.machine, self.cells = describe_machine(), {}
        if resume and path.exists():
            saved = json.loads(path.read_text())
            if saved.get("format") != RESULTS_FORMAT:
                sys.exit(f"{path} is of another format; run again without --resume or --report")
            self.machine, self.cells = saved["machine"], saved["cells"]

    def count(self, cell: str) -> int:
        return len(self.cells.get(cell, ()))

    def add(self, cell: str, result: dict) -> None:
        self.cells.setdefault(cell, []).append(result)
        shown = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 3))
        print(f"{time.strftime('%X')} {cell} {self.count(cell)}: {str(shown)[:400]}", flush=True)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        saved = {"format": RESULTS_FORMAT, "machine": self.machine, "cells": self.cells}
        (draft := self._path.with_suffix(".tmp")).write_text(json.dumps(saved, indent=1))
        draft.replace(self._path)


def run_trial(results: Results, system: str, names: list[str], trial: int) -> None:
    """One job suffers all the faults, unless one of them ends it or needs another set-up."""
    waiting = [name for name in names if results.count(f"{system}/{name}") < trial]
    failures = 0
    while waiting:
        try:
            setup_s = FAULTS[waiting[0]].setup_s
            with new_job(system, setup_s=setup_s) as job:
                while waiting and FAULTS[waiting[0]].setup_s == setup_s:
                    result = suffer(job, FAULTS[waiting[0]])
                    results.add(f"{system}/{(name := waiting.pop(0))}", result)
                    failures = 0
                    if result["seconds"] is None and name != "slow":
                        break
        except FtdError as error:  # before the fault, so it is no result
            print(f"{system} did not settle: {error}", file=sys.stderr)
            if (failures := failures + 1) == ATTEMPTS:
                return


def run_study(results: Results, name: str, trials: int) -> None:
    if (missing := trials - results.count(f"ftd/{name}")) > 0:
        try:
            for cell, result in STUDIES[name](missing):
                results.add(f"ftd/{cell}", result)
        except FtdError as error:
            print(f"{name} did not settle: {error}", file=sys.stderr)


def plan(results: Results, faults: dict, studies: list[str], trials: int) -> Iterator[Callable]:
    """The systems take turns, so that all see the same moods of the machine."""
    for trial in range(1, trials + 1):
        for system, names in faults.items():
            yield partial(run_trial, results, system, names, trial)
        if trial == 1:
            yield from (partial(run_study, results, name, trials) for name in studies)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--trials", type=int, default=5)
    add("--faults", nargs="+", choices=[*FAULTS, *STUDIES, "all"], help="default: all")
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    add("--ftd-only", action="store_const", dest="systems", const=["ftd"])
    add("--unmodified", action="store_true", help="only the script without hooks, on a lost host")
    add("--results", type=Path, default=ROOT / "dist/recovery.json")
    add("--resume", action="store_true", help="keep the results so far, and add what they lack")
    add("--report", action="store_true", help="run nothing; print and draw the results so far")
    add("--chart", type=Path, help="default: docs/recovery.svg, if nothing is left out")
    add("--minutes", type=float, default=45, help="stop after this long (default: 45)")
    args = parser.parse_args()
    if args.trials < 1 or args.minutes <= 0:
        parser.error("--trials and --minutes must be positive")
    if args.unmodified:
        args.faults = ["unmodified", "host"]
        args.systems = [system for system in args.systems if system != "torchft"]
    if not args.faults or "all" in args.faults:
        args.faults = [*FAULTS, *STUDIES]
        if set(args.systems) == set(SYSTEMS):
            args.chart = args.chart or ROOT / "docs/recovery.svg"
    return args


def run_out_of_time(*_: object) -> None:
    raise OutOfTime


def main() -> int:
    args = parse_arguments()
    results = Results(args.results, args.resume or args.report)
    has_ftd = "ftd" in args.systems
    faults = {
        system: [name for name in FAULTS if name in args.faults and system in FAULTS[name].systems]
        for system in [*args.systems, *["unmodified"] * has_ftd]
    }
    studies = [name for name in STUDIES if name in args.faults and has_ftd]
    if not args.report:
        if faults.get("torchft"):
            install_torchft()
        signal.signal(signal.SIGALRM, run_out_of_time)
        signal.setitimer(signal.ITIMER_REAL, 60 * args.minutes)
        with suppress(OutOfTime, KeyboardInterrupt):
            for work in plan(results, faults, studies, args.trials):
                work()
        signal.alarm(0)
    has_missed = print_tables(results.machine, results.cells)
    if args.chart and results.cells:
        args.chart.write_text(draw(results.cells))
    cells = [f"{system}/{name}" for system in faults for name in faults[system]]
    cells += [f"ftd/{name}" for name in studies]
    if short := [cell for cell in cells if results.count(cell) < args.trials]:
        print(f"\nFewer than {args.trials} trials, which --resume adds: {', '.join(short)}")
    return int(has_missed or bool(short))


if __name__ == "__main__":
    sys.exit(main())
