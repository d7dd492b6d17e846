"""Seconds from a killed host to a Transformers job's next finished step: ftd beside torchrun.

Three local hosts of one trainer (--nnodes 2:3) train a tiny GPT-2, at 50 ms a step plus its own
work. ftd runs `ElasticTrainer`, with no option. torchrun is tuned as in recovery.py, and runs the
stock `Trainer`, which saves every 50 steps and resumes from its last checkpoint. Exits 1 if a
target is missed.
"""

import argparse
import math
import statistics
import sys
from pathlib import Path

from recovery_faults import FAULTS, PHASES, suffer
from recovery_jobs import new_job
from report import Report

from ftd.errors import FtdError

TRAINER = Path(__file__).with_name("recovery_transformers_trainer.py")
HOSTS = 3
FAULT = FAULTS["host"]._replace(hosts=HOSTS)
TARGET_S, TARGET_RATIO = 1.0, 10


def measure(system: str, trials: int) -> list[dict]:
    """One job loses a host again and again, and gets a new one each time."""
    results = []
    with new_job(system, HOSTS, trainer=TRAINER) as job:
        while len(results) < trials and all(result["seconds"] for result in results):
            results.append(suffer(job, FAULT))
            print(system, results[-1], flush=True)
    return results


def median_s(results: list[dict]) -> float:
    return statistics.median(result["seconds"] or math.inf for result in results)


def summary(results: list[dict]) -> str:
    times = sorted(result["seconds"] or math.inf for result in results)
    return f"{median_s(results):.2f} s ({times[0]:.2f} to {times[-1]:.2f}, {len(times)} trials)"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--ftd-only", action="store_true")
    args = parser.parse_args()
    if args.trials < 1:
        parser.error("--trials must be positive")
    report = Report("Measure", "Result", "Target")
    ours = measure("ftd", args.trials)
    is_fast = median_s(ours) < TARGET_S and all(result["seconds"] for result in ours)
    report.add("ftd", summary(ours), report.verdict(f"under {TARGET_S:g} s", is_fast))
    if phases := [result["phases"] for result in ours if result.get("phases")]:
        medians = {name: statistics.median(p[name] for p in phases) for name in (*PHASES, "step")}
        report.add(
            "Its phases, ms", ", ".join(f"{k} {1e3 * v:.0f}" for k, v in medians.items()), ""
        )
    if not args.ftd_only:
        theirs = measure("torchrun", args.trials)
        report.add("Tuned torchrun", summary(theirs), "")
        ratio = median_s(theirs) / median_s(ours)
        is_met = TARGET_RATIO <= ratio < math.inf  # a rival that never recovers measures nothing
        report.add("Ratio", f"{ratio:.1f}x", report.verdict(f"{TARGET_RATIO}x", is_met))
    return report.finish()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FtdError as error:
        sys.exit(f"the job did not settle: {error}")
