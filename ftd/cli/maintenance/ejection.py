"""`ftd ejection`: pauses or resumes automatic ejection."""

import argparse

from ftd.cli.common.client import add_socket_option, ask, fetch_statuses
from ftd.cli.common.output import WARNING, say
from ftd.protocol.control import EjectionRequest, Status
from ftd.protocol.gossip import MAX_REASON_BYTES, truncate


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("pause", "resume", "status"),
        default="status",
        help="while paused, no host that still works is ejected from a job; crashes, lost hosts "
        "and drains are handled as usual (default: status)",
    )
    parser.add_argument("--reason", metavar="TEXT", default="", help="shown by `ftd status`")
    add_socket_option(parser)


def execute(args: argparse.Namespace) -> None:
    statuses = fetch_statuses(args.socket, partial=False)
    if args.action != "status":
        request = EjectionRequest(args.action == "pause", truncate(args.reason, MAX_REASON_BYTES))
        statuses = {path: ask(path, request, Status) for path in statuses}
    for path, status in statuses.items():
        scope = "in the cluster" if status.cluster_name else f"for the jobs at {path}"
        if status.ejection_paused is None:
            say(f"automatic ejection is on {scope}")
        else:
            say(f"automatic ejection is paused {scope}: {status.ejection_paused}", WARNING)
