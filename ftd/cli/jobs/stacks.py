"""`ftd stacks`: prints the stack of every rank of a running job."""

import argparse

from ftd.cli.common.job_requests import add_job_arguments, request_of_job
from ftd.cli.common.output import HEADING, WARNING, Line, say, show, show_json
from ftd.core.incidents import rank_span, stack_lines
from ftd.hostlist import brief
from ftd.protocol.stacks import MAX_FRAMES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print them as JSON")
    add_job_arguments(parser, timeout_s=30)


def execute(args: argparse.Namespace) -> None:
    reply = request_of_job(args, "stacks")
    hosts = {rank: member.name for member in reply.status.members for rank in member.ranks}
    missing = sorted(hosts.keys() - {rank for group in reply.stacks for rank in group.ranks})
    if args.json:
        show_json({"members": reply.status.members, "stacks": reply.stacks, "missing": missing})
        return
    for group in reply.stacks:
        heading, *frames = stack_lines([group], MAX_FRAMES)
        names = brief({hosts[rank] for rank in group.ranks if rank in hosts})
        show([Line(f"{heading} on {names}", HEADING), *map(Line, frames)])
    if missing:
        say(f"no stack came from rank {rank_span(missing)}", WARNING)
    if not hosts:
        say(f"job {reply.status.name} has no trainers now: it is {reply.status.phase}")
