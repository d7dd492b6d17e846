"""What an `ElasticTrainer` under `ftd run` adds to a 50 ms step of the stock trainer.

    python benchmarks/frameworks.py [--frameworks transformers lightning] [--ranks 1 2]

Each run trains a small model whose forward pass also sleeps, so that a step takes about 50 ms. The
stock trainer runs under torchrun. Snapshots take a share of the time that the user sets, so the
target is for the rest, and they get a column of their own. Runs alternate, and a figure is the
median over the runs of each one's mean step.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from report import Report

TRAINER = Path(__file__).with_name("framework_trainer.py")
MODES, TARGET = ("stock", "elastic", "snapshots"), 0.02


def mean_step_s(framework: str, ranks: int, steps: int, mode: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        stock = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        launcher = ["ftd", "run", f"--socket={folder}/socket"] if mode != "stock" else stock
        command = [sys.executable, "-m", *launcher, "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={ranks}", str(TRAINER), framework, str(steps), mode]
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1", "XDG_STATE_HOME": folder},
            capture_output=True,
            text=True,
            timeout=300,
        )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return float(re.findall(r"mean step: (\S+)", done.stdout)[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--frameworks", nargs="+", default=["transformers", "lightning"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    report = Report("Framework", "Ranks", "Stock step", "Added", "With snapshots", "Target")
    for framework in args.frameworks:
        for ranks in args.ranks:
            runs = [
                [mean_step_s(framework, ranks, args.steps, mode) for mode in MODES]
                for _ in range(args.runs)
            ]
            stock, *elastic = map(median, zip(*runs, strict=True))
            added = [seconds / stock - 1 for seconds in elastic]
            verdict = report.verdict(f"at most {TARGET:.0%}", added[0] <= TARGET)
            shares = (f"{share:+.1%}" for share in added)
            report.add(framework, str(ranks), f"{stock * 1000:.1f} ms", *shares, verdict)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
