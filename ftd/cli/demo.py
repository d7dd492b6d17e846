"""Train a small language model on several local hosts while they fail, leave and join."""

import argparse
import os
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from ftd import exit_codes
from ftd.errors import FtdError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help="where to train; cuda shares one GPU among the hosts, or gives each its own if there "
        "are four (default: cpu)",
    )
    parser.add_argument(
        "--keep",
        metavar="DIR",
        type=Path,
        help="keep the store, the hosts' logs and the weights in this new or empty directory",
    )
    parser.add_argument(
        "--report", metavar="FILE", type=Path, help="also write the job's history as an HTML page"
    )
    parser.epilog = (
        "Exits 0 if the weights match those of an undisturbed run and, except with NCCL, the hosts "
        "that stayed kept their processes."
    )


def execute(args: argparse.Namespace) -> int:
    if missing := [name for name in ("torch", "numpy") if find_spec(name) is None]:
        raise FtdError(
            f"The demo trains a model, and cannot find {' or '.join(missing)}. "
            "Install ftd with its torch extra: pip install '.[torch]' in its source folder."
        )
    with ExitStack() as stack:
        if args.keep is None:
            store = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ftd-demo-")))
        else:
            store = _empty_directory(args.keep)
        if args.report and (args.report.is_dir() or not os.access(args.report.parent, os.W_OK)):
            raise FtdError(f"Cannot write {args.report}. Name a file in a writable directory.")
        passed = _play(store, args.keep is not None, args.report, getattr(args, "device", "cpu"))
    return exit_codes.FINISHED if passed else exit_codes.FAILED


def _empty_directory(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise FtdError(f"{path} is not empty. Give --keep a new or empty directory.")
    except OSError as error:
        raise FtdError(f"Cannot keep the store in {path}: {error.strerror}.") from None
    return path.absolute()


def _play(store: Path, is_kept: bool, report: Path | None, device: str) -> bool:
    # These are slow to import, or need NumPy, which a daemon-only host lacks.
    import trio

    from ftd.cli.jobs.report import page_of
    from ftd.demo.comparison import matches_undisturbed_run
    from ftd.demo.devices import CPU, find_gpus
    from ftd.demo.display import open_display
    from ftd.demo.hosts import local_cluster
    from ftd.demo.scenario import JOB, DemoScenario
    from ftd.report.writing import write_page

    output, devices = store / "output", find_gpus() if device == "cuda" else CPU
    with (
        open_display() as display,
        local_cluster(output, OMP_NUM_THREADS="1", **devices.variables) as cluster,
    ):
        scenario = DemoScenario(cluster, display, store, output, devices)
        steps = scenario.play()
        matched = matches_undisturbed_run(cluster, display, scenario.weights, steps, devices)
        if scenario.has_lost_processes:
            display.say("A recovery that should have been in place was a restart.", "bold red")
        if report:
            write_page(trio.run(page_of, str(store / JOB)), report)
            display.say(f"The report is in {report}.")
        if is_kept:
            display.say(f"The job is in {store / JOB}, and its logs and weights in {output}.")
    return matched and not scenario.has_lost_processes
