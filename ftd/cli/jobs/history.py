"""`ftd history`: its options. `history_text` does the work."""

import argparse

from ftd.cli.common.arguments import add_stored_job_argument
from ftd.cli.common.start_up import lasting_imports

RECORDS_TOLD = 10_000


def _count(text: str) -> int | None:
    if text == "all":
        return None
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"give a number above 0, or `all`, not {text!r}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    add_stored_job_argument(parser)
    parser.add_argument(
        "--json", action="store_true", help="print incidents, generations and checkpoints as JSON"
    )
    parser.add_argument(
        "--records",
        metavar="N",
        type=_count,
        default=RECORDS_TOLD,
        help="how many of the ledger's newest records to read, or `all` (default: %(default)s)",
    )


def execute(args: argparse.Namespace) -> None:
    with lasting_imports():
        import trio

        from ftd.cli.jobs.history_text import show_history

    trio.run(show_history, args.job, args.json, args.records)
