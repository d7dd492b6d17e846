"""`ftd report`."""

import argparse
import sys
from pathlib import Path

from ftd import exit_codes
from ftd.cli.common.arguments import add_stored_job_argument


def configure(parser: argparse.ArgumentParser) -> None:
    add_stored_job_argument(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="the page to write, or - for stdout"
    )
    parser.epilog = "The page needs no network and no scripts. The job need not be running."


def execute(args: argparse.Namespace) -> int:
    import trio

    from ftd.cli.common.output import say
    from ftd.report.writing import write_page

    page = trio.run(page_of, args.job)
    if args.output in ("-", "/dev/stdout"):
        sys.stdout.buffer.write(page.encode())
    else:
        write_page(page, Path(args.output))
        say(f"wrote {args.output}")
    return exit_codes.FINISHED


async def page_of(location: str) -> str:
    from ftd.cli.common.open_job import open_job, require_ledger, what_is_missing
    from ftd.cli.common.output import warn
    from ftd.report.page import render
    from ftd.report.reading import read_timeline

    async with open_job(location) as (store, catalog):
        require_ledger(store, catalog)
        timeline, gaps = await read_timeline(store)
    if missing := what_is_missing(catalog, gaps):
        warn(missing)
    return render(timeline, store.location, missing)
