"""`ftd report`: writes a job's history as one HTML page."""

import argparse
import sys
from pathlib import Path

from ftd.cli.common.arguments import add_stored_job_argument
from ftd.cli.common.output import say
from ftd.report.writing import write_page


def configure(parser: argparse.ArgumentParser) -> None:
    add_stored_job_argument(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="the page to write, or - for stdout"
    )
    parser.epilog = "The page needs no network and no scripts. The job need not be running."


def execute(args: argparse.Namespace) -> None:
    import trio

    page = trio.run(page_of, args.job)
    if args.output in ("-", "/dev/stdout"):
        sys.stdout.buffer.write(page.encode())
    else:
        write_page(page, Path(args.output))
        say(f"wrote {args.output}")


async def page_of(location: str) -> str:
    from ftd.cli.common.open_job import open_job, require_ledger, warn_of_gaps
    from ftd.report.page import render
    from ftd.report.reading import read_timeline

    async with open_job(location) as (store, catalog):
        require_ledger(store, catalog)
        timeline, gaps = await read_timeline(store)
    return render(timeline, store.location, missing=warn_of_gaps(catalog, gaps))
