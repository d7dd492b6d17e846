"""Disturbs seeded training scripts, and compares all their state with an undisturbed run's."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.exactness.plan import draw_plan
from tests.exactness.trial import run_trial

VERDICTS = ("equal", "named", "refused", "FAILED")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.exactness", description=__doc__)
    parser.add_argument(
        "--seeds",
        type=seeds,
        nargs="+",
        default=[range(20)],
        metavar="N|FIRST:END",
        help="END is left out (default: 0:20)",
    )
    parser.add_argument("--jobs", type=int, default=1, help="seeds at a time (default: 1)")
    parser.add_argument("--list", action="store_true", help="show the plans, and run none")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    chosen = dict.fromkeys(seed for span in args.seeds for seed in span)
    if args.list:
        print("\n".join(f"{seed:>4} {draw_plan(seed)}" for seed in chosen))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    root = Path(tempfile.mkdtemp(prefix="ftd-exactness-"))
    print(f"Logs are in {root}, and those of failed seeds stay there.", flush=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        verdicts = dict(zip(chosen, pool.map(partial(try_seed, root), chosen), strict=True))
    counts = Counter(verdicts.values())
    print(", ".join(f"{counts[verdict]} {verdict.lower()}" for verdict in VERDICTS))
    if failed := [seed for seed, verdict in verdicts.items() if verdict == "FAILED"]:
        print("To replay them: --seeds", *failed)
        return 1
    root.rmdir()
    return 0


def seeds(text):
    first, colon, end = text.partition(":")
    if not (span := range(int(first), int(end) if colon else int(first) + 1)):
        raise ValueError(text)
    return span


def try_seed(root, seed):
    plan, folder, began = draw_plan(seed), root / str(seed), time.monotonic()
    folder.mkdir()
    try:
        verdict, step = run_trial(plan, folder)
    except Exception as error:
        (folder / "failure.txt").write_text(f"{plan}\n{traceback.format_exc()}")
        verdict, note = "FAILED", f" <- {str(error).partition(chr(10))[0] or repr(error)}"
    else:
        shutil.rmtree(folder)
        note = "" if step is None else f" <- restored step {step}"
    sys.stdout.write(f"{seed:>4} {verdict:<7} {time.monotonic() - began:4.1f} s  {plan}{note}\n")
    sys.stdout.flush()
    return verdict


if __name__ == "__main__":
    sys.exit(main())
