"""Asking a running job to do something, through a daemon of one of its hosts."""

import argparse
import os

from ftd.cli.common.arguments import duration
from ftd.cli.common.client import REPLY_TIMEOUT_S, add_socket_option, ask, fetch_statuses
from ftd.errors import FtdError
from ftd.protocol.control import MAX_REQUEST_S, JobReply, JobRequest, JobStatus
from ftd.protocol.job.peers import RequestKind
from ftd.text import one_line


def add_job_arguments(parser: argparse.ArgumentParser, timeout_s: float) -> None:
    parser.add_argument(
        "job", metavar="JOB", nargs="?", help="its name, UUID or STORE/JOB (default: the only one)"
    )
    parser.add_argument(
        "--timeout",
        metavar="DURATION",
        type=duration,
        default=timeout_s,
        help="how long to wait (default: %(default)g s)",
    )
    parser.add_argument("--uid", type=int, help="its owner, where several users' jobs match")
    add_socket_option(parser)


def request_of_job(args: argparse.Namespace, kind: RequestKind) -> JobReply:
    path, job = _find(args.socket, args.job, args.uid)
    if kind == "checkpoint" and job.step is None and job.snapshot_step is None:
        raise FtdError(
            one_line(
                f"job {job.name} has no state to save: its script does not use trainer_hooks, "
                "or has yet to enter supervise()"
            )
        )
    timeout = min(max(args.timeout, 0.1), MAX_REQUEST_S)
    return ask(
        path, JobRequest(job.id, kind, timeout, job.uid), JobReply, timeout + REPLY_TIMEOUT_S
    )


def _find(socket_option: str | None, wanted: str | None, uid: int | None) -> tuple[str, JobStatus]:
    statuses = fetch_statuses(socket_option, partial=True)
    known = [(path, job) for path, status in statuses.items() for job in status.jobs]
    # A member knows more than a spare, and the last of each id is kept.
    known.sort(key=lambda pair: ("spare", "member", "coordinator").index(pair[1].role))
    jobs = {(job.uid, job.id): (path, job) for path, job in known}
    found = [
        (path, job)
        for path, job in jobs.values()
        if uid in (None, job.uid) and (wanted is None or _is_named(job, wanted))
    ]
    if len(found) == 1:
        return found[0]
    if not jobs:
        raise FtdError("you have no job on this host; run this on one of the job's hosts")
    listing = ", ".join(
        f"{job.name} ({job.id}, uid {job.uid})" for _, job in found or jobs.values()
    )
    problem = "say which job" if found else f"no job here is named {wanted}"
    raise FtdError(one_line(f"{problem}; there are: {listing}"))


def _is_named(job: JobStatus, name: str) -> bool:
    return name.rstrip("/") in (job.name, job.id, job.location) or (
        os.path.realpath(name) == os.path.realpath(job.location)
    )
