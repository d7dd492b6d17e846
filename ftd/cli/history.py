"""`ftd history`."""

import argparse

from ftd import exit_codes
from ftd.cli.arguments import add_stored_job_argument


def configure(parser: argparse.ArgumentParser) -> None:
    add_stored_job_argument(parser)
    parser.add_argument(
        "--json", action="store_true", help="print incidents, generations and checkpoints as JSON"
    )


def execute(args: argparse.Namespace) -> int:
    import trio

    from ftd.cli.chronicle import tell_history

    trio.run(tell_history, args.job, args.json)
    return exit_codes.FINISHED
