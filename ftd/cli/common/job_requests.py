"""Sends a request to a running job, through the daemon of one of its hosts."""

import argparse
import os

from ftd.cli.common.arguments import duration
from ftd.cli.common.client import REPLY_TIMEOUT_S, add_socket_option, ask, fetch_statuses
from ftd.cli.common.fleet import ROLES_BEST_INFORMED_LAST
from ftd.errors import FtdError, OneLineError
from ftd.protocol.control import MAX_REQUEST_S, JobReply, JobRequest, JobStatus
from ftd.protocol.job.peers import RequestKind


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
    is_stateless = job.step is None and job.snapshot_step is None and not job.own_checkpoints
    if kind == "checkpoint" and is_stateless:
        raise OneLineError(
            f"job {job.name} has no state to save: its script does not use trainer_hooks, "
            "or has not entered supervise() yet"
        )
    timeout = min(max(args.timeout, 0.1), MAX_REQUEST_S)
    request = JobRequest(job.id, kind, timeout, job.uid)
    return ask(path, request, JobReply, timeout + REPLY_TIMEOUT_S)


def _find(socket_option: str | None, wanted: str | None, uid: int | None) -> tuple[str, JobStatus]:
    """Returns the one job that matches, and the socket of the daemon that knows it best."""
    statuses = fetch_statuses(socket_option, partial=True)
    known = [(path, job) for path, status in statuses.items() for job in status.jobs]
    # A member knows more than a spare, and the last of each id is kept.
    known.sort(key=lambda pair: ROLES_BEST_INFORMED_LAST.get(pair[1].role, 0))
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
    jobs_named = (f"{job.name} ({job.id}, uid {job.uid})" for _, job in found or jobs.values())
    problem = "several jobs match, so name one" if found else f"no job here is named {wanted}"
    raise OneLineError(f"{problem}; there are: {', '.join(jobs_named)}")


def _is_named(job: JobStatus, name: str) -> bool:
    return name.rstrip("/") in (job.name, job.id, job.location) or (
        os.path.realpath(name) == os.path.realpath(job.location)
    )
