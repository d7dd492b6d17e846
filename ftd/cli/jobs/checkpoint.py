"""`ftd checkpoint`: saves a running job, or lists, verifies or exports a stored one."""

import argparse
from pathlib import Path

from ftd.cli.common.arguments import add_stored_job_argument
from ftd.cli.common.job_requests import add_job_arguments, request_of_job
from ftd.cli.common.output import say
from ftd.cli.common.start_up import lasting_imports
from ftd.errors import OneLineError
from ftd.text import sentence

_ACTIONS = {
    "now": "have a running job commit its current step",
    "list": "show the committed checkpoints",
    "verify": "read checkpoints in full, and check digests and shards",
    "export": "write a checkpoint's tensors to one file",
}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    now, listing, verify, export = (
        actions.add_parser(name, help=summary, description=sentence(summary), allow_abbrev=False)
        for name, summary in _ACTIONS.items()
    )
    add_job_arguments(now, timeout_s=900)
    for each in (listing, verify, export):
        add_stored_job_argument(each)
    listing.add_argument("--json", action="store_true", help="print them as JSON")
    verify.add_argument("--step", help="a step, a folder's name or `latest` (default: all)")
    export.usage = "%(prog)s [-h] [--step STEP] [--only KEY] STORE/JOB [-o] FILE"
    # With nargs="?", argparse would refuse a FILE that follows an option.
    export.add_argument(
        "file", metavar="FILE", help="NAME.safetensors, or any other name for torch.load"
    ).required = False
    export.set_defaults(usage_error=export.error)
    export.add_argument("-o", "--output", metavar="FILE", help="another way to give FILE")
    export.add_argument("--step", help="a step, a folder's name or `latest` (the default)")
    export.add_argument(
        "--only", metavar="KEY", help="one entry of the state, such as model, without that prefix"
    )


def execute(args: argparse.Namespace) -> None:
    if args.action == "now":
        job = request_of_job(args, "checkpoint").status
        if job.own_checkpoints:
            raise OneLineError(
                f"job {job.name} keeps its own checkpoints, so ftd cannot take one: its script "
                "saves and exits when heartbeat() says so, as on `ftd stop` or `ftd drain`"
            )
        say(f"job {job.name} has a checkpoint of step {job.checkpoint_step} in {job.location}")
        return

    with lasting_imports():
        import trio

        from ftd.cli.jobs import checkpoint_actions as actions

    if args.action == "list":
        trio.run(actions.show_list, args.job, args.json)
    elif args.action == "verify":
        trio.run(actions.verify, args.job, args.step)
    else:
        if bool(args.file) == bool(args.output):
            args.usage_error("name one file to write, as FILE or with -o FILE")
        trio.run(actions.export, args.job, args.step, Path(args.file or args.output), args.only)
