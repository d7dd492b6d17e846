"""What an `ElasticTrainer` under `ftd run` adds to a 50 ms step of the stock trainer.

    python benchmarks/frameworks.py [--frameworks transformers lightning] [--ranks 1 2]

Each run trains a small model whose forward pass also sleeps, so that a step takes about 50 ms. The
stock trainer runs under torchrun. Runs alternate, and the figure is the median over the runs of
each one's mean step, with ftd's snapshots in it.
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
TARGET = 0.02


def mean_step_s(framework: str, ranks: int, steps: int, is_elastic: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        stock = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        launcher = ["ftd", "run", f"--socket={folder}/socket"] if is_elastic else stock
        command = [sys.executable, "-m", *launcher, "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={ranks}", str(TRAINER), framework, str(steps)]
        done = subprocess.run(
            command + ["--elastic"] * is_elastic,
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
    report = Report("Framework", "Ranks", "Stock", "ElasticTrainer", "Added", "Target")
    for framework in args.frameworks:
        for ranks in args.ranks:
            pairs = [
                [mean_step_s(framework, ranks, args.steps, is_elastic) for is_elastic in (0, 1)]
                for _ in range(args.runs)
            ]
            stock, elastic = map(median, zip(*pairs, strict=True))
            added = elastic / stock - 1
            times = (f"{seconds * 1000:.2f} ms" for seconds in (stock, elastic))
            verdict = report.verdict(f"at most {TARGET:.0%}", added <= TARGET)
            report.add(framework, str(ranks), *times, f"{added:+.1%}", verdict)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
