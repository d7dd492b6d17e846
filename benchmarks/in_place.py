"""Seconds from a fault to the next finished step: `ftd run --in-place`, beside tuned rivals.

The job is that of recovery.py, once with a 15 s set-up and once with torch.compile. A job of each
system suffers its faults in turn, at four hosts and then at three, and is then filled up again.
Results go to a JSON file as they come. Exits 1 if a target is missed or a cell is short of trials.
"""

import argparse
import json
import shutil
import signal
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from in_place_studies import STUDIES
from in_place_tables import chart, costs, print_tables
from in_place_workloads import FAULTS, SYSTEMS, WORKLOADS, is_compared
from recovery import ATTEMPTS, ROOT, OutOfTime, Results, run_out_of_time
from recovery_faults import suffer
from recovery_jobs import HOSTS, IN_PLACE, Job, fill_compilers_cache, install_torchft, new_job

from ftd.errors import FtdError

CHART, COSTS = ROOT / "docs/in-place.svg", ROOT / "benchmarks/measured.json"


def hosts_for(job: Job, name: str) -> int:
    """Filling a job up is most of a trial's time, so a fault may meet one that lacks a host."""
    if name == "join":
        return min(max(len(job.hosts), HOSTS - 2), HOSTS - 1) if job.hosts else HOSTS - 1
    return HOSTS if name == "slow" or len(job.hosts) < HOSTS - 1 else len(job.hosts)


def run_faults(results: Results, workload: str, system: str, names: list[str]) -> None:
    """One job suffers all the faults, unless one of them ends it."""
    failures = 0
    while names and failures < ATTEMPTS:
        try:
            with new_job(system, **WORKLOADS[workload].options) as job:
                while names:
                    result = suffer(job, FAULTS[names[0]]._replace(hosts=hosts_for(job, names[0])))
                    if system == IN_PLACE and WORKLOADS[workload].options.get("compiles"):
                        assert "compiled" in job.last_marks(0, float("inf")), "it saw no frame"
                    results.add(f"{workload}/{system}/{names.pop(0)}", result)
                    failures = 0
                    if result["seconds"] is None:
                        break
        except FtdError as error:  # before the fault, so it is no result
            print(f"{system} did not settle: {error}", file=sys.stderr)
            failures += 1


def wanted_cells(args: argparse.Namespace) -> dict[str, int]:
    """Returns how many trials each cell is to have."""
    cells = {}
    for workload in args.workloads:
        for system in args.systems:
            for name in FAULTS:
                if name in args.faults and is_compared(system, name):
                    is_brief = system == IN_PLACE and name not in ("hang", "slow")
                    trials = args.trials if is_brief else args.long_trials
                    cells[f"{workload}/{system}/{name}"] = trials
    studies = [name for name in STUDIES if name in args.faults and IN_PLACE in args.systems]
    return cells | dict.fromkeys(studies, args.trials)


def measure(results: Results, wanted: dict[str, int]) -> None:
    missing = Counter({cell: trials - results.count(cell) for cell, trials in wanted.items()})
    for name in STUDIES:
        if missing[name] > 0:
            try:
                for cell, result in STUDIES[name](missing[name]):
                    results.add(cell, result)
            except FtdError as error:
                print(f"{name} did not settle: {error}", file=sys.stderr)
    for workload in WORKLOADS:
        for system in SYSTEMS:
            # torchft never drops a straggler, which ends the job, so that fault comes last.
            order = sorted(FAULTS, key=lambda name: system != IN_PLACE and name == "slow")
            names = [
                name
                for trial in range(max(wanted.values()))
                for name in order
                if trial < missing[f"{workload}/{system}/{name}"]
            ]
            run_faults(results, workload, system, names)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, everything = parser.add_argument, [*FAULTS, *STUDIES]
    add("--trials", type=int, default=3)
    add("--long-trials", type=int, default=1, help="of the rivals, hangs and stragglers")
    add("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    add("--faults", nargs="+", choices=everything, default=everything)
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    add("--results", type=Path, default=ROOT / "dist/in-place.json")
    add("--resume", action="store_true", help="keep the results so far, and add what they lack")
    add("--report", action="store_true", help="run nothing; print the results so far")
    add("--publish", action="store_true", help=f"write docs/{CHART.name} and {COSTS.name}")
    add("--minutes", type=float, default=45, help="stop after this long (default: 45)")
    args = parser.parse_args()
    if min(args.trials, args.long_trials) < 1 or args.minutes <= 0:
        parser.error("--trials, --long-trials and --minutes must be positive")
    if not wanted_cells(args):
        parser.error("none of those systems is measured on any of those faults")
    return args


def main() -> int:
    args = parse_arguments()
    results, wanted = Results(args.results, args.resume or args.report), wanted_cells(args)
    if not args.report:
        if any("/torchft/" in cell for cell in wanted):
            install_torchft()
        if any(cell.startswith("compiled/") for cell in wanted):
            if not shutil.which("g++"):
                sys.exit("torch.compile needs g++; install it, or give --workloads setup")
            fill_compilers_cache()
        signal.signal(signal.SIGALRM, run_out_of_time)
        signal.setitimer(signal.ITIMER_REAL, 60 * args.minutes)
        with suppress(OutOfTime, KeyboardInterrupt):
            measure(results, wanted)
        signal.alarm(0)
    has_missed = print_tables(results.machine, results.cells)
    if short := [cell for cell, trials in wanted.items() if results.count(cell) < trials]:
        print(f"\nShort of trials, which --resume adds: {', '.join(short)}")
    if args.publish:
        if not (measured := costs(results.cells)):
            sys.exit("nothing is published, as the run lacks a figure that the goodput model needs")
        CHART.write_text(chart(results.cells))
        COSTS.write_text(json.dumps({"machine": results.machine, **measured}, indent=2) + "\n")
    return int(has_missed or bool(short))


if __name__ == "__main__":
    sys.exit(main())
