"""Trains DDP and FSDP2 through seeded storms of real faults. See docs/testing.md."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tests.chaos.hosts import Pace
from tests.chaos.storm import run_storm
from tests.s3_server import s3_server


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=50, help="for each job (default: 50)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--parallel", nargs="+", choices=["ddp", "fsdp"])
    parser.add_argument("--in-place", action="store_true", help="give the jobs that option")
    parser.add_argument("--keep", action="store_true", help="keep the logs of a run that passes")
    for option, kind, meaning in [
        ("--setup", float, "seconds that the script takes to start"),
        ("--uneven", float, "each rank's step takes up to this many seconds more"),
        ("--late", float, "seconds by which a rank is late at a boundary"),
        ("--late-every", int, "steps between such boundaries"),
    ]:
        parser.add_argument(option, type=kind, help=f"{meaning} (default: %(default)s)")
    parser.set_defaults(**Pace()._asdict())
    args = parser.parse_args()
    pace = Pace(args.setup, args.uneven, args.late, args.late_every)
    if min(pace) < 0 or pace.late_every == 0:
        parser.error("times cannot be negative, and --late-every must be at least 1")
    # FSDP2 restarts whenever its size changes, as it does all through a storm.
    if args.in_place and "fsdp" in (args.parallel or ()):
        parser.error("--in-place takes only --parallel ddp")
    kinds = args.parallel or (["ddp"] if args.in_place else ["ddp", "fsdp"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    root, outcomes = Path(tempfile.mkdtemp(prefix="ftd-chaos-")), []
    print(f"Logs are in {root}, and stay there after a failure.", flush=True)
    with s3_server(root / "s3") as server:
        for seed in dict.fromkeys(args.seeds):
            for parallel in dict.fromkeys(kinds):
                folder = root / f"{parallel}-{seed}"
                folder.mkdir()
                tell = partial(say, folder.name)
                storm = parallel, seed, args.faults, pace, tell, args.in_place
                outcomes.append(run_storm(folder, server, *storm))
                tell(f"passed, with weights within {outcomes[-1].weight_error:.1e}")
    if not args.keep:
        shutil.rmtree(root)
    print(summary(outcomes))


def say(job, text):
    print(f"{time.strftime('%H:%M:%S')} {job}: {text}", file=sys.stderr, flush=True)


def summary(outcomes):
    faults, first, last = Counter(), Counter(), Counter()
    for outcome in outcomes:
        faults += outcome.faults
        first |= outcome.held_at_first
        last |= outcome.held_at_last
    rows = [
        ("jobs", len(outcomes)),
        ("faults", faults.total()),
        *((f"  {kind}", count) for kind, count in sorted(faults.items())),
        ("inside a recovery", sum(outcome.in_recovery for outcome in outcomes)),
        ("generations", sum(outcome.generations for outcome in outcomes)),
        *in_place_rows([outcome for outcome in outcomes if outcome.paths]),
        ("steps", sum(outcome.steps for outcome in outcomes)),
        ("late boundaries", sum(outcome.late for outcome in outcomes)),
        ("waits ended by undrain", sum(outcome.undrains for outcome in outcomes)),
        ("largest weight error", f"{max(outcome.weight_error for outcome in outcomes):.1e}"),
        ("most held, first -> last", ""),
        *((f"  {' '.join(key)}", f"{first[key]} -> {last[key]}") for key in sorted(first | last)),
    ]
    return "\n".join(f"{label:<36}{value:>10}".rstrip() for label, value in rows)


def in_place_rows(outcomes):
    if not outcomes:
        return
    paths = [outcome.paths for outcome in outcomes]
    for title, counters in [
        ("aimed faults", [outcome.aimed for outcome in outcomes]),
        ("recoveries", [each.taken for each in paths]),
    ]:
        total = sum(counters, Counter())
        yield title, total.total()
        yield from ((f"  {name}", count) for name, count in sorted(total.items()))
    for why, count in sum((each.why_restarted for each in paths), Counter()).most_common():
        yield f"    {count}: {why}", ""
    yield "rank 0 replaced in place", sum(each.rank_0_replaced for each in paths)
    yield "most that a process lived through", max(each.most_survived for each in paths)


if __name__ == "__main__":
    main()
